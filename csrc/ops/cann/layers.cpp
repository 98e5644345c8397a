// Softmax, the loss and layer norm.
#include <ATen/core/Reduction.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/nll_loss_backward_meta_dispatch.h>
#include <ATen/ops/nll_loss_forward_meta_dispatch.h>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {
namespace {

bool is_logarithmic(const Call& call) {
  return call.schema.name().starts_with("aten::_log_");
}

// The vendor's weight is not optional.
Tensor class_weights(const Call& call) {
  const Tensor self = call.self(), weight = call.tensor("weight");
  return weight.defined() ? weight.reshape(-1) : fresh(self, {self.size(-1)}).fill_(1);
}

Tensor checked_classes(const Call& call) {
  return checked_indices(call, call.tensor("target"), 0, call.self().size(-1),
                         call.integer("ignore_index"));
}

}  // namespace

bool can_softmax(const Call& call) {
  const Tensor first = call.first();
  return has_one_dtype(call) && !call.flag("half_to_float") &&
         call["input_dtype"].toOptional<Dtype>().value_or(first.scalar_type()) ==
             first.scalar_type() &&
         call.all_inputs([&](const Tensor& each) { return each.sizes() == first.sizes(); });
}

Results softmax(const Call& call) {
  const Tensor self = call.self(), out = fresh(self);
  (is_logarithmic(call) ? LogSoftmax : Softmax)(at::atleast_1d(self),
                                                at::maybe_wrap_dim(call.integer("dim"), self.dim()),
                                                at::atleast_1d(out));
  return {out};
}

Results softmax_backward(const Call& call) {
  const Tensor grad = call.tensor("grad_output"), out = fresh(grad);
  (is_logarithmic(call) ? LogSoftmaxBackward : SoftmaxBackward)(
      at::atleast_1d(grad), at::atleast_1d(call.tensor("output")),
      at::maybe_wrap_dim(call.integer("dim"), grad.dim()), at::atleast_1d(out));
  return {out};
}

bool can_take_loss(const Call& call) {
  const Tensor self = call.self(), target = call.tensor("target");
  return self.dim() == 2 && target.dim() == 1 && target.scalar_type() == at::kLong &&
         has_data(call) && call.all_inputs([&](const Tensor& each) {
           return !each.is_cpu() && (each.is_same(target) || each.dtype() == self.dtype());
         });
}

Results nll_loss(const Call& call) {
  const Tensor self = call.self(), target = call.tensor("target"), weight = class_weights(call);
  const int64_t reduction = call.integer("reduction"), ignored = call.integer("ignore_index");
  const auto meta = at::meta::nll_loss_forward(self, target, weight, reduction, ignored);
  const Tensor out = fresh_as(std::get<0>(meta), self), total = fresh(self, {});
  NLLLoss(self, checked_classes(call), weight, reduction, ignored, out, total);
  // For the mean of no rows, some of the vendor's kernels give 0.
  if (reduction == at::Reduction::Mean) out.masked_fill_(total.eq(0), NAN);
  return {out, reduction == at::Reduction::None ? total.zero_() : total};
}

Results nll_loss_backward(const Call& call) {
  const Tensor self = call.self(), target = call.tensor("target"), weight = class_weights(call);
  const Tensor grad = call.tensor("grad_output"), total = call.tensor("total_weight");
  const int64_t reduction = call.integer("reduction"), ignored = call.integer("ignore_index");
  at::meta::nll_loss_backward(grad, self, target, weight, reduction, ignored, total);
  const Tensor out = fresh(self);
  // The vendor's must not be 0, as it is when all rows are ignored.
  const Tensor divisor =
      reduction == at::Reduction::Mean ? total.masked_fill(total.eq(0), 1) : total;
  NLLLossBackward(grad, self, checked_classes(call), weight, reduction, ignored, divisor, out);
  return {out};
}

bool can_normalize(const Call& call) {
  const Tensor input = call.tensor("input"), grad = call.tensor("grad_out");
  const at::DimVector shape = call["normalized_shape"].toDimVector();
  if (shape.empty() || std::ssize(shape) > input.dim() || !has_data(call)) return false;
  const auto fits = [&](const Tensor& each, at::IntArrayRef sizes) {
    return !each.defined() || (each.sizes() == sizes && each.dtype() == input.dtype());
  };
  return input.sizes().slice(input.dim() - shape.size()) == shape && fits(grad, input.sizes()) &&
         fits(call.tensor("weight"), shape) && fits(call.tensor("bias"), shape);
}

Results layer_norm(const Call& call) {
  const Tensor input = call.tensor("input"), out = fresh(input);
  const at::DimVector shape = call["normalized_shape"].toDimVector();
  const Tensor mean = fresh(input, statistics_sizes(input, shape.size()), at::kFloat);
  const Tensor rstd = fresh(mean);
  LayerNorm(input, shape, call.tensor("weight"), call.tensor("bias"), call.real("eps"), out, mean,
            rstd);
  return {out, mean, rstd};
}

Results layer_norm_backward(const Call& call) {
  const Tensor input = call.tensor("input");
  const at::DimVector shape = call["normalized_shape"].toDimVector();
  const auto statistic = [&](const char* name) {
    return call.tensor(name).to(at::kFloat).reshape(statistics_sizes(input, shape.size()));
  };
  const auto mask = call["output_mask"].toListRef();
  const bool wanted[] = {mask[0].toBool(), mask[1].toBool(), mask[2].toBool()};
  const Tensor dinput = wanted[0] ? fresh(input) : Tensor();
  const Tensor dweight = wanted[1] ? fresh(input, shape) : Tensor();
  const Tensor dbias = wanted[2] ? fresh(input, shape) : Tensor();
  LayerNormBackward(call.tensor("grad_out"), input, shape, statistic("mean"), statistic("rstd"),
                    call.tensor("weight"), call.tensor("bias"), wanted, dinput, dweight, dbias);
  return {dinput, dweight, dbias};
}

}  // namespace npu::ops::aclnn
