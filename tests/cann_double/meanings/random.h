// Random numbers, which follow from the seed and the offset alone.
#pragma once

#include "meanings/evaluate.h"
#include "ops/draws.h"

namespace fake::meanings {

// In (0, 1).
inline Tensor uniform(at::IntArrayRef sizes, i64 seed, i64 offset) {
  Tensor result = at::empty(sizes, at::kDouble);
  double* values = result.data_ptr<double>();
  Draws draws(seed, offset);
  for (i64 i = 0; i < result.numel(); ++i) values[i] = draws[i] + 0x1p-25;
  return result;
}

inline Tensor random_integers(at::IntArrayRef sizes, i64 from, i64 to, i64 seed, i64 offset) {
  Tensor result = at::empty(sizes, at::kLong);
  i64* values = result.data_ptr<i64>();
  Draws draws(seed, offset);
  for (i64 i = 0; i < result.numel(); ++i) values[i] = from + draws.bits(i) % u64(to - from);
  return result;
}

// Weights that are negative, not finite or all zero give some category, and no error.
inline Tensor sample(const Tensor& weights, i64 count, bool replacement, i64 seed, i64 offset) {
  if (!replacement)
    return std::get<1>(at::topk(weights / -uniform(weights.sizes(), seed, offset).log(), count));
  Tensor ends = weights.cumsum(-1);
  Integers sizes = weights.sizes().vec();
  sizes.back() = count;
  Tensor points = uniform(sizes, seed, offset) * ends.narrow(-1, -1, 1);
  return at::searchsorted(ends, points).clamp_max(weights.size(-1) - 1);
}

// The probabilities pair off with the elements in order. Elements without one are undefined.
inline Tensor bernoulli_by_place(const Tensor& self, const Tensor& prob, i64 seed, i64 offset) {
  i64 paired = std::min(self.numel(), prob.numel());
  Tensor result = at::full({self.numel()}, 77, at::kLong);
  result.narrow(0, 0, paired) =
      uniform({paired}, seed, offset) < prob.flatten().narrow(0, 0, paired);
  return result.view(self.sizes());
}

}  // namespace fake::meanings
