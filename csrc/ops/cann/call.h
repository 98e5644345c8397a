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
inline constexpr Types kHalves = types(at::kHalf, at::kBFloat16);
inline constexpr Types kFloats = kHalves | types(at::kFloat);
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

using Kernel = Results(const Call&);
// Whether a kernel can do a call. It reads no data and uses no device, since strict mode asks it on
// the host driver.
using Condition = bool(const Call&);

// A new contiguous tensor, by default with the dtype of the other.
Tensor fresh(const Tensor& like, at::IntArrayRef sizes, std::optional<Dtype> type = std::nullopt);
inline Tensor fresh(const Tensor& like) {
  return fresh(like, like.sizes());
}
// With the sizes, strides and dtype that one of ATen's meta functions has worked out.
Tensor fresh_as(const Tensor& meta, const Tensor& local_peer);
// Where to put a result that is `self` with some elements changed.
inline Tensor self_or_fresh(const Call& call) {
  return call.is_in_place() ? call.self() : fresh(call.self());
}
// The same, for a kernel that works in place.
inline Tensor self_or_clone(const Call& call) {
  return call.is_in_place() ? call.self() : call.self().clone();
}
// The argument `dim`, counted from the front of `self`.
inline int64_t dim_of(const Call& call) {
  return c10::maybe_wrap_dim(call.integer("dim"), call.self().dim());
}
// An undefined tensor stays so.
inline Tensor converted(const Tensor& tensor, Dtype type) {
  return tensor.defined() && tensor.scalar_type() != type ? tensor.to(type) : tensor;
}
// Which of three gradients the argument `output_mask` asks for.
std::array<bool, 3> wanted_gradients(const Call& call);
// The number as the CPU would store it in so many elements. It throws on overflow, unless that is
// one.
Tensor stored_as(const at::Scalar& number, Dtype type, int64_t count = 0);
// The whole numbers that a dtype holds without gaps.
std::pair<int64_t, int64_t> whole_range(Dtype type);
// False for an integer beyond the range of an integer dtype.
bool holds(Dtype type, const at::Scalar& number);
// Whether the dtype is of half precision, and does not hold the number.
bool is_rounded_by(Dtype type, const at::Scalar& number);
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
