// What elementwise operators have in common. Broadcasting, promotion and the result's layout follow
// PyTorch here, so that the vendor sees operands of one dtype.
#pragma once

#include "ops/cann/call.h"

namespace npu::ops::aclnn {

// How the dtype of the arithmetic follows from the operands.
enum class Promotion {
  kCommon,
  kToFloat,   // Integers become the default dtype.
  kWide,      // As kCommon, but computed in int64 or at least fp32.
  kQuotient,  // As kWide, but floats are not rounded to the common dtype first.
  kCompare,   // As kCommon, and the result is bool.
  kToBool,
  kKeep,  // That of the first.
};

Dtype arithmetic_type(const Call& call, Promotion promotion);

// The operands are the tensors that go in, and the numbers that stand for one.
class Operands {
 public:
  Operands(const Call& call, Promotion promotion);

  // On the device and in the dtype of the arithmetic, which is fp32 where half precision would
  // round a factor such as `alpha`. A mask stays bool.
  Tensor operator[](size_t index) const;
  // For the vendor's operators that do not broadcast.
  Tensor expanded(size_t index) const { return (*this)[index].expand(out.sizes()); }
  // For the vendor's operators that promote: a single value that half precision might round is
  // fp32.
  Tensor unrounded(size_t index) const;
  // Whether the operand is on the host and can go to the vendor as a number. The vendor rounds
  // numbers to the dtype of the tensors, except for the one that it `spares`.
  bool is_number(size_t index, std::optional<Dtype> spares = std::nullopt) const;
  at::Scalar number(size_t index) const { return inputs_[index].item(); }
  // If the operand is on the host: its value in the dtype of the arithmetic.
  std::optional<at::Scalar> converted_number(size_t index) const;
  size_t size() const { return inputs_.size(); }

  // The result, once `out` has been written.
  Tensor finish() const;

  const Call& call;
  Tensor out;

 private:
  Tensor arranged(const Tensor& tensor) const;
  Tensor converted(size_t index, Dtype type) const;

  Dtype type_;
  c10::SmallVector<Tensor, 3> inputs_;
  std::optional<size_t> mask_;
  Tensor result_;
  at::DimVector order_;  // Of the dimensions, in which the result is contiguous. Empty if plain.
};

}  // namespace npu::ops::aclnn
