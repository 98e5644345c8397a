// What has no native kernel runs on the CPU, on copies of its tensors.
#pragma once

#include "core/runtime/device.h"
#include "ops/cann/call.h"

namespace npu::ops::aclnn {

// Counts, and warns the first time. Throws if TORCH_NPU_FALLBACK_CPU_DISABLE is set.
void note_fallback(const Call& call, bool is_dry_run);

void run_on_cpu(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack);
void copy_on_cpu(const Tensor& destination, const Tensor& source);

}  // namespace npu::ops::aclnn
