#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu::ops {

inline constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// Inside a Launch, with the CPU's views on the stack: the kernel itself, under the operator
// controls.
void call_cpu_kernel(c10::DeviceIndex device, const c10::OperatorHandle& op,
                     torch::jit::Stack& stack, c10::DispatchKeySet keys = kCpuKeys);

// Runs any operator's CPU kernel on device memory.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// The same for sparse tensors, whose kernels are under `key`.
void run_cpu_kernel_for(c10::DispatchKey key, const c10::OperatorHandle& op,
                        torch::jit::Stack* stack);

// The copy between two tensors of one device.
void copy_on_host(const at::Tensor& destination, const at::Tensor& source);

// For operators that loop over lists: one launch for all the tensors, if they are on one device.
void run_cpu_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu::ops
