// Kernels that Inductor has compiled for the host driver.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu::ops {

// torch_npu/_inductor/_kernels.py writes a function of this type for each kernel.
using GeneratedKernel = void (*)(const void* const* inputs, void* const* outputs,
                                 const int64_t* integers, const double* reals);

// Defines `npu_generated::<name>` with a CPU kernel only, so that the fallback orders, captures and
// inspects it like any other. The code must stay loaded for good.
c10::OperatorHandle define_generated_kernel(const std::string& name, GeneratedKernel kernel);

}  // namespace npu::ops
