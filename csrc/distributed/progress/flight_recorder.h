// The process's latest operations. The monitor dumps them in PyTorch's format.
#pragma once

#include <mutex>

#include "distributed/progress/op_record.h"

namespace npu::watchdog {

// Safe to use from any thread.
class FlightRecorder {
 public:
  // Forgets what has been recorded: a new job numbers its groups and operations anew.
  void restart(size_t capacity);
  void add(std::shared_ptr<const hccl::OpRecord> record);
  Trace trace();

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<const hccl::OpRecord>> ring_;
  size_t capacity_ = 0;
  size_t added_ = 0;
};

FlightRecorder& flight_recorder();

}  // namespace npu::watchdog
