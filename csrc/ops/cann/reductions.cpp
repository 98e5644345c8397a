#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/atleast_1d.h>

#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {
namespace {

// The vendor is always given at least one dimension, and always keeps those that it reduces.
struct Reduction {
  Reduction(const Call& call, Dtype input_type, Dtype result_type) {
    const Tensor self = call.self();
    const c10::IValue& dim = call["dim"];
    const auto named = dim.isNone()  ? std::vector<int64_t>()
                       : dim.isInt() ? std::vector{dim.toInt()}
                                     : dim.toIntVector();
    const auto chosen = at::dim_list_to_bitset(named, self.dim());
    input = at::atleast_1d(self.to(input_type));
    at::DimVector kept_sizes(input.sizes()), sizes;
    for (int64_t d = 0; d < input.dim(); ++d) {
      const bool is_reduced = named.empty() || chosen[d];
      if (is_reduced) dims.push_back(d), kept_sizes[d] = 1;
      if (d < self.dim() && (!is_reduced || call.flag("keepdim"))) sizes.push_back(kept_sizes[d]);
    }
    result = fresh(self, sizes, result_type);
    kept = result.view(kept_sizes);
  }

  bool is_empty() const { return input.numel() == 0; }

  Tensor input;
  at::DimVector dims;
  Tensor result;
  Tensor kept;  // A view of the result.
};

Dtype accumulation_type(const Call& call, bool widens_integers) {
  if (!call["dtype"].isNone()) return call["dtype"].toScalarType();
  if (call.target().defined()) return call.target().scalar_type();
  const Tensor self = call.self();
  return widens_integers && !self.is_floating_point() ? at::kLong : self.scalar_type();
}

Tensor extreme(const Call& call, const Operator<In, Ints, bool, Out>& find) {
  const Reduction r(call, call.self().scalar_type(), call.self().scalar_type());
  find(r.input, r.dims, true, r.kept);
  return r.result;
}

// In the opposite order. Negating the lowest integer would overflow.
Tensor reversed(const Tensor& values) {
  return values.is_floating_point() ? values.neg() : values.bitwise_not();
}

// max.dim and min.dim return the values too.
Results position(const Call& call, bool of_largest) {
  const Reduction r(call, call.self().scalar_type(), at::kLong);
  const Tensor input = of_largest ? r.input : reversed(r.input);
  if (call["dim"].isNone()) {
    ArgMax(input.reshape(-1), 0, true, r.result.view(1));
  } else {
    ArgMax(input, r.dims.front(), true, r.kept);
  }
  if (call.schema.returns().size() == 1) return {r.result};
  return {extreme(call, of_largest ? Amax : Amin), r.result};
}

Results truth(const Call& call, const Operator<In, Ints, bool, Out>& test, bool if_empty) {
  const Reduction r(call, at::kBool, at::kBool);
  r.is_empty() ? void(r.result.fill_(if_empty)) : test(r.input, r.dims, true, r.kept);
  const Tensor like = call.target().defined() ? call.target() : call.self();
  return {like.scalar_type() == at::kByte ? r.result.to(at::kByte) : r.result};
}

}  // namespace

bool can_sum(const Call& call) {
  return has(kReals | kIndices, accumulation_type(call, /*widens_integers=*/true));
}

bool can_average(const Call& call) {
  return has(kReals, accumulation_type(call, /*widens_integers=*/false)) &&
         (call.self().is_floating_point() || !call["dtype"].isNone());
}

bool can_take_norm(const Call& call) {
  const double order = call.number("ord")->toDouble();
  const Dtype type = call["dtype"].toOptional<Dtype>().value_or(call.self().scalar_type());
  return (type == call.self().scalar_type() || type == at::kFloat) &&
         (order == 1 || order == 2 || (order == INFINITY && has_data(call)));
}

// To `all` and `any`, an empty list of dimensions means none.
bool names_dimensions(const Call& call) {
  return !call["dim"].isList() || !call["dim"].toListRef().empty();
}

Results sum(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/true);
  const Reduction r(call, type, type);
  r.is_empty() ? void(r.result.zero_()) : ReduceSum(r.input, r.dims, true, type, r.kept);
  return {r.result};
}

Results mean(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/false);
  const Reduction r(call, type, type);
  r.is_empty() ? void(r.result.fill_(NAN)) : Mean(r.input, r.dims, true, type, r.kept);
  return {r.result};
}

Results vector_norm(const Call& call) {
  const Dtype type = call["dtype"].toOptional<Dtype>().value_or(call.self().scalar_type());
  const Reduction r(call, type, type);
  const at::Scalar order = call.number("ord")->toDouble();
  r.is_empty() ? void(r.result.zero_())
               : LinalgVectorNorm(r.input, order, r.dims, true, type, r.kept);
  return {r.result};
}

Results amax(const Call& call) {
  return {extreme(call, Amax)};
}

Results amin(const Call& call) {
  return {extreme(call, Amin)};
}

Results argmax(const Call& call) {
  return position(call, /*of_largest=*/true);
}

Results argmin(const Call& call) {
  return position(call, /*of_largest=*/false);
}

Results all(const Call& call) {
  return truth(call, All, /*if_empty=*/true);
}

Results any(const Call& call) {
  return truth(call, Any, /*if_empty=*/false);
}

Results cumsum(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/true);
  const Tensor input = at::atleast_1d(call.self().to(type)), out = fresh(input);
  Cumsum(input, at::maybe_wrap_dim(call.integer("dim"), input.dim()), type, out);
  return {call.self().dim() == 0 ? out.squeeze_() : out};
}

}  // namespace npu::ops::aclnn
