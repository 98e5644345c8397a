// Losses. Reductions are numbered as in ATen: none, mean, sum.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

inline i64 reduction_named(const std::string& name) {
  return name == "none" ? 0 : name == "sum" ? 2 : 1;
}

// A reduced loss may have any shape that holds one element.
inline Tensor as_loss(const Tensor& loss, i64 reduction, const Tensor& out) {
  return reduction ? loss.reshape(out.sizes()) : loss;
}

// Unlike ATen's, it does not check that the probabilities are in [0, 1].
inline Tensor binary_loss(const Tensor& self, const Tensor& target, const Tensor& weight,
                          i64 reduction) {
  Tensor each =
      (target - 1) * (-self).log1p().clamp_min(-100) - target * self.log().clamp_min(-100);
  if (weight.defined()) each = each * weight;
  return reduction == 0 ? each : reduction == 1 ? each.mean() : each.sum();
}

inline Tensor labels_within(const Tensor& target, i64 classes, i64 ignored) {
  within(target.masked_select(target != ignored), classes);
  return target;
}

// The total weight is left unwritten without a reduction.
inline Results image_loss(const Tensor& self, const Tensor& target, const Tensor& weight,
                          i64 reduction, i64 ignored, const Tensor& out, const Tensor& total) {
  auto [loss, weights] = at::nll_loss2d_forward(self, target, weight, reduction, ignored);
  return {as_loss(loss, reduction, out), reduction ? weights.reshape(total.sizes()) : unwritten};
}

inline Tensor cross_entropy_gradient(const Tensor& grad, const Tensor& log_prob,
                                     const Tensor& target, const Tensor& weight, i64 reduction,
                                     i64 ignored) {
  Tensor total = std::get<1>(at::nll_loss_forward(log_prob, target, weight, reduction, ignored));
  Tensor picked = at::nll_loss_backward(grad, log_prob, target, weight, reduction, ignored, total);
  return picked - log_prob.exp() * picked.sum(1, true);
}

}  // namespace fake::meanings
