// The fused optimizers, and GradScaler's two operators.
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/where.h>

#include "ops/cann/kernels/kernels.h"
#include "ops/cann/kernels/lists.h"

namespace npu::ops::aclnn {
namespace {

using Tensors = std::vector<Tensor>;

constexpr size_t kLongestForSteps = 48, kLongestForUnscaling = 256;

// The vendor's optimizers want at least one dimension.
Tensors list_of(const Call& call, const char* name) {
  return at::atleast_1d(call[name].toTensorVector());
}

double learning_rate(const Call& call) {
  return call["lr"].isTensor() ? call.tensor("lr").item<double>() : call.real("lr");
}

// It waits for the stream.
bool has_overflowed(const Call& call) {
  const Tensor found_inf = call.tensor("found_inf");
  return found_inf.defined() && found_inf.item<double>() == 1;
}

// In place, as in PyTorch. Those of a step that is skipped stay as they are.
Tensors unscaled_gradients(const Call& call) {
  const Tensors grads = list_of(call, "grads");
  const Tensor scale = call.tensor("grad_scale"), found_inf = call.tensor("found_inf");
  if (!scale.defined()) return grads;
  Tensor factor = scale.to(grads.front().device(), at::kFloat).reciprocal().reshape(1);
  if (found_inf.defined()) factor.masked_fill_(found_inf.eq(1).reshape(1), 1);
  Tensor unused = fresh(factor).zero_();
  at::_amp_foreach_non_finite_check_and_unscale_(grads, unused, factor);
  return grads;
}

// With Adam's and SGD's weight decay, which joins the gradient after that has been negated.
Tensors with_decay(const Call& call, const Tensors& grads) {
  const double decay = call.real("weight_decay") * (call.flag("maximize") ? -1 : 1);
  return decay == 0 ? grads : at::_foreach_add(grads, list_of(call, "self"), decay);
}

void compose_sgd(const Call& call, Tensors steps) {
  const Tensors buffers = list_of(call, "momentum_buffer_list");
  const double momentum = call.real("momentum");
  steps = with_decay(call, steps);
  if (call.flag("maximize")) steps = at::_foreach_mul(steps, -1.0);
  if (!buffers.empty()) {
    if (call.flag("is_first_step")) {
      at::_foreach_copy_(buffers, steps);
    } else {
      at::_foreach_mul_(buffers, momentum);
      at::_foreach_add_(buffers, steps, 1 - call.real("dampening"));
    }
    steps = call.flag("nesterov") ? at::_foreach_add(steps, buffers, momentum) : buffers;
  }
  at::_foreach_add_(list_of(call, "self"), steps, -learning_rate(call));
}

}  // namespace

bool can_step(const Call& call) {
  const Tensors parameters = call["self"].toTensorVector();
  const auto matches = [&](const char* name) {
    return std::ranges::equal(call[name].toTensorVector(), parameters, [&](In each, In parameter) {
      return each.sizes() == parameter.sizes() && each.dtype() == parameters.front().dtype();
    });
  };
  if (!matches("self") || !matches("grads")) return false;
  if (call["state_steps"].isNone()) {
    return call.real("momentum") == 0 ? call["momentum_buffer_list"].toListRef().empty()
                                      : matches("momentum_buffer_list");
  }
  return matches("exp_avgs") && matches("exp_avg_sqs") &&
         (!call.flag("amsgrad") || matches("max_exp_avg_sqs")) &&
         call["state_steps"].toListRef().size() == parameters.size();
}

// For Adam and AdamW.
Results adam(const Call& call) {
  const bool takes_lists = FusedAdamw.exists();
  if (!takes_lists) {
    ApplyAdamWV2.require();  // Before any gradient is unscaled.
    // That kernel cannot skip a step, so with a GradScaler the host has to wait and see.
    if (has_overflowed(call)) return {};
  }
  const bool is_decoupled = call.schema.name() == "aten::_fused_adamw_";
  const bool amsgrad = call.flag("amsgrad"), maximize = call.flag("maximize");
  const double rate = learning_rate(call), beta1 = call.real("beta1"), beta2 = call.real("beta2");
  const double decay = is_decoupled ? call.real("weight_decay") : 0, eps = call.real("eps");
  const Tensors parameters = list_of(call, "self"), unscaled = unscaled_gradients(call);
  const Tensors grads = is_decoupled ? unscaled : with_decay(call, unscaled);
  // PyTorch has counted this step already, and the kernels count it again.
  Tensors steps = list_of(call, "state_steps");
  for (Tensor& each : steps) each = each.to(parameters.front().device(), at::kFloat);
  const Tensor found_inf = call.tensor("found_inf");
  const Tensor skips =
      found_inf.defined() ? found_inf.to(steps.front().options()).reshape(1) : Tensor();
  for_each_piece(
      {parameters, grads, list_of(call, "exp_avgs"), list_of(call, "exp_avg_sqs"),
       amsgrad ? list_of(call, "max_exp_avg_sqs") : Tensors(), at::_foreach_add(steps, -1)},
      takes_lists ? kLongestForSteps : 1, [&](const Piece& piece) {
        const auto& l = piece.lists;
        if (takes_lists) {
          return FusedAdamw(l[0], l[1], l[2], l[3], l[4], l[5], Tensor(), skips, rate, beta1, beta2,
                            decay, eps, amsgrad, maximize);
        }
        ApplyAdamWV2(l[0][0], l[2][0], l[3][0], amsgrad ? l[4][0] : Tensor(), l[1][0], l[5][0],
                     rate, beta1, beta2, decay, eps, amsgrad, maximize);
      });
  return {};
}

// The vendor's kernel cannot skip a step.
Results sgd(const Call& call) {
  if (has_overflowed(call)) return {};
  const Tensors grads = unscaled_gradients(call);
  const double momentum = call.real("momentum"), dampening = call.real("dampening");
  // The vendor takes a tiny momentum for none.
  const bool is_usual = (momentum == 0 || momentum > 1e-6) && dampening >= 0;
  if (!is_usual || !FusedSgd.exists()) return compose_sgd(call, grads), Results();
  const double rate = learning_rate(call);
  for_each_piece({list_of(call, "self"), grads, list_of(call, "momentum_buffer_list")},
                 kLongestForSteps, [&](const Piece& piece) {
                   FusedSgd(piece.lists[0], piece.lists[1], piece.lists[2], Tensor(),
                            call.real("weight_decay"), momentum, rate, dampening,
                            call.flag("nesterov"), call.flag("maximize"),
                            call.flag("is_first_step"));
                 });
  return {};
}

bool can_unscale(const Call& call) {
  const auto is_one_float = [](In each) {
    return each.numel() == 1 && each.scalar_type() == at::kFloat && !each.is_cpu();
  };
  return is_one_float(call.tensor("found_inf")) && is_one_float(call.tensor("inv_scale")) &&
         call.all_inputs([](const Tensor& each) { return each.is_floating_point(); });
}

Results unscale(const Call& call) {
  const Tensor found_inf = call.tensor("found_inf"), factor = call.tensor("inv_scale");
  std::map<Dtype, Tensors> by_dtype;
  for (const Tensor& grad : call["self"].toTensorVector()) {
    if (has(kFloats, grad.scalar_type()) && grad.is_contiguous() &&
        ForeachNonFiniteCheckAndUnscale.exists()) {
      by_dtype[grad.scalar_type()].push_back(grad);
      continue;
    }
    found_inf.masked_fill_(grad.abs().lt(INFINITY).all().logical_not(), 1);
    // In half precision the factor itself could vanish.
    grad.copy_(grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat)) * factor.squeeze());
  }
  for (const auto& [type, grads] : by_dtype) {
    for_each_piece({grads}, kLongestForUnscaling, [&](const Piece& piece) {
      ForeachNonFiniteCheckAndUnscale(piece.out, found_inf, factor);
    });
  }
  return {};
}

bool can_update_scale(const Call& call) {
  return call.tensor("growth_tracker").scalar_type() == at::kInt &&
         call.tensor("found_inf").scalar_type() == at::kFloat && is_on_device(call) &&
         call.integer("growth_interval") > 0 && call.integer("growth_interval") <= INT32_MAX &&
         call.all_inputs([](In each) { return each.numel() == 1; });
}

Results update_scale(const Call& call) {
  const Tensor scale = call.self().view(1), tracker = call.tensor("growth_tracker").view(1);
  const Tensor found_inf = call.tensor("found_inf").view(1);
  const double growth = call.real("scale_growth_factor"),
               backoff = call.real("scale_backoff_factor");
  const int64_t interval = call.integer("growth_interval");
  Tensor new_scale = fresh(scale), successes = fresh(tracker);
  if (AmpUpdateScale.exists()) {
    AmpUpdateScale(scale, tracker, found_inf, growth, backoff, interval, new_scale, successes);
  } else {
    const Tensor has_failed = found_inf.ne(0), grown = scale * growth;
    successes = (tracker + 1).masked_fill_(has_failed, 0);
    const Tensor is_due = successes.eq(interval);
    successes.masked_fill_(is_due, 0);
    new_scale = at::where(has_failed, scale * backoff,
                          at::where(is_due & grown.abs().lt(INFINITY), grown, scale));
  }
  tracker.copy_(successes);
  scale.copy_(new_scale);
  return {call.self()};
}

}  // namespace npu::ops::aclnn
