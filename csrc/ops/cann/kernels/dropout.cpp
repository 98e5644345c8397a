// Dropout. The vendor's kernels keep a bit for each element.
#include <torch/csrc/autograd/custom_function.h>

#include "core/runtime/errors.h"
#include "ops/cann/kernels/kernels.h"
#include "ops/cann/model_step.h"
#include "ops/cann/overrides.h"
#include "util/round_up.h"

namespace npu::ops::aclnn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor draw_mask(const Tensor& input, double p) {
  const int64_t count = input.numel();
  const Tensor bits = fresh(input, {static_cast<int64_t>(round_up(count, 128) / 8)}, at::kByte);
  draw_randomly(bits, std::nullopt, [=](List t, uint64_t seed, uint64_t offset) {
    DropoutGenMask(Ints(count), p, seed, offset, t[0]);
  });
  return bits;
}

Tensor apply_mask(const Tensor& input, const Tensor& bits, double p) {
  const Tensor out = fresh(input);
  with_torch_errors([&] { DropoutDoMask(input, bits, p, out); });
  return out;
}

// What each element is multiplied by.
Tensor factors(Ints sizes, Dtype type, const Tensor& bits, double p) {
  return apply_mask(fresh(bits, sizes, type).fill_(1), bits, p);
}

// It is its own gradient.
struct MaskedDropout : torch::autograd::Function<MaskedDropout> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& bits,
                        double p) {
    context->save_for_backward({bits});
    context->saved_data["p"] = p;
    return apply_mask(input, bits, p);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor grad = grads[0], bits = context->get_saved_variables()[0];
    const double p = context->saved_data["p"].toDouble();
    return {is_unobserved(grad) ? apply(grad, bits, p)
                                : grad * factors(grad.sizes(), grad.scalar_type(), bits, p),
            Tensor(), Tensor()};
  }
};

}  // namespace

void choose_dropout(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, arguments_of(op, *stack));
  const Tensor input = call.tensor("input");
  const double p = call.real("p");
  if (!call.flag("train") || !(p > 0 && p < 1) || !is_unobserved(input) ||
      !has(kFloats, input.scalar_type()) || input.numel() == 0 || input.dim() > kMostDimensions ||
      !DropoutDoMask.exists()) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  common_device(op, call.values);  // For its checks.
  Tensor bits;
  with_torch_errors([&] { bits = draw_mask(input, p); });
  torch::jit::drop(*stack, call.values.size());
  stack->emplace_back(MaskedDropout::apply(input, bits, p));
}

// The same numbers, with the mask of bool that PyTorch promises.
Results native_dropout(const Call& call) {
  const Tensor input = call.tensor("input");
  const double p = call["train"].toOptional<bool>().value_or(true) ? call.real("p") : 0;
  if (p == 0 || p == 1 || input.numel() == 0) {
    return {input * (1 - p), fresh(input, input.sizes(), at::kBool).fill_(p == 0)};
  }
  const Tensor bits = draw_mask(input, p);
  const Tensor mask = factors(input.sizes(), at::kBFloat16, bits, p).to(at::kBool);
  const bool is_wide = input.scalar_type() == at::kDouble;
  return {is_wide ? input.mul(mask).mul_(1 / (1 - p)) : apply_mask(input, bits, p), mask};
}

}  // namespace npu::ops::aclnn
