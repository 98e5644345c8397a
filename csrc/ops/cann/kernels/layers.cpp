// Softmax, and the norms of a layer, a batch and a group.
#include <ATen/ops/atleast_1d.h>

#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

bool is_logarithmic(const Call& call) {
  return call.schema.name().starts_with("aten::_log_");
}

// As (batch, channel, height, width), for which the vendor has its fast kernel.
Tensor as_image(const Tensor& tensor) {
  return tensor.dim() == 4 ? tensor : tensor.reshape({tensor.size(0), tensor.size(1), -1, 1});
}

// Each of these arguments that is given is a vector of floats with an entry for each channel.
bool are_by_channel(const Call& call, std::initializer_list<const char*> names, int64_t channels) {
  return std::ranges::all_of(names, [&](const char* name) {
    const Tensor each = call.tensor(name);
    return !each.defined() || (each.sizes() == Ints(channels) && has(kFloats, each.scalar_type()));
  });
}

// The dtype of the gradients of a norm's weight and bias.
Dtype parameter_type(const Call& call) {
  const Tensor weight = call.tensor("weight");
  return (weight.defined() ? weight : call.tensor("input")).scalar_type();
}

Results only_wanted(const Call& call, const Tensor& dinput, const Tensor& dweight,
                    const Tensor& dbias) {
  const auto wanted = wanted_gradients(call);
  return {wanted[0] ? dinput.to(call.tensor("input").dtype()) : Tensor(),
          wanted[1] ? dweight.to(parameter_type(call)) : Tensor(),
          wanted[2] ? dbias.to(parameter_type(call)) : Tensor()};
}

// The vendor's group norm has one dtype for all, and needs its weight.
struct GroupNormCall {
  explicit GroupNormCall(const Call& call)
      : batch(call.integer("N")),
        channels(call.integer("C")),
        area(call.integer("HxW")),
        groups(call.integer("group")),
        type(has_one_dtype(call) ? call.first().scalar_type() : at::kFloat),
        input(call.tensor("input").to(type)),
        weight(given_or(call.tensor("weight"), 1)) {}

  Tensor given_or(const Tensor& parameter, int number) const {
    return parameter.defined() ? parameter.to(type) : fresh(input, {channels}).fill_(number);
  }

  const int64_t batch, channels, area, groups;
  const Dtype type;
  const Tensor input, weight;
};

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
  const auto wanted = wanted_gradients(call);
  const Tensor dinput = wanted[0] ? fresh(input) : Tensor();
  const Tensor dweight = wanted[1] ? fresh(input, shape) : Tensor();
  const Tensor dbias = wanted[2] ? fresh(input, shape) : Tensor();
  LayerNormBackward(call.tensor("grad_out"), input, shape, statistic("mean"), statistic("rstd"),
                    call.tensor("weight"), call.tensor("bias"), wanted, dinput, dweight, dbias);
  return {dinput, dweight, dbias};
}

bool can_batch_norm(const Call& call) {
  const Tensor input = call.tensor("input"), grad = call.tensor("grad_out");
  if (input.dim() < 2 || input.numel() == 0) return false;
  const bool has_mean = call.tensor("running_mean").defined();
  const bool is_training = call.flag("training") || call.flag("train");
  return are_by_channel(call, {"weight", "bias", "running_mean", "running_var"}, input.size(1)) &&
         has_mean == call.tensor("running_var").defined() && (has_mean || is_training) &&
         (!grad.defined() || (grad.sizes() == input.sizes() && grad.dtype() == input.dtype())) &&
         (!grad.defined() || !is_training ||
          (call.tensor("save_mean").defined() && call.tensor("save_invstd").defined() &&
           are_by_channel(call, {"save_mean", "save_invstd"}, input.size(1))));
}

// Before the 950, the vendor's kernels pass on the variance where PyTorch has 1 / deviation. It is
// converted both ways, so either kernel can work with one of PyTorch's.
Results batch_norm(const Call& call) {
  const auto wide = [&](const char* name) { return converted(call.tensor(name), at::kFloat); };
  const Tensor input = call.tensor("input"), out = fresh(input);
  const Tensor running_mean = wide("running_mean"), running_var = wide("running_var");
  const Tensor mean = fresh(input, {input.size(1)}, at::kFloat), spread = fresh(mean);
  const bool is_training = call.flag("training");
  BatchNorm(as_image(input), wide("weight"), wide("bias"), running_mean, running_var, is_training,
            call.real("momentum"), call.real("eps"), as_image(out), mean, spread);
  const Tensor given = call.tensor("save_mean");  // In the `out=` form.
  const auto as_saved = [&](In each) { return given.defined() ? each.to(given.dtype()) : each; };
  if (!is_training) return {out, as_saved(fresh(mean, {0})), as_saved(fresh(mean, {0}))};
  if (running_mean.defined()) {
    call.tensor("running_mean").copy_(running_mean);
    call.tensor("running_var").copy_(running_var);
  }
  const Tensor inverse = is_950() ? spread : spread.add_(call.real("eps")).rsqrt_();
  return {out, as_saved(mean), as_saved(inverse)};
}

Results batch_norm_backward(const Call& call) {
  const auto wide = [&](const char* name) { return converted(call.tensor(name), at::kFloat); };
  const Tensor input = call.tensor("input"), dinput = fresh(input);
  const Tensor dweight = fresh(input, {input.size(1)}, at::kFloat), dbias = fresh(dweight);
  const bool is_training = call.flag("train");
  Tensor mean, spread;
  if (is_training) {
    mean = wide("save_mean");
    spread = is_950() ? wide("save_invstd") : wide("save_invstd").pow(-2).sub_(call.real("eps"));
  }
  BatchNormBackward(as_image(call.tensor("grad_out")), as_image(input), wide("weight"),
                    wide("running_mean"), wide("running_var"), mean, spread, is_training,
                    call.real("eps"), wanted_gradients(call), as_image(dinput), dweight, dbias);
  return only_wanted(call, dinput, dweight, dbias);
}

bool can_group_norm(const Call& call) {
  const Tensor input = call.tensor("input"), grad = call.tensor("grad_out");
  const int64_t batch = call.integer("N"), channels = call.integer("C");
  const int64_t groups = call.integer("group");
  const auto is_by_group = [&](const char* name) {
    return call.tensor(name).numel() == batch * groups;
  };
  return input.dim() >= 2 && has_data(call) && input.size(0) == batch &&
         input.size(1) == channels && input.numel() == batch * channels * call.integer("HxW") &&
         groups > 0 && channels % groups == 0 && channels <= 240'000 && channels / groups <= 8000 &&
         (grad.defined() || call.real("eps") > 0) &&
         are_by_channel(call, {"weight", "bias"}, channels) &&
         (!grad.defined() ||
          (grad.sizes() == input.sizes() && is_by_group("mean") && is_by_group("rstd")));
}

Results group_norm(const Call& call) {
  const GroupNormCall g(call);
  const Tensor out = fresh(g.input), mean = fresh(g.input, {g.batch, g.groups}), rstd = fresh(mean);
  GroupNorm(g.input, g.weight, g.given_or(call.tensor("bias"), 0), g.batch, g.channels, g.area,
            g.groups, call.real("eps"), out, mean, rstd);
  return {out.to(call.tensor("input").dtype()), mean, rstd};
}

Results group_norm_backward(const Call& call) {
  const GroupNormCall g(call);
  const auto statistic = [&](const char* name) {
    return call.tensor(name).to(g.type).reshape({g.batch, g.groups});
  };
  const Tensor dinput = fresh(g.input), dweight = fresh(g.weight), dbias = fresh(g.weight);
  GroupNormBackward(call.tensor("grad_out").to(g.type), g.input, statistic("mean"),
                    statistic("rstd"), g.weight, g.batch, g.channels, g.area, g.groups,
                    wanted_gradients(call), dinput, dweight, dbias);
  return only_wanted(call, dinput, dweight, dbias);
}

}  // namespace npu::ops::aclnn
