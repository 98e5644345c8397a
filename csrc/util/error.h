// The error type of every layer, with the codes that Ascend tooling searches logs for.
#pragma once

#include <stdexcept>
#include <string>

#include "util/text.h"

namespace npu {

enum class Module { kFramework = 0, kOps = 1, kDist = 2, kGraph = 3, kProfiler = 4 };

enum class Code {
  kParam = 1,
  kType = 2,
  kValue = 3,
  kPointer = 4,
  kInternal = 5,
  kMemory = 6,
  kNotSupported = 7,
  kNotFound = 8,
  kUnavailable = 9,
  kSyscall = 10,
  kTimeout = 11,
  kPermission = 12,
  kAcl = 100,
  kHccl = 200,
  kGe = 300,
};

// "\n[ERROR] <time> (PID:p, Device:d, RankID:r) ERRmmnnn MODULE text"
std::string error_suffix(Module module, Code code);

// The device that suffixes name: the one this process selected last.
void set_suffix_device(int index);

class Error : public std::runtime_error {
 public:
  Error(Module module, Code code, const std::string& message)
      : std::runtime_error(message + error_suffix(module, code)),
        module_(module),
        code_(code),
        message_size_(message.size()) {}

  Module module() const { return module_; }
  Code code() const { return code_; }
  // what() without the suffix.
  std::string message() const { return {what(), message_size_}; }

 private:
  Module module_;
  Code code_;
  size_t message_size_;
};

template <typename... Parts>
Error framework_error(Code code, const Parts&... parts) {
  return {Module::kFramework, code, concat(parts...)};
}

template <typename... Parts>
Error ops_error(Code code, const Parts&... parts) {
  return {Module::kOps, code, concat(parts...)};
}

template <typename... Parts>
Error dist_error(Code code, const Parts&... parts) {
  return {Module::kDist, code, concat(parts...)};
}

// For what a driver lacks.
inline Error unsupported(const char* feature) {
  return framework_error(Code::kNotSupported, feature, " is not supported by this driver.");
}

// Describes errno after a failed system call.
Error system_error(const std::string& action);

}  // namespace npu
