// The kernels that are registered beside the table.
#pragma once

#include "ops/cann/call.h"

namespace npu::ops::aclnn {

bool can_copy(const Tensor& destination, const Tensor& source);
void copy(const Tensor& destination, const Tensor& source);

// ATen's own choice of kernel would first turn a mask into a bias, which the vendor's lacks.
void choose_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// ATen's would keep a mask of bool, where the vendor's kernels keep one of bits.
void choose_dropout(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu::ops::aclnn
