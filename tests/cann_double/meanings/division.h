// Quotients, remainders and even steps, with the precision that the vendor's kernels have.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

// No integer division traps. The manual gives a result for a divisor of 0 only for the remainder,
// so the dividend stands in for all.
template <class Divide>
Tensor divide_as(Type type, const Tensor& self, const Tensor& other, i64 by_minus_one,
                 Divide divide) {
  Tensor a = round_as(type, self), b = round_as(type, other);
  if (is_float(type)) return divide(a, b);
  Tensor ordinary = divide(a, b.masked_fill((b == 0) | (b == -1), 1));
  return at::where(b == 0, a, at::where(b == -1, a * by_minus_one, ordinary));
}

// In half precision the quotient is rounded first, and may so reach the next integer.
inline Tensor floor_quotient(const Tensor& self, const Tensor& other, Type type) {
  return divide_as(type, self, other, -1, [=](const Tensor& a, const Tensor& b) {
    bool is_half = (type == kF16 || type == kBF16) && !is_950();
    return is_half ? round_as(type, a / b).floor() : at::floor_divide(a, b);
  });
}

// Modes 0 and 1 take everything but half precision and two int32 through fp32, except on a 950.
inline Tensor quotient(const Tensor& self, const Tensor& other, Type a, Type b, int mode) {
  Type type = promote(a, b);
  if (mode == 2) return floor_quotient(self, other, type);
  bool is_kept = is_950() || type == kF16 || type == kBF16 || (a == kI32 && b == kI32);
  if (!is_kept || (mode == 0 && !is_float(type))) type = kF32;
  return divide_as(type, self, other, -1, [=](const Tensor& x, const Tensor& y) {
    if (mode == 0) return x / y;
    return is_float(type) ? round_as(type, x / y).trunc() : at::div(x, y, "trunc");
  });
}

// int64 is computed in fp32.
inline Tensor evenly_spaced(const Scalar& start, const Scalar& end, i64 steps, Type type) {
  return at::linspace(start, end, steps, type == kI64 ? at::kFloat : at::kDouble);
}

// int32 passes through fp32.
inline Tensor floor_remainder(const Tensor& self, const Tensor& other, Type type) {
  return divide_as(type, self, other, 0, [=](const Tensor& a, const Tensor& b) {
    if (type != kI32) return at::remainder(a, b);
    return at::remainder(round_as(kF32, a), round_as(kF32, b)).to(at::kLong);
  });
}

inline Tensor truncated_remainder(const Tensor& self, const Tensor& other, Type type) {
  return divide_as(type, self, other, 0,
                   [](const Tensor& a, const Tensor& b) { return at::fmod(a, b); });
}

}  // namespace fake::meanings
