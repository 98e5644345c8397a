// What the expressions in the table's rows may use.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/cann/kernels/kernels.h"
#include "ops/cann/kernels/lists.h"
#include "ops/cann/table.h"

namespace npu::ops::aclnn {

// The lists of the vendor refuse an integer for floating-point tensors.
inline at::Scalar real(const at::Scalar& number) {
  return number.toDouble();
}

// For both sides of an image, from one number or two. Strides may have none.
inline at::DimVector both(Ints given, Ints otherwise = {}) {
  const Ints values = given.empty() ? otherwise : given;
  return {values.front(), values.back()};
}

// Those of the tensor, with this height and width.
inline at::DimVector image_sizes(const Tensor& image, Ints sides) {
  at::DimVector sizes(image.sizes().slice(0, image.dim() - 2));
  sizes.append(sides.begin(), sides.end());
  return sizes;
}

// The padding is left, right, top and bottom.
inline at::DimVector padded_sizes(const Tensor& image, Ints padding) {
  return image_sizes(
      image, {image.size(-2) + padding[2] + padding[3], image.size(-1) + padding[0] + padding[1]});
}

// elementwise.cpp
using Formula = void(const Operands&);
Formula add, subtract, multiply, divide, floor_divide, divide_with_rounding, remainder, fmod,
    clamp_by_tensors, masked_fill, sigmoid_backward, sign, nan_to_num;

void compare(const Operands& x, const Operator<In, Number, Out>& with_number,
             const Operator<In, In, Out>& with_tensor, bool swaps = false);

// lists.cpp
Tensor list_factor(const Tensor& factor, const Tensor& like);

}  // namespace npu::ops::aclnn
