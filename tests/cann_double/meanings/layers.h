// Convolution, normalisation, pooling and resizing.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

inline Results masked(const std::tuple<Tensor, Tensor, Tensor>& all, const Integers& mask) {
  auto [first, second, third] = all;
  return {mask[0] ? first : unwritten, mask[1] ? second : unwritten, mask[2] ? third : unwritten};
}

inline Tensor or_filled(const Tensor& given, i64 length, double value) {
  return given.defined() ? given : at::full({length}, value, at::kDouble);
}

inline std::optional<double> if_positive(double scale) {
  return scale > 0 ? std::optional(scale) : std::nullopt;
}

inline std::optional<i64> unless_zero(i64 divisor) {
  return divisor ? std::optional(divisor) : std::nullopt;
}

// Before the 950, what is saved is the variance and not the inverse of the deviation.
inline Results normalise_batch(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               Tensor mean, Tensor variance, bool training, double momentum,
                               double eps) {
  i64 channels = input.size(1);
  if (!input.numel()) {
    return {unwritten, unwritten, input, or_filled({}, channels, 0), or_filled({}, channels, NAN)};
  }
  mean = or_filled(mean, channels, 0);
  variance = or_filled(variance, channels, 1);
  auto [out, saved_mean, inverse] =
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps);
  if (!training) return {unwritten, unwritten, out, unwritten, unwritten};
  Tensor spread = is_950() ? inverse : input.transpose(0, 1).flatten(1).var({1}, false);
  return {mean, variance, out, saved_mean, spread};
}

// Nothing is written for an empty input.
inline Results normalise_batch_backward(const Tensor& grad, const Tensor& input,
                                        const Tensor& weight, const Tensor& mean,
                                        const Tensor& variance, const Tensor& saved_mean,
                                        const Tensor& saved_spread, bool training, double eps,
                                        const Integers& mask) {
  if (!input.numel()) return {unwritten, unwritten, unwritten};
  i64 channels = input.size(1);
  Tensor spread = or_filled(saved_spread, channels, 1);
  return masked(at::native_batch_norm_backward(
                    grad, input, or_filled(weight, channels, 1), or_filled(mean, channels, 0),
                    or_filled(variance, channels, 1), or_filled(saved_mean, channels, 0),
                    is_950() ? spread : (spread + eps).rsqrt(), training, eps, {true, true, true}),
                mask);
}

// Before the 950, max pooling does not support NaN and -inf. Here both count as the lowest fp16.
inline Tensor poolable(const Tensor& self) {
  return is_950() ? self : at::nan_to_num(self, -65504.0, HUGE_VAL, -65504.0);
}

inline Results add_and_normalise(const Tensor& sum, const Tensor& gamma, double eps) {
  Integers axes;
  for (i64 i = 1; i <= gamma.dim(); ++i) axes.push_back(-i);
  Tensor inverse = (sum.square().mean(axes, true) + eps).rsqrt();
  return {sum * inverse * gamma, inverse, sum};
}

}  // namespace fake::meanings
