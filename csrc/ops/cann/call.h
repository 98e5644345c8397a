// A call of a PyTorch operator, as the native kernels see it.
#pragma once

#include "ops/cann/vendor.h"
#include "ops/common/arguments.h"
#include "ops/common/limits.h"

namespace npu::ops::aclnn {

// Sets of dtypes.
using Types = uint64_t;
template <typename... More>
constexpr Types types(More... each) {
  return ((Types{1} << static_cast<int>(each)) | ...);
}
constexpr bool has(Types set, Dtype type) {
  return (set & types(type)) != 0;
}
inline constexpr Types kFloats = types(at::kFloat, at::kHalf, at::kBFloat16);
inline constexpr Types kReals = kFloats | types(at::kDouble);
inline constexpr Types kIndices = types(at::kInt, at::kLong);
inline constexpr Types kIntegers = kIndices | types(at::kChar, at::kByte, at::kShort);
inline constexpr Types kBits = kIntegers | types(at::kBool);
inline constexpr Types kNumbers = kReals | kIntegers;
inline constexpr Types kUsual = kReals | kBits;
inline constexpr Types kConvertible = kUsual | types(at::kUInt16, at::kUInt32, at::kUInt64);
inline constexpr Types kEvery = ~Types{0};

class Call {
 public:
  Call(const c10::OperatorHandle& op, std::span<const c10::IValue> values)
      : schema(op.schema()), values(values) {}

  // None if the operator has no such argument, so that one kernel can serve several operators.
  const c10::IValue& operator[](std::string_view name) const;
  // Undefined for None.
  Tensor tensor(std::string_view name) const;
  Tensor self() const { return tensor("self"); }
  std::optional<at::Scalar> number(std::string_view name) const;
  int64_t integer(std::string_view name) const { return (*this)[name].toInt(); }
  double real(std::string_view name) const { return (*this)[name].toDouble(); }
  bool flag(std::string_view name) const {
    return (*this)[name].isBool() && (*this)[name].toBool();
  }

  // The first tensor among the arguments.
  Tensor first() const;
  // The tensors that are written: `self` in place, or those of `out=`. Undefined beyond them.
  Tensor target(size_t index = 0) const;
  bool is_in_place() const { return is_written(schema.arguments().front()); }

  template <typename Test>
  bool all_inputs(Test test) const {
    bool holds = true;
    for (size_t i = 0; i < values.size(); ++i) {
      if (schema.arguments()[i].is_out()) continue;
      for_each_tensor(values[i], [&](const Tensor& each) { holds = holds && test(each); });
    }
    return holds;
  }

  const c10::FunctionSchema& schema;
  const std::span<const c10::IValue> values;
};

// What the functional form of the operator returns. A kernel may return a target that it has
// written; other results are copied to the targets.
using Results = std::vector<c10::IValue>;

// A new contiguous tensor, by default with the dtype of the other.
Tensor fresh(const Tensor& like, at::IntArrayRef sizes, std::optional<Dtype> type = std::nullopt);
inline Tensor fresh(const Tensor& like) {
  return fresh(like, like.sizes());
}
// With the sizes, strides and dtype that one of ATen's meta functions has worked out.
Tensor fresh_as(const Tensor& meta, const Tensor& local_peer);
// A copy of a contiguous CPU tensor that is never freed. It lies outside the caching allocator and
// is complete on return, so any stream and any graph may use it.
Tensor resident(c10::DeviceIndex device, const Tensor& values);
// A view with size 1 in the dimensions along which the tensor is expanded.
Tensor without_repeats(Tensor tensor);
// The input's, with ones for the last dimensions, which are normalised.
at::DimVector statistics_sizes(const Tensor& input, size_t normalised);
// Throws if a result of this dtype may not be written to the target.
void check_cast(Dtype result, const Tensor& target);

}  // namespace npu::ops::aclnn
