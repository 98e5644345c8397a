#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/atleast_1d.h>

#include "ops/cann/kernels/kernels.h"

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
    input = converted(self.dim() == 0 ? self.view(1) : self, input_type);
    at::DimVector kept_sizes(input.sizes()), sizes;
    for (int64_t d = 0; d < input.dim(); ++d) {
      const bool is_reduced = named.empty() || chosen[d];
      if (is_reduced) dims.push_back(d), kept_sizes[d] = 1;
      if (d < self.dim() && (!is_reduced || call.flag("keepdim"))) sizes.push_back(kept_sizes[d]);
    }
    result = fresh(self, sizes, result_type);
    kept = sizes == kept_sizes ? result : result.view(kept_sizes);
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

Tensor scan(const Call& call, c10::function_ref<void(In input, In out)> launch) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/true);
  const Tensor given = at::atleast_1d(call.self().to(type));
  const Tensor input = has(kReals | kIndices, type) ? given : given.to(at::kInt),
               out = fresh(input);
  launch(input, out);
  return out.to(type).view(call.self().sizes());
}

double correction_of(const Call& call) {
  return call.number("correction").value_or(1).toDouble();
}

}  // namespace

bool can_sum(const Call& call) {
  return has(kReals | kIndices, accumulation_type(call, /*widens_integers=*/true));
}

bool can_scan(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/true);
  return has(kUsual, type) && (!call.is_in_place() || type == call.self().scalar_type());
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
  // The vendor converts as it sums.
  const bool counts = call.self().scalar_type() == at::kBool;
  const Reduction r(call, counts ? at::kBool : type, type);
  r.is_empty() ? void(r.result.zero_()) : ReduceSum(r.input, r.dims, true, type, r.kept);
  return {r.result};
}

Results mean(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/false);
  // Only the mean is narrowed, and not each element.
  const Dtype wide = has(kHalves, type) && call.self().scalar_type() != type ? at::kFloat : type;
  const Reduction r(call, wide, wide);
  r.is_empty() ? void(r.result.fill_(NAN)) : Mean(r.input, r.dims, true, wide, r.kept);
  return {converted(r.result, type)};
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
  const auto counts = known_values(call.self());
  const Tensor sums =
      scan(call, [&](In input, In out) { Cumsum(input, dim_of(call), out.scalar_type(), out); });
  if (counts && counts->lowest >= 0 && counts->largest_total.value_or(INT64_MAX) <= INT32_MAX &&
      sums.dim() == 1) {
    remember_values(sums, {0, *counts->largest_total, std::nullopt, /*is_ascending=*/true});
  }
  return {sums};
}

Results cumprod(const Call& call) {
  return {
      scan(call, [&](In input, In out) { Cumprod(input, dim_of(call), out.scalar_type(), out); })};
}

Results cummax(const Call& call) {
  const Tensor self = call.self(), values = fresh(self);
  const Tensor indices = fresh(self, self.sizes(), at::kLong);
  Cummax(at::atleast_1d(self), dim_of(call), at::atleast_1d(values), at::atleast_1d(indices));
  return {values, indices};
}

Results prod(const Call& call) {
  const Dtype type = accumulation_type(call, /*widens_integers=*/true);
  const Reduction r(call, type, type);
  if (r.is_empty()) return {r.result.fill_(1)};
  call["dim"].isNone() ? ProdDim(r.input.reshape(-1), 0, true, type, r.result.view(1))
                       : ProdDim(r.input, r.dims.front(), true, type, r.kept);
  return {r.result};
}

Results aminmax(const Call& call) {
  const Reduction r(call, call.self().scalar_type(), call.self().scalar_type());
  const Tensor largest = fresh(r.result);
  Aminmax(r.input, r.dims, true, r.kept, largest.view(r.kept.sizes()));
  return {r.result, largest};
}

// The vendor's correction is a whole number. With too few elements, the CPU warns.
bool can_take_variance(const Call& call) {
  const Tensor self = call.self();
  const at::DimVector dims = call["dim"].isNone() ? at::DimVector() : call["dim"].toDimVector();
  int64_t count = dims.empty() ? self.numel() : 1;
  for (const int64_t dim : dims) {
    if (dim < -self.dim() || dim >= self.dim()) return false;
    count *= self.size(dim);
  }
  const double correction = correction_of(call);
  return self.numel() > 0 && correction >= 0 && correction == std::floor(correction) &&
         count > correction;
}

// For var, std, var_mean and std_mean.
Results variance(const Call& call) {
  const bool takes_root = call.schema.name().starts_with("aten::std");
  const auto correction = static_cast<int64_t>(correction_of(call));
  const Dtype type = call.self().scalar_type();
  if (call.schema.returns().size() == 1) {
    const Reduction r(call, type, type);
    (takes_root ? Std : VarCorrection)(r.input, r.dims, correction, true, r.kept);
    return {r.result};
  }
  const Reduction r(call, at::kFloat, at::kFloat);
  const Tensor mean = fresh(r.result);
  VarMean(r.input, r.dims, correction, true, r.kept, mean.view(r.kept.sizes()));
  return {(takes_root ? r.result.sqrt_() : r.result).to(type), mean.to(type)};
}

Results histc(const Call& call) {
  const Tensor self = call.self();
  // The vendor counts in the input's dtype, and converts the bounds to it.
  const auto is_small_whole = [&](const char* name) {
    const double bound = call.number(name)->toDouble();
    return bound == std::floor(bound) && std::abs(bound) <= INT32_MAX;
  };
  const bool is_whole = !self.is_floating_point() && is_small_whole("min") && is_small_whole("max");
  const Tensor input =
      self.to(is_whole ? c10::promoteTypes(self.scalar_type(), at::kInt) : at::kFloat);
  const Tensor out = fresh(input, {call.integer("bins")});
  if (self.numel() == 0) return {out.zero_().to(self.dtype())};
  Histc(input.reshape(-1), out.numel(), call.number("min"), call.number("max"), out);
  return {remember_values(out.to(self.dtype()), {0, self.numel(), self.numel()})};
}

}  // namespace npu::ops::aclnn
