// Losses.
#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/result_type.h>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

// The vendor's weight is not optional.
Tensor class_weights(const Call& call) {
  const Tensor self = call.self(), weight = call.tensor("weight");
  return weight.defined() ? weight.reshape(-1) : fresh(self, {self.size(1)}).fill_(1);
}

Tensor checked_classes(const Call& call) {
  const Tensor scores = call.tensor(call["self"].isTensor()    ? "self"
                                    : call["input"].isTensor() ? "input"
                                                               : "log_prob");
  return checked_indices(call, call.tensor("target"), 0, scores.size(1),
                         call.integer("ignore_index"));
}

// A loss that compares two tensors element by element. The vendor sees one size and one dtype.
struct ElementwiseLoss {
  explicit ElementwiseLoss(const Call& call)
      : reduction(call.integer("reduction")),
        type(at::result_type(call.self(), call.tensor("target"))),
        sizes(at::infer_size_dimvector(call.self().sizes(), call.tensor("target").sizes())),
        input(spread(call.self())),
        target(spread(call.tensor("target"))) {}

  bool is_reduced() const { return reduction != at::Reduction::None; }
  Tensor spread(const Tensor& tensor) const {
    return tensor.defined() ? tensor.to(type).expand(sizes) : tensor;
  }
  Tensor fresh_loss() const { return fresh(input, is_reduced() ? Ints() : sizes); }

  const int64_t reduction;
  const Dtype type;
  const at::DimVector sizes;
  const Tensor input, target;
};

}  // namespace

// Of rows, or of images with a class for each pixel.
bool can_take_loss(const Call& call) {
  const Tensor self = call.self(), target = call.tensor("target"), weight = call.tensor("weight");
  const Tensor grad = call.tensor("grad_output");
  if (self.dim() != (call.schema.name().starts_with("aten::nll_loss2d") ? 4 : 2)) return false;
  const bool is_reduced = call.integer("reduction") != at::Reduction::None;
  return has_data(call) && target.sizes() == self.select(1, 0).sizes() &&
         target.scalar_type() == at::kLong &&
         (!weight.defined() || weight.sizes() == Ints(self.size(1))) &&
         (!grad.defined() ||
          (call.tensor("total_weight").numel() == 1 &&
           (is_reduced ? grad.numel() == 1 && grad.dim() <= 1 : grad.sizes() == target.sizes()))) &&
         call.all_inputs([&](const Tensor& each) {
           return !each.is_cpu() && (each.is_same(target) || each.dtype() == self.dtype());
         });
}

Results nll_loss(const Call& call) {
  const Tensor self = call.self(), classes = checked_classes(call);
  const int64_t reduction = call.integer("reduction"), ignored = call.integer("ignore_index");
  const Tensor out = fresh(self, reduction == at::Reduction::None ? classes.sizes() : Ints());
  const Tensor total = fresh(self, {}), weight = class_weights(call);
  self.dim() == 2 ? NLLLoss(self, classes, weight, reduction, ignored, out, total)
                  : NLLLoss2d(self, classes, weight, reduction, ignored, out, total);
  // For the mean of no rows, some of the vendor's kernels give 0.
  if (reduction == at::Reduction::Mean) out.masked_fill_(total.eq(0), NAN);
  return {out, reduction == at::Reduction::None ? total.zero_() : total};
}

Results nll_loss_backward(const Call& call) {
  const Tensor self = call.self(), classes = checked_classes(call), weight = class_weights(call);
  const Tensor grad = call.tensor("grad_output"), total = call.tensor("total_weight");
  const int64_t reduction = call.integer("reduction"), ignored = call.integer("ignore_index");
  const Tensor out = fresh(self);
  // The vendor's must not be 0, as it is when all rows are ignored.
  const Tensor divisor =
      reduction == at::Reduction::Mean ? total.masked_fill(total.eq(0), 1) : total;
  self.dim() == 2
      ? NLLLossBackward(grad, self, classes, weight, reduction, ignored, divisor, out)
      : NLLLoss2dBackward(grad, self, classes, weight, reduction, ignored, divisor, out);
  return {out};
}

// npu_cross_entropy_loss has checked the arguments. The loss of each row is fp32.
Results cross_entropy(const Call& call) {
  const Tensor input = call.tensor("input"), classes = checked_classes(call);
  const Tensor weight = converted(call.tensor("weight"), at::kFloat), scores = input.to(at::kFloat);
  const Tensor loss = fresh(scores, classes.sizes()), log_prob = fresh(scores);
  const int64_t ignored = call.integer("ignore_index");
  CrossEntropyLoss(scores, classes, weight, "none", ignored, call.real("smoothing"), 0, false, loss,
                   log_prob, fresh(loss), fresh(loss));
  const Tensor counts = classes.ne(ignored);
  const Tensor row_weights =
      weight.defined() ? weight.index_select(0, classes * counts) * counts : counts;
  return {loss, log_prob.to(input.dtype()), row_weights.to(at::kFloat)};
}

Results cross_entropy_backward(const Call& call) {
  const Tensor log_prob = call.tensor("log_prob"), classes = checked_classes(call);
  const int64_t ignored = call.integer("ignore_index");
  // The mean of no rows has an infinite gradient, which must not reach the rows that it ignores.
  const Tensor grad = call.tensor("grad").to(at::kFloat).masked_fill(classes.eq(ignored), 0);
  const Tensor out = fresh(log_prob, log_prob.sizes(), at::kFloat);
  CrossEntropyLossGrad(grad, log_prob.to(at::kFloat), classes,
                       converted(call.tensor("weight"), at::kFloat), Tensor(), Tensor(), "none",
                       ignored, /*smoothing=*/0, 0, out);
  return {out.to(log_prob.dtype())};
}

bool can_compare(const Call& call) {
  const Tensor self = call.self(), target = call.tensor("target");
  if (!at::are_expandable(self.sizes(), target.sizes())) return false;
  const at::DimVector sizes = at::infer_size_dimvector(self.sizes(), target.sizes());
  return has_data(call) && call.all_inputs([&](In each) {
    return !each.is_cpu() && has(kFloats, each.scalar_type()) &&
           at::is_expandable_to(each.sizes(), sizes);
  });
}

Results mse_loss(const Call& call) {
  const ElementwiseLoss loss(call);
  const Tensor out = loss.fresh_loss();
  MseLoss(loss.input, loss.target, loss.reduction, out);
  return {out};
}

Results mse_loss_backward(const Call& call) {
  const ElementwiseLoss loss(call);
  // In half precision, the vendor's factor for the mean of many elements would vanish.
  const auto wide = [](In tensor) { return tensor.to(at::kFloat); };
  const Tensor out = fresh(loss.input, loss.sizes, at::kFloat);
  MseLossBackward(wide(call.tensor("grad_output")), wide(loss.input), wide(loss.target),
                  loss.reduction, out);
  return {out.to(loss.type)};
}

Results smooth_l1_loss(const Call& call) {
  const ElementwiseLoss loss(call);
  const Tensor out = loss.fresh_loss();
  SmoothL1Loss(loss.input, loss.target, loss.reduction, call.real("beta"), out);
  return {out};
}

Results smooth_l1_loss_backward(const Call& call) {
  const ElementwiseLoss loss(call);
  const Tensor out = fresh(loss.input);
  SmoothL1LossBackward(loss.spread(call.tensor("grad_output")), loss.input, loss.target,
                       loss.reduction, call.real("beta"), out);
  return {out};
}

Results binary_cross_entropy(const Call& call) {
  const ElementwiseLoss loss(call);
  const auto is_outside = [](In each) { return each.clamp(0, 1).ne(each); };
  assert_none(is_outside(loss.input) | is_outside(loss.target),
              "aten::binary_cross_entropy needs an input and a target between 0 and 1.");
  const Tensor out = loss.fresh_loss();
  BinaryCrossEntropy(loss.input, loss.target, loss.spread(call.tensor("weight")), loss.reduction,
                     out);
  return {out};
}

Results binary_cross_entropy_backward(const Call& call) {
  const ElementwiseLoss loss(call);
  const Tensor out = fresh(loss.input);
  BinaryCrossEntropyBackward(loss.spread(call.tensor("grad_output")), loss.input, loss.target,
                             loss.spread(call.tensor("weight")), loss.reduction, out);
  return {out};
}

}  // namespace npu::ops::aclnn
