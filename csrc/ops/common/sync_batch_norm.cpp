// The steps of nn.SyncBatchNorm, for which ATen has only CUDA kernels. Statistics are per channel,
// dimension 1, and in fp32 for half-precision inputs.
#include <ATen/OpMathType.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/where.h>

#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

bool is_given(const MaybeTensor& tensor) {
  return tensor && tensor->defined();
}

Tensor widened(const Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

at::DimVector all_but_channels(const Tensor& input) {
  at::DimVector dimensions{0};
  for (int64_t dimension = 2; dimension < input.dim(); ++dimension) dimensions.push_back(dimension);
  return dimensions;
}

Tensor along_channels(const Tensor& values, const Tensor& input) {
  at::DimVector shape(input.dim(), 1);
  shape[1] = -1;
  return values.reshape(shape);
}

Tensor centred(const Tensor& input, const Tensor& mean) {
  return widened(input) - along_channels(mean, input);
}

Tensor gain(const Tensor& invstd, const MaybeTensor& weight, const Tensor& input) {
  return along_channels(is_given(weight) ? invstd * *weight : invstd, input);
}

std::tuple<Tensor, Tensor> local_statistics(const Tensor& input, double eps) {
  const auto [variance, mean] =
      at::var_mean(widened(input), all_but_channels(input), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

// `means` and `invstds` have a row for each rank.
std::tuple<Tensor, Tensor> merge_statistics(const Tensor&, const Tensor& means,
                                            const Tensor& invstds, const MaybeTensor& running_mean,
                                            const MaybeTensor& running_var, double momentum,
                                            double eps, const Tensor& counts) {
  const Tensor weights = counts.to(means.scalar_type()).unsqueeze(1), total = weights.sum();
  const Tensor divisor = total.clamp_min(1), mean = (means * weights).sum(0) / divisor;
  // A rank without samples sends zeros.
  const Tensor variances = (invstds.pow(-2) - eps).clamp_min(0).masked_fill(weights == 0, 0);
  const Tensor squares = ((variances + (means - mean).square()) * weights).sum(0);
  const auto update = [&](const MaybeTensor& running, const Tensor& value, int64_t samples_needed) {
    if (!is_given(running)) return;
    const Tensor before = widened(*running);
    running->copy_(
        at::where(total < samples_needed, before, before * (1 - momentum) + value * momentum));
  };
  update(running_mean, mean, 1);
  update(running_var, squares / (total - 1).clamp_min(1), 2);
  return {mean, (squares / divisor + eps).rsqrt()};
}

Tensor normalize(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                 const Tensor& mean, const Tensor& invstd, double) {
  Tensor output = centred(input, mean) * gain(invstd, weight, input);
  if (is_given(bias)) output += along_channels(*bias, input);
  return output.to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> gradient_sums(const Tensor& gradient,
                                                         const Tensor& input, const Tensor& mean,
                                                         const Tensor& invstd,
                                                         const MaybeTensor& weight, bool,
                                                         bool for_weight, bool for_bias) {
  const Tensor wide = widened(gradient);
  const Tensor sum = wide.sum(all_but_channels(input));
  const Tensor weighted_sum = (wide * centred(input, mean)).sum(all_but_channels(input));
  const at::ScalarType type = is_given(weight) ? weight->scalar_type() : sum.scalar_type();
  return {sum, weighted_sum, for_weight ? (weighted_sum * invstd).to(type) : Tensor(),
          for_bias ? sum.to(type, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor input_gradient(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                      const Tensor& invstd, const MaybeTensor& weight, const Tensor& sum,
                      const Tensor& weighted_sum, const Tensor& counts) {
  const Tensor total = counts.sum().clamp_min(1);
  const Tensor slope = along_channels(weighted_sum * invstd.square() / total, input);
  const Tensor residual =
      widened(gradient) - along_channels(sum / total, input) - centred(input, mean) * slope;
  return (residual * gain(invstd, weight, input)).to(input.scalar_type());
}

}  // namespace

void register_sync_batch_norm() {
  torch::Library& aten = open_library("aten");
  aten.impl("batch_norm_stats", TORCH_FN(local_statistics));
  aten.impl("batch_norm_gather_stats_with_counts", TORCH_FN(merge_statistics));
  aten.impl("batch_norm_elemt", TORCH_FN(normalize));
  aten.impl("batch_norm_backward_reduce", TORCH_FN(gradient_sums));
  aten.impl("batch_norm_backward_elemt", TORCH_FN(input_gradient));
}

}  // namespace npu::ops
