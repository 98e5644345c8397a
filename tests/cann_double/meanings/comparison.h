// Comparisons with a number. Before the 950, each pair of them has its own rule for the type that
// both sides are converted to.
#pragma once

#include <cfloat>

#include "meanings/evaluate.h"

namespace fake::meanings {

inline Type type_on_950(Type self, Type other) {
  if (is_float(self)) return self;
  return is_float(other) ? kF32 : self == kBool ? other : self;
}

inline Type type_for_equal(Type self, Type other) {
  return !is_950() && !is_float(self) && is_float(other) ? other : type_on_950(self, other);
}

inline Type type_for_less(Type self, Type other) {
  if (is_950() || is_float(self)) return type_on_950(self, other);
  return other == kF64 ? kF32 : promote(self, other);
}

// An fp64 number is rounded to the tensor's type only if that hardly changes it.
inline Type type_for_greater(Type self, Type other, const Scalar& number) {
  if (is_950()) return type_on_950(self, other);
  if (other != kF64 || !is_float(self)) return promote(self, other);
  double rounded = round_as(self, tensor_of(number)).item<double>();
  return std::abs(rounded - number.toDouble()) <= FLT_EPSILON ? self : kF64;
}

inline Tensor compare(Tensor (*relation)(const Tensor&, const Tensor&), const Tensor& self,
                      const Scalar& other, Type type) {
  return relation(round_as(type, self), round_as(type, tensor_of(other)));
}

}  // namespace fake::meanings
