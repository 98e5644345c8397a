// What the faults of TORCH_NPU_FAULTS do to a kernel.
#pragma once

#include "driver/host/runtime/device.h"
#include "ops/common/arguments.h"

namespace npu::ops {

// Lives inside an KernelControls, from just before the kernel.
class FaultInjection {
 public:
  FaultInjection(const c10::OperatorHandle& op, int device);
  // Takes the CPU's views of what the kernel wrote.
  void finish(std::span<const c10::IValue> outputs);

 private:
  const c10::OperatorHandle& op_;
  host::Device& device_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace npu::ops
