#include "util/error.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <iomanip>
#include <system_error>

namespace npu {
namespace {

std::atomic<int> suffix_device{-1};

const char* module_name(Module module) {
  switch (module) {
    case Module::kFramework:
      return "PTA";
    case Module::kOps:
      return "OPS";
    case Module::kDist:
      return "DIST";
    case Module::kGraph:
      return "GRAPH";
    case Module::kProfiler:
      return "PROF";
  }
  return "UNKNOWN";
}

const char* code_text(Code code) {
  switch (code) {
    case Code::kParam:
      return "invalid parameter";
    case Code::kType:
      return "invalid type";
    case Code::kValue:
      return "invalid value";
    case Code::kPointer:
      return "invalid pointer";
    case Code::kInternal:
      return "internal error";
    case Code::kMemory:
      return "memory error";
    case Code::kNotSupported:
      return "feature not supported";
    case Code::kNotFound:
      return "resource not found";
    case Code::kUnavailable:
      return "resource unavailable";
    case Code::kSyscall:
      return "system call failed";
    case Code::kTimeout:
      return "timeout error";
    case Code::kPermission:
      return "permission error";
    case Code::kAcl:
      return "call acl api failed";
    case Code::kHccl:
      return "call hccl api failed";
    case Code::kGe:
      return "call ge api failed";
  }
  return "unknown error";
}

long launcher_rank() {
  const char* text = std::getenv("RANK");
  if (text == nullptr) return -1;
  char* end = nullptr;
  const long rank = std::strtol(text, &end, 10);
  return end == text ? -1 : rank;
}

}  // namespace

std::string error_suffix(Module module, Code code) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return concat("\n[ERROR] ", std::put_time(&local, "%Y-%m-%d-%H:%M:%S"), " (PID:", getpid(),
                ", Device:", suffix_device.load(), ", RankID:", launcher_rank(), ") ERR",
                std::setfill('0'), std::setw(2), static_cast<int>(module), std::setw(3),
                static_cast<int>(code), " ", module_name(module), " ", code_text(code));
}

void set_suffix_device(int index) {
  suffix_device.store(index, std::memory_order_relaxed);
}

Error system_error(const std::string& action) {
  const int number = errno;
  const bool out_of_files = number == EMFILE || number == ETOOMANYREFS;
  return framework_error(Code::kSyscall, "Could not ", action, ": ",
                         std::generic_category().message(number), ".",
                         out_of_files ? " Raise the limit on open files (ulimit -n)." : "");
}

}  // namespace npu
