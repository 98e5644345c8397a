// Fused AdamW, and GradScaler's two operators.
#include <ATen/ops/promote_types.h>
#include <ATen/ops/where.h>

#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {

bool can_step(const Call& call) {
  const std::vector<Tensor> parameters = call["self"].toTensorVector();
  const auto matches = [&](const char* name) {
    return std::ranges::equal(call[name].toTensorVector(), parameters, [](In each, In parameter) {
      return each.sizes() == parameter.sizes() && each.dtype() == parameter.dtype() &&
             has(kFloats, each.scalar_type());
    });
  };
  return matches("grads") && matches("exp_avgs") && matches("exp_avg_sqs") &&
         (!call.flag("amsgrad") || matches("max_exp_avg_sqs")) &&
         call["state_steps"].toListRef().size() == parameters.size();
}

Results adamw(const Call& call) {
  ApplyAdamWV2.require();  // Before any gradient is unscaled.
  // The vendor's kernel cannot skip a step, so with a GradScaler the host has to wait and see.
  const Tensor found_inf = call.tensor("found_inf"), scale = call.tensor("grad_scale");
  if (found_inf.defined() && found_inf.item<double>() == 1) return {};
  const double rate = call["lr"].isTensor() ? call.tensor("lr").item<double>() : call.real("lr");
  for (size_t i = 0; i < call["self"].toListRef().size(); ++i) {
    const auto of = [&](const char* name) -> In { return call[name].toListRef()[i].toTensor(); };
    if (scale.defined()) of("grads").copy_(of("grads").to(at::kFloat) / scale.squeeze());
    // PyTorch has counted this step already, and the kernel counts it again.
    const Tensor earlier_steps =
        fresh(of("self"), {1}, at::kFloat).fill_(of("state_steps").squeeze());
    const Tensor largest = call.flag("amsgrad") ? of("max_exp_avg_sqs") : Tensor();
    ApplyAdamWV2(of("self"), of("exp_avgs"), of("exp_avg_sqs"), largest, of("grads"),
                 earlier_steps.sub_(1), rate, call.real("beta1"), call.real("beta2"),
                 call.real("weight_decay"), call.real("eps"), call.flag("amsgrad"),
                 call.flag("maximize"));
  }
  return {};
}

bool can_unscale(const Call& call) {
  return call.tensor("found_inf").numel() == 1 && call.tensor("inv_scale").numel() == 1 &&
         call.all_inputs([](const Tensor& each) { return each.is_floating_point(); });
}

Results unscale(const Call& call) {
  const Tensor found_inf = call.tensor("found_inf"), factor = call.tensor("inv_scale").squeeze();
  for (const Tensor& grad : call["self"].toTensorVector()) {
    found_inf.masked_fill_(grad.abs().lt(INFINITY).all().logical_not(), 1);
    // In half precision the factor itself could vanish.
    grad.copy_(grad.to(at::promote_types(grad.scalar_type(), at::kFloat)) * factor);
  }
  return {};
}

Results update_scale(const Call& call) {
  const Tensor scale = call.self(), tracker = call.tensor("growth_tracker");
  const Tensor has_overflowed = call.tensor("found_inf").squeeze().ne(0);
  const Tensor successes = (tracker + 1).masked_fill_(has_overflowed, 0);
  const Tensor is_due = successes.squeeze().eq(call.integer("growth_interval"));
  const Tensor grown = scale * call.real("scale_growth_factor");
  tracker.copy_(successes.masked_fill_(is_due, 0));
  return {at::where(has_overflowed, scale * call.real("scale_backoff_factor"),
                    at::where(is_due & grown.abs().lt(INFINITY), grown, scale))};
}

}  // namespace npu::ops::aclnn
