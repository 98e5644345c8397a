#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "driver/api/communicator.h"

namespace npu::hccl {

inline constexpr const char* kBackendName = "hccl";

struct Options : c10d::Backend::Options {
  Options() : c10d::Backend::Options(kBackendName) {}

  driver::Config hccl_config;
  // If set, `timeout` is left to govern only the group's creation.
  std::optional<std::chrono::milliseconds> op_timeout;
  bool is_high_priority_stream = false;

  std::chrono::milliseconds operation_timeout() const { return op_timeout.value_or(timeout); }
};

// Scripts pass centuries to mean "never", which would overflow in nanoseconds.
inline std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10));
}

// Throws if a known key has a wrong type or value; warns about an unknown one.
void check_config(const driver::Config& config);

// MULTI_STREAM_MEMORY_REUSE: how long an operation on another stream keeps a tensor's memory.
enum class MemoryReuse {
  kRecordStream = 0,    // Until that stream has passed the point where the tensor was freed.
  kAfterWait = 1,       // Until wait(), if the tensor still exists then.
  kHoldUntilWait = 2,   // The work object keeps the tensor until wait().
  kAlsoFreedEarly = 3,  // Until wait(), even if the tensor was freed before.
};

// The variables that are read when a group is made.
struct Settings {
  static Settings read();

  MemoryReuse memory_reuse;
  bool blocking_wait;
  bool nan_check;
};

}  // namespace npu::hccl
