// Random numbers.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <cfloat>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"
#include "ops/cann/model_step.h"

namespace npu::ops::aclnn {
namespace {

void draw(const Call& call, List tensors, Draw kernel) {
  if (call.is_in_place()) at::assert_no_internal_overlap(call.self());
  draw_randomly(tensors, call["generator"].toOptional<at::Generator>(), std::move(kernel));
}

Tensor fill_uniformly(const Call& call, const Tensor& numbers, double from, double to) {
  draw(call, numbers, [=](List t, uint64_t seed, uint64_t offset) {
    InplaceUniform(t[0], from, to, seed, offset);
  });
  return numbers;
}

// From 0 to 1. They are fp32, since half precision has too few.
Tensor fractions_for(const Call& call) {
  return fill_uniformly(call, fresh(call.first(), call.first().sizes(), at::kFloat), 0, 1);
}

// The vendor scales one fp32 number, so it cannot reach every integer of a wider range.
constexpr int kRandomBits = 21;

Tensor small_integers(const Call& call, int64_t from, int64_t to) {
  const Tensor numbers = fresh(call.self(), call.self().sizes(), at::kLong);
  draw(call, numbers, [=](List t, uint64_t seed, uint64_t offset) {
    InplaceRandom(t[0], from, to, seed, offset);
  });
  return numbers;
}

// Both are included.
std::pair<int64_t, int64_t> bounds_of(const Call& call) {
  const auto to = call["to"].toOptional<int64_t>();
  return {call["from"].toOptional<int64_t>().value_or(0),
          to ? *to - 1 : whole_range(call.self().scalar_type()).second};
}

}  // namespace

bool has_valid_distribution(const Call& call) {
  if (!call["p"].isNone()) return call.real("p") >= 0 && call.real("p") <= 1;
  if (!call["std"].isNone()) return call.real("std") >= 0;
  return call.real("from") <= call.real("to") && call.real("to") - call.real("from") <= FLT_MAX;
}

Results normal(const Call& call) {
  const double mean = call.real("mean"), deviation = call.real("std");
  draw(call, call.self(), [=](List t, uint64_t seed, uint64_t offset) {
    InplaceNormal(t[0], mean, deviation, seed, offset);
  });
  return {call.self()};
}

Results uniform(const Call& call) {
  return {fill_uniformly(call, call.self(), call.real("from"), call.real("to"))};
}

// The vendor has no kernel. Neither 0 nor infinity may come out, since samplers divide by these.
Results exponential(const Call& call) {
  const Tensor numbers = fractions_for(call).clamp_(FLT_EPSILON / 2, 1 - FLT_EPSILON / 2);
  return {call.self().copy_(numbers.log_().mul_(-1 / call.real("lambd")))};
}

Results bernoulli(const Call& call) {
  const double probability = call.real("p");
  return {call.self().copy_(fractions_for(call).lt(probability == 1 ? INFINITY : probability))};
}

Results bernoulli_by_element(const Call& call) {
  const Tensor self = call.self(), given = call.tensor("p").to(self.device(), at::kFloat);
  const Tensor probabilities = given.expand(self.sizes());  // The vendor does not broadcast.
  assert_none(given.clamp(0, 1).ne(given), "aten::bernoulli needs probabilities between 0 and 1.");
  draw(call, {self, probabilities}, [](List t, uint64_t seed, uint64_t offset) {
    InplaceBernoulliTensor(t[0], t[1], seed, offset);
  });
  return {self};
}

bool can_draw_integers(const Call& call) {
  if (call["to"].isInt() && call.integer("to") == INT64_MIN) return false;
  const auto [from, last] = bounds_of(call);
  const auto [lowest, highest] = whole_range(call.self().scalar_type());
  return lowest <= from && from <= last && last <= highest &&
         uint64_t(last) - uint64_t(from) <= INT64_MAX;
}

Results random_integers(const Call& call) {
  constexpr int64_t kBase = int64_t{1} << kRandomBits;
  const auto [from, last] = bounds_of(call);
  if (from >= -kBase && last < kBase)
    return {call.self().copy_(small_integers(call, from, last + 1))};
  Tensor numbers = small_integers(call, 0, kBase);
  for (int bits = kRandomBits; bits < 63; bits += kRandomBits) {
    numbers.mul_(kBase).add_(small_integers(call, 0, kBase));
  }
  if (last - from < INT64_MAX) numbers.remainder_(last - from + 1);
  return {call.self().copy_(numbers.add_(from))};
}

bool can_permute(const Call& call) {
  const int64_t count = call.integer("n");
  return count >= 0 && count - 1 <= whole_range(call.target().scalar_type()).second;
}

Results randperm(const Call& call) {
  const Tensor out = call.target(), order = fresh(out, {call.integer("n")}, at::kLong);
  draw(call, order,
       [](List t, uint64_t seed, uint64_t offset) { Randperm(t[0].numel(), seed, offset, t[0]); });
  return {order.to(out.dtype())};
}

bool can_sample(const Call& call) {
  const Tensor self = call.self();
  const int64_t count = call.integer("num_samples");
  return (self.dim() == 1 || self.dim() == 2) && self.size(-1) > 0 && self.size(-1) <= 1 << 24 &&
         count > 0 && (call.flag("replacement") || count <= self.size(-1));
}

Results multinomial(const Call& call) {
  Tensor self = call.self();
  // fp32 may not hold the weights themselves.
  if (self.scalar_type() == at::kDouble) self = self / self.abs().amax(-1, /*keepdim=*/true);
  self = self.to(at::kFloat);
  // The smallest is NaN if any is. The vendor's kernel would give an index all the same.
  const auto [smallest, largest] = self.aminmax(-1);
  assert_none((smallest.ge(0) & largest.gt(0) & largest.lt(INFINITY)).logical_not_(),
              "aten::multinomial was given probabilities that are inf, nan, negative or all 0.");
  at::DimVector sizes(self.sizes());
  sizes.back() = call.integer("num_samples");
  const Tensor out = fresh(self, sizes, at::kLong);
  const bool replaces = call.flag("replacement");
  draw(call, {self, out}, [=](List t, uint64_t seed, uint64_t offset) {
    Multinomial(t[0], t[1].size(-1), replaces, seed, offset, t[1]);
  });
  return {out};
}

}  // namespace npu::ops::aclnn
