// Functions over the lists of tensors that an optimizer's step has.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

inline Tensors norms(const Tensors& list, const Scalar& order, const Tensors& out) {
  Tensors results;
  for (size_t i = 0; i < list.size(); ++i)
    results.push_back(at::linalg_vector_norm(list[i], order).reshape(out[i].sizes()));
  return results;
}

inline Results unscale(const Tensors& grads, Tensor found, const Tensor& factor) {
  for (const Tensor& grad : grads) {
    if (!grad.isfinite().all().item<bool>()) found.fill_(1);
  }
  return {at::_foreach_mul(grads, factor.item()), found};
}

inline Results update_scale(const Tensor& scale, Type type, const Tensor& tracker,
                            const Tensor& found, double growth, double backoff, i64 interval) {
  if (found.item<double>() != 0) return {scale * backoff, tracker * 0};
  if (tracker.item<i64>() + 1 != interval) return {scale, tracker + 1};
  Tensor grown = round_as(type, scale * growth);
  return {at::where(grown.isfinite(), grown, scale), tracker * 0};
}

// An empty tensor counts as none.
inline bool is_given(const Tensor& tensor) {
  return tensor.defined() && tensor.numel();
}

struct AdamSettings {
  double rate, beta1, beta2, decay, eps;
  bool amsgrad, maximize;
};

// It counts from the steps plus 1 and leaves them as they are. Nor does it write back the unscaled
// gradients. Only exactly 1 means an overflow, which by the manual zeroes them.
inline Results step_adamw(Tensors params, Tensors grads, Tensors firsts, Tensors seconds,
                          Tensors peaks, const Tensors& steps, const Tensor& scale,
                          const Tensor& found, AdamSettings with) {
  for (double* number : {&with.rate, &with.beta1, &with.beta2, &with.decay, &with.eps})
    *number = float(*number);
  if (is_given(found) && found.item<double>() == 1) {
    at::_foreach_zero_(grads);
    return {Tensors{}, grads, Tensors{}, Tensors{}, Tensors{}};
  }
  for (size_t i = 0; i < params.size(); ++i) {
    Tensor grad = is_given(scale) ? grads[i] / scale.item() : grads[i];
    double count = steps[i].item<double>() + 1, beta1 = with.beta1, beta2 = with.beta2;
    firsts[i].lerp_(with.maximize ? -grad : grad, 1 - beta1);
    seconds[i].lerp_(grad.square(), 1 - beta2);
    if (with.amsgrad) peaks[i] = at::maximum(peaks[i], seconds[i]);
    Tensor spread = ((with.amsgrad ? peaks : seconds)[i] / (1 - std::pow(beta2, count))).sqrt();
    params[i] = params[i] * (1 - with.rate * with.decay) -
                with.rate / (1 - std::pow(beta1, count)) * firsts[i] / (spread + with.eps);
  }
  return {params, Tensors{}, firsts, seconds, peaks};
}

struct SgdSettings {
  double decay, momentum, rate, dampening;
  bool nesterov, maximize, is_first_step;
};

inline Results step_sgd(Tensors params, Tensors grads, Tensors velocities, const Tensor& scale,
                        const SgdSettings& with) {
  for (size_t i = 0; i < params.size(); ++i) {
    if (is_given(scale)) grads[i] /= scale.item();
    Tensor change = with.maximize ? -grads[i] : grads[i];
    if (with.decay != 0) change = change + with.decay * params[i];
    if (!velocities.empty()) {
      velocities[i] = with.is_first_step
                          ? change
                          : with.momentum * velocities[i] + (1 - with.dampening) * change;
      change = with.nesterov ? change + with.momentum * velocities[i] : velocities[i];
    }
    params[i] -= with.rate * change;
  }
  return {params, grads, velocities};
}

}  // namespace fake::meanings
