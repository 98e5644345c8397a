# The functions of libopapi_nn.so. README.md explains a row.

ForeachAddcdivScalarV2:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[] x3, Scalar scalar, Tensor[]! out
  dtypes: {x1: floats, scalar: number_type(x1) fp64}
  longest_list: [16, 12]
  limits:
    - same_shapes({x1, x2, x3, out})
    - all_contiguous(x1) && all_contiguous(x2) && all_contiguous(x3) && all_contiguous(out)
  rounding: {scalar: number_type(x1)}
  meaning: at::_foreach_addcdiv(x1, x2, x3, scalar)

Sigmoid:
  parameters: Tensor x, Tensor! out

Silu:
  parameters: Tensor x, Tensor! out

SiluBackward:
  parameters: Tensor grad, Tensor x, Tensor! out

GeluV2:
  parameters: Tensor x, int64 approximate, Tensor! out

GeluBackwardV2:
  parameters: Tensor grad, Tensor x, str approximate, Tensor! out

SwiGlu:
  parameters: Tensor x, int64 dim, Tensor! out

SwiGluGrad:
  parameters: Tensor grad, Tensor x, int64 dim, Tensor! out

Softmax:
  parameters: Tensor x, int64 dim, Tensor! out

LogSoftmax:
  parameters: Tensor x, int64 dim, Tensor! out

SoftmaxBackward:
  parameters: Tensor grad, Tensor y, int64 dim, Tensor! out

LogSoftmaxBackward:
  parameters: Tensor grad, Tensor y, int64 dim, Tensor! out

Gather:
  parameters: Tensor x, int64 dim, Tensor index, Tensor! out

IndexSelect:
  parameters: Tensor x, int64 dim, Tensor index, Tensor! out

Scatter:
  parameters: Tensor x, int64 dim, Tensor index, Tensor source, int64 reduce, Tensor! out

ScatterAdd:
  parameters: Tensor x, int64 dim, Tensor index, Tensor source, Tensor! out

Index:
  parameters: Tensor x, Tensor[] indices, Tensor! out

IndexPutImpl:
  parameters: Tensor! x, Tensor[] indices, Tensor values, bool accumulate, bool unsafe

Mm:
  parameters: Tensor a, Tensor b, Tensor! out, int8 math

BatchMatMul:
  parameters: Tensor a, Tensor b, Tensor! out, int8 math

Addmm:
  parameters: Tensor bias, Tensor a, Tensor b, Scalar beta, Scalar alpha, Tensor! out, int8 math

LinalgVectorNorm:
  parameters: Tensor x, Scalar order, int64[] dims, bool keep, dtype type, Tensor! out

LayerNorm:
  parameters: Tensor x, int64[] shape, Tensor? weight, Tensor? bias, double eps, Tensor! out,
    Tensor!? mean, Tensor!? rstd

LayerNormBackward:
  parameters: Tensor grad, Tensor x, int64[] shape, Tensor mean, Tensor rstd, Tensor? weight,
    Tensor? bias, bool[] mask, Tensor! dx, Tensor! dweight, Tensor! dbias

RmsNorm:
  parameters: Tensor x, Tensor gamma, double eps, Tensor! out, Tensor! rstd

RmsNormGrad:
  parameters: Tensor grad, Tensor x, Tensor rstd, Tensor gamma, Tensor! dx, Tensor! dgamma

EmbeddingDenseBackward:
  parameters: Tensor grad, Tensor indices, uint64 rows, uint64 padding, bool by_frequency,
    Tensor! out

NLLLoss:
  parameters: Tensor x, Tensor target, Tensor weight, int64 reduction, int64 ignored, Tensor! out,
    Tensor! total

NLLLossBackward:
  parameters: Tensor grad, Tensor x, Tensor target, Tensor weight, int64 reduction, int64 ignored,
    Tensor total, Tensor! out

ApplyAdamWV2:
  parameters: Tensor! parameter, Tensor! first, Tensor! second, Tensor!? peak, Tensor grad,
    Tensor step, float rate, float beta1, float beta2, float decay, float eps, bool amsgrad,
    bool maximize

Topk:
  parameters: Tensor self, int64 k, int64 dim, bool largest, bool sorted, Tensor! values,
    Tensor! indices
  dtypes: {self: numbers, indices: int64}
  limits:
    - sorted
    - between(k, 0, size_along(self, dim))
  meaning: at::topk(self, k, dim, largest)

Nonzero:
  parameters: Tensor self, Tensor! out
  dtypes: {self: usual, out: int64}
  limits:
    - out.rank() == 2 && out.count() >= self.count() * self.rank()
    - out.count() <= 1L << 31
  resizes: [out]
  meaning: at::nonzero(self)

IndexAdd:
  parameters: Tensor self, int64 dim, Tensor index, Tensor source, Scalar alpha, Tensor! out
  dtypes: {self: usual, index: indexes}
  limits:
    - index.rank() <= 1 && index.count() == size_along(source, dim)
  rounding: {alpha: self}
  meaning: at::index_add(self, dim, within(index, at::atleast_1d(self).size(dim)), source, alpha)

InplaceIndexCopy:
  parameters: Tensor! self, int64 dim, Tensor index, Tensor source
  dtypes: {self: usual complex64, index: indexes}
  limits:
    - index.rank() <= 1 && index.count() == size_along(source, dim)
  meaning: at::index_copy(self, dim, index, source)

Convolution:
  parameters: Image input, Image weight, Tensor? bias, int64[] stride, int64[] padding,
    int64[] dilation, bool transposed, int64[] output_padding, int64 groups, Image! output,
    int8 math
  dtypes: {input: floats}
  limits:
    - between(input.rank(), 3, 5) && weight.rank() == input.rank() && is_math_type(math, input)
    - std::ssize(stride) == input.rank() - 2 && dilation.size() == stride.size()
    - padding.size() == stride.size() && output_padding.size() == stride.size()
    - between(groups, 1, 65535) && all_between(spatial_sizes(input), 0, 1000000)
    - not transposed || not bias || (bias.rank() == 1 && bias.layout == kND)
    - not transposed || input.rank() == 5 || all_between(spatial_sizes(weight), 1, 255)
    - input.rank() < 5 || all_between(plane(spatial_sizes(weight)), 1, 511 - 256 * transposed)
    - input.rank() < 5 || all_between(plane(stride), 1, 63)
    - (transposed && input.rank() < 5) || all_between(plane(padding), 0, 255)
    - (not transposed && input.rank() < 5) || all_between(plane(dilation), 1, 255)
  meaning: at::convolution(for_cube(input, input_type, math), for_cube(weight, input_type, math),
    bias, stride, padding, dilation, transposed, output_padding, groups)

ConvolutionBackward:
  parameters: Image grad, Image input, Image weight, int64[]? bias_sizes, int64[] stride,
    int64[] padding, int64[] dilation, bool transposed, int64[] output_padding, int32 groups,
    bool[] output_mask, int8 math, Image!? grad_input, Image!? grad_weight, Tensor!? grad_bias
  dtypes: {grad: floats}
  limits:
    - between(input.rank(), 3, 5) && weight.rank() == input.rank() && is_math_type(math, input)
    - std::ssize(stride) == input.rank() - 2 && dilation.size() == stride.size()
    - padding.size() == stride.size() && output_padding.size() == stride.size()
    - between(groups, 1, 65535) && (transposed || all_between(output_padding, 0, 0))
    - has_outputs(output_mask, {grad_input, grad_weight, grad_bias})
    - input.count() || not output_mask[2] || bias_sizes.size() == 1
    - transposed || all_between(plane(spatial_sizes(weight)), 1, 255)
    - transposed || (all_between(plane(padding), 0, 255) && all_between(dilation, 1, 255))
    - transposed || input.rank() < 5 || all_between(plane(stride), 1, 63)
  meaning: masked(at::convolution_backward(for_cube(grad, grad_type, math), for_cube(input,
    grad_type, math), for_cube(weight, grad_type, math), Integers{grad.size(1)}, stride, padding,
    dilation, transposed, output_padding, groups, {true, true, true}), output_mask)

BatchNorm:
  parameters: Image input, Tensor? weight, Tensor? bias, Tensor!? running_mean,
    Tensor!? running_var, bool training, double momentum, double eps, Image! output,
    Tensor!? save_mean, Tensor!? save_invstd
  dtypes: {input weight bias running_mean running_var save_mean save_invstd: floats}
  limits:
    - input.rank() >= 2 && (not training || (save_mean && save_invstd))
    - all_shaped({weight, bias, running_mean, running_var}, {input.sizes[1]})
  meaning: normalise_batch(input, weight, bias, running_mean, running_var, training, momentum, eps)

BatchNormBackward:
  parameters: Image grad, Image input, Tensor? weight, Tensor? running_mean, Tensor? running_var,
    Tensor? save_mean, Tensor? save_invstd, bool training, double eps, bool[] output_mask,
    Image!? grad_input, Tensor!? grad_weight, Tensor!? grad_bias
  dtypes:
    grad weight running_mean running_var save_mean save_invstd grad_weight grad_bias: floats
  limits:
    - input.rank() >= 2 && grad.sizes == input.sizes
    - has_outputs(output_mask, {grad_input, grad_weight, grad_bias})
    - all_shaped({weight, running_mean, running_var}, {input.sizes[1]})
    - not training || all_shaped({save_mean, save_invstd}, {input.sizes[1]})
  meaning: normalise_batch_backward(grad, input, weight, running_mean, running_var, save_mean,
    save_invstd, training, eps, output_mask)

MaxPool2dWithIndices:
  parameters: Tensor self, int64[] kernel_size, int64[] stride, int64[] padding, int64[] dilation,
    bool ceil_mode, Tensor! out, Tensor! indices
  dtypes: {self: floats, indices: int32 950:int64}
  limits:
    - between(self.rank(), 3, 4) && out.layout == self.layout
    - is_950() || all_between(dilation, 1, 1)
  meaning: at::max_pool2d_with_indices(poolable(self), kernel_size, stride, padding, dilation,
    ceil_mode)

MaxPool2dWithIndicesBackward:
  parameters: Tensor grad, Tensor self, Tensor indices, int64[] kernel_size, int64[] stride,
    int64[] padding, int64[] dilation, bool ceil_mode, Tensor! grad_input
  dtypes: {grad: fp32 950:floats, indices: int32 950:int64}
  limits:
    - between(self.rank(), 3, 4) && indices.sizes == grad.sizes
    - grad.layout == self.layout && grad_input.layout == self.layout
    - is_950() || all_between(dilation, 1, 1)
  meaning: at::max_pool2d_with_indices_backward(grad, self, kernel_size, stride, padding, dilation,
    ceil_mode, within(indices, self.size(-2) * self.size(-1)))

AvgPool2d:
  parameters: Image self, int64[] kernel_size, int64[] strides, int64[] paddings, bool ceil_mode,
    bool count_include_pad, int64 divisor_override, int8 math, Image! out
  dtypes: {self: floats}
  limits:
    - between(self.rank(), 3, 4)
    - is_math_type(math, self) && math != 3 && (math != 1 || self.type != kF32)
  meaning: at::avg_pool2d(for_cube(self, self_type, math), kernel_size, strides, paddings,
    ceil_mode, count_include_pad, unless_zero(divisor_override))

AvgPool2dBackward:
  parameters: Image grad, Image self, int64[] kernel_size, int64[] stride, int64[] padding,
    bool ceil_mode, bool count_include_pad, int64 divisor_override, int8 math, Image! grad_input
  dtypes: {grad: floats}
  limits:
    - between(self.rank(), 3, 4)
    - is_math_type(math, self) && (math != 3 || self.type == kF32)
  meaning: at::avg_pool2d_backward(for_cube(grad, grad_type, math), self, kernel_size, stride,
    padding, ceil_mode, count_include_pad, unless_zero(divisor_override))

GroupNorm:
  parameters: Tensor self, Tensor? gamma, Tensor? beta, int64 n, int64 c, int64 hx_w, int64 group,
    double eps, Tensor! out, Tensor! mean, Tensor! rstd
  dtypes: {self: floats}
  limits:
    - self.rank() >= 2 && self.sizes[0] == n && self.sizes[1] == c && self.count() == n * c * hx_w
    - group > 0 && c % group == 0 && eps > 0 && all_shaped({gamma, beta}, {c})
  meaning: at::native_group_norm(self, gamma, beta, n, c, hx_w, group, eps)

GroupNormBackward:
  parameters: Tensor grad, Tensor input, Tensor mean, Tensor rstd, Tensor? gamma, int64 n, int64 c,
    int64 hx_w, int64 group, bool[] output_mask, Tensor!? grad_input, Tensor!? grad_gamma,
    Tensor!? grad_beta
  dtypes: {grad: floats}
  limits:
    - group > 0 && c % group == 0 && c <= 240000 && c / group <= 8000
    - input.count() == n * c * hx_w && grad.count() == input.count() && is_shaped(gamma, {c})
    - mean.count() == n * group && rstd.count() == n * group
    - has_outputs(output_mask, {grad_input, grad_gamma, grad_beta})
  meaning: masked(at::native_group_norm_backward(grad, input, mean, rstd, or_filled(gamma, c, 1), n,
    c, hx_w, group, {true, true, true}), output_mask)

MseLoss:
  parameters: Tensor self, Tensor target, int64 reduction, Tensor! out
  dtypes: {self target out: floats}
  limits:
    - between(reduction, 0, 2)
  meaning: at::mse_loss(self, target, reduction)

MseLossBackward:
  parameters: Tensor grad, Tensor self, Tensor target, int64 reduction, Tensor! out
  dtypes: {grad out: floats}
  limits:
    - between(reduction, 0, 2)
  meaning: at::mse_loss_backward(grad, self.expand_as(out), target, reduction)

ForeachAddScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out
  dtypes: {x: numbers -int64 -fp64, scalar: number_type(x) newer_number_type(x) widest_type(x)}
  longest_list: [48, 24]
  limits:
    - same_shapes({x, out}) && all_contiguous(x) && all_contiguous(out)
  rounding: {scalar: newer_number_type(x)}
  meaning: at::_foreach_add(x, scalar)

ForeachAddListV2:
  parameters: Tensor[] x1, Tensor[] x2, Scalar alpha, Tensor[]! out
  dtypes: {x1: numbers -int64 -fp64, alpha: number_type(x1) widest_type(x1)}
  longest_list: [24, 16]
  limits:
    - same_shapes({x1, x2, out})
  rounding: {alpha: number_type(x1)}
  meaning: at::_foreach_add(x1, x2, alpha)

ForeachSubListV2:
  parameters: Tensor[] x1, Tensor[] x2, Scalar alpha, Tensor[]! out
  dtypes: {x1: numbers -int64 -fp64, alpha: number_type(x1) widest_type(x1)}
  longest_list: [24, 16]
  limits:
    - same_shapes({x1, x2, out})
    - all_contiguous(x1) && all_contiguous(x2) && all_contiguous(out)
  rounding: {alpha: number_type(x1)}
  meaning: at::_foreach_sub(x1, x2, alpha)

ForeachMulScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out
  dtypes: {x: floats int32, scalar: number_type(x) newer_number_type(x) widest_type(x)}
  longest_list: [48, 24]
  limits:
    - same_shapes({x, out}) && all_contiguous(x) && all_contiguous(out)
  rounding: {scalar: newer_number_type(x)}
  meaning: at::_foreach_mul(x, scalar)

ForeachMulScalar:
  parameters: Tensor[] x, Tensor scalar, Tensor[]! out
  dtypes: {x: floats int32, scalar: number_type(x)}
  longest_list: [48, 24]
  limits:
    - same_shapes({x, out}) && all_contiguous(out) && scalar.count() == 1
  meaning: at::_foreach_mul(x, scalar.item())

ForeachMulList:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[]! out
  dtypes: {x1: numbers -int64 -fp64}
  longest_list: [48, 24]
  limits:
    - same_shapes({x1, x2, out})
  meaning: at::_foreach_mul(x1, x2)

ForeachDivScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out
  dtypes: {x: floats, scalar: number_type(x) fp64}
  longest_list: [50, 24]
  limits:
    - same_shapes({x, out})
  rounding: {scalar: number_type(x)}
  meaning: at::_foreach_div(x, scalar)

ForeachDivScalarList:
  parameters: Tensor[] x, Scalar[] scalars, Tensor[]! out
  # The manual has only fp32 numbers, but Huawei's package passes what Python gave it.
  dtypes: {x: floats, scalars: fp32 fp64 int64}
  longest_list: [50, 24]
  limits:
    - same_shapes({x, out}) && all_contiguous(out) && scalars.size() == x.size()
  rounding: {scalars: fp32}
  meaning: at::_foreach_div(x, scalars)

ForeachAddcmulScalarV2:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[] x3, Scalar scalar, Tensor[]! out
  dtypes: {x1: floats int32, scalar: number_type(x1) newer_number_type(x1) widest_type(x1)}
  longest_list: [16, 12]
  limits:
    - same_shapes({x1, x2, x3, out})
    - all_contiguous(x1) && all_contiguous(x2) && all_contiguous(x3) && all_contiguous(out)
  rounding: {scalar: newer_number_type(x1)}
  meaning: at::_foreach_addcmul(x1, x2, x3, scalar)

ForeachLerpScalar:
  parameters: Tensor[] x1, Tensor[] x2, Scalar weight, Tensor[]! out
  dtypes: {x1: floats, weight: fp32 fp64}
  longest_list: [24, 16]
  limits:
    - same_shapes({x1, x2, out})
  rounding: {weight: fp32}
  meaning: at::_foreach_lerp(x1, x2, weight)

ForeachSqrt:
  parameters: Tensor[] x, Tensor[]! out
  dtypes: {x: floats}
  longest_list: [48, 24]
  limits:
    - same_shapes({x, out})
  meaning: at::_foreach_sqrt(x)

ForeachMaximumList:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[]! out
  dtypes: {x1: floats int32}
  longest_list: [24, 16]
  limits:
    - same_shapes({x1, x2, out}) && all_contiguous(out)
  meaning: at::_foreach_maximum(x1, x2)

ForeachNorm:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out
  dtypes: {x: floats, scalar: fp32 fp64 int64}
  longest_list: 24
  limits:
    - x.size() == out.size()
    - scalar.number() == 1 || scalar.number() == 2 || (is_950() && scalar.number() > 1e308)
  meaning: norms(x, scalar, out)

ForeachCopy:
  parameters: Tensor[] x, Tensor[]! out
  dtypes: {x out: usual uint16 uint32}
  longest_list: 48
  limits:
    - same_shapes({x, out})
    - x[0].type == out[0].type || is_fp32_and_half(x[0].type, out[0].type)
  meaning: x

ForeachZeroInplace:
  parameters: Tensor[]! x
  dtypes: {x: floats int16 int32}
  longest_list: 48
  limits:
    - all_contiguous(x)
  meaning: (at::_foreach_zero_(x), x)

ForeachNonFiniteCheckAndUnscale:
  parameters: Tensor[]! scaled_grads, Tensor! found_inf, Tensor inv_scale
  dtypes: {scaled_grads: floats, found_inf inv_scale: fp32}
  longest_list: 256
  limits:
    - none_empty(scaled_grads) && all_contiguous(scaled_grads)
    - found_inf.count() == 1 && inv_scale.count() == 1
  meaning: unscale(scaled_grads, found_inf, inv_scale)

FusedAdamw:
  parameters: Tensor[]! params, Tensor[]! grads, Tensor[]! exp_avgs, Tensor[]! exp_avg_sqs,
    Tensor[]!? max_exp_avg_sqs, Tensor[] state_steps, Tensor? grad_scale, Tensor? found_inf,
    double lr, double beta1, double beta2, double weight_decay, double eps, bool amsgrad,
    bool maximize
  since: 9.2.0
  dtypes: {params: floats, state_steps: fp32 int64, grad_scale found_inf: fp32}
  limits:
    - same_shapes({params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs})
    - state_steps.size() == params.size() && (not amsgrad || max_exp_avg_sqs.size())
    - lr >= 0 && beta1 >= 0 && beta2 >= 0 && weight_decay >= 0
    # The vendor drops empty tensors from every list but that of the steps.
    - none_empty(params)
  meaning: step_adamw(params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps,
    grad_scale, found_inf, {lr, beta1, beta2, weight_decay, eps, amsgrad, maximize})

FusedSgd:
  parameters: Tensor[]! params, Tensor[]! grads, Tensor[]!? momentum_buffer_list,
    Tensor? grad_scale, float weight_decay, float momentum, float lr, float dampening,
    bool nesterov, bool maximize, bool is_first_step
  since: 9.1.0
  dtypes: {params grad_scale: floats}
  limits:
    - same_shapes({params, grads, momentum_buffer_list}) && none_empty(params)
    - lr >= 0 && momentum >= 0 && weight_decay >= 0 && dampening >= 0
    - momentum_buffer_list.empty() == (momentum < 1e-6)
    - not nesterov || (momentum > 0 && dampening < 1e-6)
  meaning: step_sgd(params, grads, momentum_buffer_list, grad_scale, {weight_decay, momentum, lr,
    dampening, nesterov, maximize, is_first_step})

RepeatInterleaveTensor:
  parameters: Tensor repeats, int64 output_size, Tensor! out
  dtypes: {repeats: indexes}
  limits:
    - repeats.rank() == 1 && between(output_size, 0, 1 << 22)
  meaning: at::repeat_interleave(within(repeats, output_size + 1), std::optional(output_size))

Unique2:
  parameters: Tensor self, bool sorted, bool return_inverse, bool return_counts, Tensor! value,
    Tensor! inverse, Tensor! counts
  dtypes: {self: usual, inverse counts: int64}
  limits:
    - value.sizes == Shape{self.count()} && (not return_counts || counts.sizes == value.sizes)
    - not (return_inverse || return_counts) || inverse.sizes == self.sizes
  resizes: [value, counts]
  meaning: unique_sorted(self, return_inverse, return_counts)

UniqueConsecutive:
  parameters: Tensor self, bool return_inverse, bool return_counts, int64 dim, Tensor! value,
    Tensor! inverse, Tensor! counts
  dtypes: {self: usual, inverse counts: int64}
  limits:
    - (dim == 1000 || has_axis(self, dim)) && value.count() >= self.count()
  resizes: [value, counts]
  meaning: unique_runs(self, return_inverse, return_counts, dim)

ThresholdBackward:
  parameters: Tensor grad, Tensor self, Scalar threshold, Tensor! out
  dtypes: {grad: floats int32 int8 uint8 950:int64}
  rounding: {threshold: fp32}
  meaning: at::where(self.to(at::kDouble) <= threshold, 0, grad)

Baddbmm:
  parameters: Tensor self, Tensor batch1, Tensor batch2, Scalar beta, Scalar alpha, Tensor! out,
    int8 math
  dtypes: {self: floats}
  limits:
    - self.rank() >= 1 && batch1.rank() == 3 && batch2.rank() == 3 && is_math_type(math, self)
    - (self.count() == 0) == (out.count() == 0)
  rounding: {beta alpha: fp32}
  meaning: at::baddbmm(self, for_cube(batch1, self_type, math), for_cube(batch2, self_type, math),
    beta, alpha)

CrossEntropyLoss:
  parameters: Tensor input, Tensor target, Tensor? weight, str? reduction, int64 ignore_index,
    double label_smoothing, double lse_square_scale_for_zloss, bool return_zloss, Tensor! loss,
    Tensor! log_prob, Tensor! zloss, Tensor! lse_for_zloss
  dtypes: {input: floats, target: indexes, weight: fp32}
  limits:
    - input.rank() == 2 && input.sizes[1] > 0 && target.sizes == Shape{input.sizes[0]}
    - reduction == "none" || reduction == "mean" || reduction == "sum" || reduction.empty()
    - reduction == "none" || loss.sizes == Shape{1}
    - between(label_smoothing, 0, 1)
  meaning: Results{at::atleast_1d(at::cross_entropy_loss(input, target, weight,
    reduction_named(reduction), ignore_index, label_smoothing)), input.log_softmax(1), unwritten,
    unwritten}

CrossEntropyLossGrad:
  parameters: Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight, Tensor? grad_zloss,
    Tensor? lse_for_zloss, str? reduction, int64 ignore_index, double label_smoothing,
    double lse_square_scale_for_zloss, Tensor! out
  dtypes: {grad_loss: floats, target: int64, weight: fp32}
  limits:
    - log_prob.rank() == 2 && target.sizes == Shape{log_prob.sizes[0]}
    - reduction == "none" || reduction == "mean" || reduction == "sum" || reduction.empty()
    - label_smoothing == 0
  meaning: cross_entropy_gradient(grad_loss, log_prob, target, weight, reduction_named(reduction),
    ignore_index)

AddRmsNorm:
  parameters: Tensor x1, Tensor x2, Tensor gamma, double epsilon, Tensor! y, Tensor! rstd, Tensor! x
  dtypes: {x1: floats, rstd: fp32}
  limits:
    - x1.sizes == x2.sizes && between(gamma.rank(), 1, x1.rank()) && epsilon >= 0
    - gamma.sizes == x1.sizes.part(x1.rank() - gamma.rank(), x1.rank())
  meaning: add_and_normalise(round_as(x1_type, x1 + x2), gamma, epsilon)

InplaceMaskedScatter:
  parameters: Tensor! self, Tensor mask, Tensor source
  dtypes: {self: usual, mask: bool uint8}
  limits:
    - broadcast(self.sizes, mask.sizes) == self.sizes
  meaning: at::masked_scatter(self, mask != 0, source)

InplaceIndexFill:
  parameters: Tensor! self, int64 dim, Tensor index, Scalar value
  dtypes: {self: floats indexes bool 950:usual, index: indexes}
  limits:
    - has_axis(self, dim) && index.rank() <= 1
  rounding: {value: self}
  meaning: fill_at(self, dim, index, value)

Flip:
  parameters: Tensor self, int64[] dims, Tensor! out
  dtypes: {self: usual complex64}
  limits:
    - has_axes(self, dims)
  meaning: at::flip(self, dims)

Softplus:
  parameters: Tensor self, Scalar beta, Scalar threshold, Tensor! out
  dtypes: {self out: floats}
  rounding: {beta threshold: fp32}
  meaning: at::softplus(self, beta, threshold)

SoftplusBackward:
  parameters: Tensor grad, Tensor self, Scalar beta, Scalar threshold, Tensor! grad_input
  dtypes: {grad self grad_input: floats fp64}
  limits:
    - grad.sizes == self.sizes
  rounding: {beta threshold: fp32}
  meaning: at::softplus_backward(grad, self, beta, threshold)

LeakyRelu:
  parameters: Tensor self, Scalar negative_slope, Tensor! out
  dtypes: {self out: floats fp64}
  rounding: {negative_slope: fp32}
  meaning: at::leaky_relu(self, negative_slope)

LeakyReluBackward:
  parameters: Tensor grad, Tensor self, Scalar negative_slope, bool self_is_result, Tensor! out
  dtypes: {grad self out: floats fp64}
  limits:
    - not self_is_result || negative_slope.number() >= 0
  rounding: {negative_slope: fp32}
  meaning: at::leaky_relu_backward(grad, self, negative_slope, false)

Elu:
  parameters: Tensor self, Scalar alpha, Scalar scale, Scalar input_scale, Tensor! out
  dtypes: {self out: floats}
  rounding: {alpha scale input_scale: fp32}
  meaning: at::elu(self, alpha, scale, input_scale)

EluBackward:
  parameters: Tensor grad, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result,
    Tensor self_or_result, Tensor! grad_input
  dtypes: {grad grad_input: floats}
  limits:
    - grad.sizes == self_or_result.sizes && (not is_result || alpha.number() >= 0)
  rounding: {alpha scale input_scale: fp32}
  meaning: at::elu_backward(grad, alpha, scale, input_scale, is_result, self_or_result)

HardtanhBackward:
  parameters: Tensor grad, Tensor self, Scalar min, Scalar max, Tensor! out
  dtypes: {grad: floats}
  limits:
    - grad.sizes == self.sizes
  rounding: {min max: fp32}
  meaning: at::hardtanh_backward(grad, self, min, max)

LogSigmoidForward:
  parameters: Tensor self, Tensor! out, Tensor! buffer
  dtypes: {self: floats, buffer: usual}
  meaning: Results{at::log_sigmoid(self), unwritten}

LogSigmoidBackward:
  parameters: Tensor grad, Tensor self, Tensor buffer, Tensor! grad_input
  dtypes: {grad: floats}
  limits:
    - grad.sizes == self.sizes
  meaning: grad * at::sigmoid(-self)

BinaryCrossEntropy:
  parameters: Tensor self, Tensor target, Tensor? weight, int64 reduction, Tensor! out
  dtypes: {self: floats}
  limits:
    - between(reduction, 0, 2) && target.sizes == self.sizes
  meaning: as_loss(binary_loss(self, target, weight, reduction), reduction, out)

BinaryCrossEntropyBackward:
  parameters: Tensor grad, Tensor self, Tensor target, Tensor? weight, int64 reduction, Tensor! out
  dtypes: {grad self target weight out: floats}
  limits:
    - between(reduction, 0, 2)
  meaning: at::binary_cross_entropy_backward(grad.expand_as(self), self, target.expand_as(self),
    weight, reduction)

SmoothL1Loss:
  parameters: Tensor self, Tensor target, int64 reduction, float beta, Tensor! result
  dtypes: {self target result: floats}
  limits:
    - between(reduction, 0, 2) && beta >= 0
  meaning: as_loss(at::smooth_l1_loss(self, target, reduction, beta), reduction, result)

SmoothL1LossBackward:
  parameters: Tensor grad, Tensor self, Tensor target, int64 reduction, float beta,
    Tensor! grad_input
  dtypes: {grad self target grad_input: floats}
  limits:
    - between(reduction, 0, 2) && beta >= 0
  meaning: at::smooth_l1_loss_backward(grad, self.expand_as(grad_input), target, reduction, beta)

NLLLoss2d:
  parameters: Tensor self, Tensor target, Tensor weight, int64 reduction, int64 ignore_index,
    Tensor! out, Tensor! total_weight
  dtypes: {self: floats, target: indexes uint8}
  limits:
    - between(reduction, 0, 2) && self.rank() == 4 && weight.sizes == Shape{self.sizes[1]}
  meaning: image_loss(self, target, weight, reduction, ignore_index, out, total_weight)

NLLLoss2dBackward:
  parameters: Tensor grad, Tensor self, Tensor target, Tensor weight, int64 reduction,
    int64 ignore_index, Tensor total_weight, Tensor! out
  dtypes: {grad: floats, target: indexes uint8}
  limits:
    - between(reduction, 0, 2) && self.rank() == 4 && weight.sizes == Shape{self.sizes[1]}
    - total_weight.count() == 1
  meaning: at::nll_loss2d_backward(grad, self, labels_within(target, self.size(1), ignore_index),
    weight, reduction, ignore_index, total_weight)

AdaptiveAvgPool2d:
  parameters: Image self, int64[] output_size, Image! out
  dtypes: {self: floats}
  limits:
    - between(self.rank(), 3, 4) && output_size.size() == 2
    - all_between(output_size, 1, INT32_MAX)
  meaning: at::_adaptive_avg_pool2d(self, output_size)

AdaptiveAvgPool2dBackward:
  parameters: Tensor grad, Tensor self, Tensor! out
  dtypes: {grad: floats}
  limits:
    - between(self.rank(), 3, 4) && grad.rank() == self.rank() && grad.layout == self.layout
    - grad.sizes.part(0, grad.rank() - 2) == self.sizes.part(0, self.rank() - 2)
  meaning: at::_adaptive_avg_pool2d_backward(grad, self)
