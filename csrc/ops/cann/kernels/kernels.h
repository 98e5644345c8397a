// What the kernels that are written by hand share. A row of the table declares its kernel and its
// conditions by naming them.
//
// A kernel writes to no argument before its last vendor's operator has been found, since the call
// falls back if that is missing.
#pragma once

#include "ops/cann/pointwise.h"
#include "ops/common/known_values.h"

namespace npu::ops::aclnn {

Condition has_data, has_one_dtype, has_data_of_one_dtype, is_on_device;

// Whether the tensor is plain memory, and no subclass, mode or transform sees the operators that it
// goes through. Autograd may then keep what suits the vendor's kernels, and not what ATen defines.
// Not under hooks for saved tensors: checkpointing must save the same twice, whoever watches.
bool is_unobserved(const Tensor& tensor);

// The vendor's codes for the precision of a matrix product or a convolution.
inline constexpr int8_t kKeepDtype = 0, kHf32 = 3;
int8_t product_math(const Tensor& operand);
int8_t convolution_math(const Tensor& operand);

// The positions of the elements that are not zero, a row for each. It waits for the stream.
Tensor nonzero_positions(const Tensor& tensor);

}  // namespace npu::ops::aclnn
