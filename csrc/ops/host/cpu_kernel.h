#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu::ops {

// Runs any operator's CPU kernel on device memory.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// For operators that loop over lists: one launch for all the tensors, if they are on one device.
void run_cpu_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu::ops
