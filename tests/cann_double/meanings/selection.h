// Functions that pick or replace elements.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

// An index outside the tensor is passed over.
inline Tensor fill_at(const Tensor& self, i64 dim, const Tensor& index, const Scalar& value) {
  i64 size = self.dim() ? self.size(dim) : 1;
  return at::index_fill(self, dim, index.masked_select((index >= -size) & (index < size)), value);
}

inline Tensor scatter_by_code(const Tensor& self, i64 dim, const Tensor& index, const Tensor& src,
                              i64 code, bool include_self) {
  constexpr const char* kReductions[] = {"", "sum", "prod", "amax", "amin", "mean"};
  return code ? at::scatter_reduce(self, dim, index, src, kReductions[code], include_self)
              : at::scatter(self, dim, index, src);
}

// Nothing is written for an empty input, not even the sizes.
inline Results unique_sorted(const Tensor& self, bool with_inverse, bool with_counts) {
  if (!self.numel()) return {unwritten, unwritten, unwritten};
  auto [values, inverse, counts] = at::_unique2(self, true, true, true);
  return {values, with_inverse || with_counts ? inverse : unwritten,
          with_counts ? counts : unwritten};
}

// A dimension of 1000 means none.
inline Results unique_runs(const Tensor& self, bool with_inverse, bool with_counts, i64 dim) {
  if (!self.numel()) return {unwritten, unwritten, unwritten};
  auto [values, inverse, counts] =
      at::unique_consecutive(self, true, true, dim == 1000 ? std::nullopt : std::optional(dim));
  return {values, with_inverse ? inverse : unwritten, with_counts ? counts : unwritten};
}

}  // namespace fake::meanings
