# The functions of libopapi_nn.so. README.md explains a row.

ForeachAddcdivScalarV2:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[] x3, Scalar scalar, Tensor[]! out
  dtypes: {x1: floats}
  longest_list: 50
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

InplaceIndexCopy:
  parameters: Tensor! self, int64 dim, Tensor index, Tensor source

Convolution:
  parameters: Tensor input, Tensor weight, Tensor bias, int64[] stride, int64[] padding,
    int64[] dilation, bool transposed, int64[] output_padding, int64 groups, Tensor! output,
    int8 math

ConvolutionBackward:
  parameters: Tensor grad, Tensor input, Tensor weight, int64[] bias_sizes, int64[] stride,
    int64[] padding, int64[] dilation, bool transposed, int64[] output_padding, int32 groups,
    bool[] output_mask, int8 math, Tensor! grad_input, Tensor! grad_weight, Tensor! grad_bias

BatchNorm:
  parameters: Tensor input, Tensor weight, Tensor bias, Tensor! running_mean, Tensor! running_var,
    bool training, double momentum, double eps, Tensor! output, Tensor! save_mean,
    Tensor! save_invstd

BatchNormBackward:
  parameters: Tensor grad, Tensor input, Tensor weight, Tensor running_mean, Tensor running_var,
    Tensor save_mean, Tensor save_invstd, bool training, double eps, bool[] output_mask,
    Tensor! grad_input, Tensor! grad_weight, Tensor! grad_bias

MaxPool2dWithIndices:
  parameters: Tensor self, int64[] kernel_size, int64[] stride, int64[] padding, int64[] dilation,
    bool ceil_mode, Tensor! out, Tensor! indices

MaxPool2dWithIndicesBackward:
  parameters: Tensor grad, Tensor self, Tensor indices, int64[] kernel_size, int64[] stride,
    int64[] padding, int64[] dilation, bool ceil_mode, Tensor! grad_input

AvgPool2d:
  parameters: Tensor self, int64[] kernel_size, int64[] strides, int64[] paddings, bool ceil_mode,
    bool count_include_pad, int64 divisor_override, int8 math, Tensor! out

AvgPool2dBackward:
  parameters: Tensor grad, Tensor self, int64[] kernel_size, int64[] stride, int64[] padding,
    bool ceil_mode, bool count_include_pad, int64 divisor_override, int8 math, Tensor! grad_input

GroupNorm:
  parameters: Tensor self, Tensor gamma, Tensor beta, int64 n, int64 c, int64 hx_w, int64 group,
    double eps, Tensor! out, Tensor! mean, Tensor! rstd

GroupNormBackward:
  parameters: Tensor grad, Tensor input, Tensor mean, Tensor rstd, Tensor gamma, int64 n, int64 c,
    int64 hx_w, int64 group, bool[] output_mask, Tensor! grad_input, Tensor! grad_gamma,
    Tensor! grad_beta

MseLoss:
  parameters: Tensor self, Tensor target, int64 reduction, Tensor! out

MseLossBackward:
  parameters: Tensor grad, Tensor self, Tensor target, int64 reduction, Tensor! out

ForeachAddScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out

ForeachAddListV2:
  parameters: Tensor[] x1, Tensor[] x2, Scalar alpha, Tensor[]! out

ForeachSubListV2:
  parameters: Tensor[] x1, Tensor[] x2, Scalar alpha, Tensor[]! out

ForeachMulScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out

ForeachMulScalar:
  parameters: Tensor[] x, Tensor scalar, Tensor[]! out

ForeachMulList:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[]! out

ForeachDivScalarV2:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out

ForeachDivScalarList:
  parameters: Tensor[] x, Scalar[] scalars, Tensor[]! out

ForeachAddcmulScalarV2:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[] x3, Scalar scalar, Tensor[]! out

ForeachAddcdivScalarList:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[] x3, Tensor scalars, Tensor[]! out

ForeachLerpScalar:
  parameters: Tensor[] x1, Tensor[] x2, Scalar weight, Tensor[]! out

ForeachSqrt:
  parameters: Tensor[] x, Tensor[]! out

ForeachMaximumList:
  parameters: Tensor[] x1, Tensor[] x2, Tensor[]! out

ForeachNorm:
  parameters: Tensor[] x, Scalar scalar, Tensor[]! out

ForeachCopy:
  parameters: Tensor[] x, Tensor[]! out

ForeachZeroInplace:
  parameters: Tensor[]! x

ForeachNonFiniteCheckAndUnscale:
  parameters: Tensor[]! scaled_grads, Tensor! found_inf, Tensor inv_scale

FusedAdamw:
  parameters: Tensor[]! params, Tensor[] grads, Tensor[]! exp_avgs, Tensor[]! exp_avg_sqs,
    Tensor[]! max_exp_avg_sqs, Tensor[] state_steps, Tensor? grad_scale, Tensor? found_inf,
    double lr, double beta1, double beta2, double weight_decay, double eps, bool amsgrad,
    bool maximize

FusedSgd:
  parameters: Tensor[]! params, Tensor[]! grads, Tensor[]!? momentum_buffer_list,
    Tensor? grad_scale, float weight_decay, float momentum, float lr, float dampening,
    bool nesterov, bool maximize, bool is_first_step

ScatterReduce:
  parameters: Tensor self, int64 dim, Tensor index, Tensor src, int64 reduce, bool include_self,
    Tensor! out

RepeatInterleaveTensor:
  parameters: Tensor repeats, int64 output_size, Tensor! out

Unique2:
  parameters: Tensor self, bool sorted, bool return_inverse, bool return_counts, Tensor! value,
    Tensor! inverse, Tensor! counts

UniqueConsecutive:
  parameters: Tensor self, bool return_inverse, bool return_counts, int64 dim, Tensor! value,
    Tensor! inverse, Tensor! counts

ThresholdBackward:
  parameters: Tensor grad, Tensor self, Scalar threshold, Tensor! out

Baddbmm:
  parameters: Tensor self, Tensor batch1, Tensor batch2, Scalar beta, Scalar alpha, Tensor! out,
    int8 math

CrossEntropyLoss:
  parameters: Tensor input, Tensor target, Tensor? weight, str reduction, int64 ignore_index,
    double label_smoothing, double lse_square_scale_for_zloss, bool return_zloss, Tensor! loss,
    Tensor! log_prob, Tensor! zloss, Tensor! lse_for_zloss

CrossEntropyLossGrad:
  parameters: Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight, Tensor? grad_zloss,
    Tensor? lse_for_zloss, str reduction, int64 ignore_index, double label_smoothing,
    double lse_square_scale_for_zloss, Tensor! out

AddRmsNorm:
  parameters: Tensor x1, Tensor x2, Tensor gamma, double epsilon, Tensor! y, Tensor! rstd, Tensor! x

InplaceMaskedScatter:
  parameters: Tensor! self, Tensor mask, Tensor source

InplaceIndexFill:
  parameters: Tensor! self, int64 dim, Tensor index, Scalar value

Flip:
  parameters: Tensor self, int64[] dims, Tensor! out

Softplus:
  parameters: Tensor self, Scalar beta, Scalar threshold, Tensor! out

SoftplusBackward:
  parameters: Tensor grad, Tensor self, Scalar beta, Scalar threshold, Tensor! grad_input

LeakyRelu:
  parameters: Tensor self, Scalar negative_slope, Tensor! out

LeakyReluBackward:
  parameters: Tensor grad, Tensor self, Scalar negative_slope, bool self_is_result, Tensor! out

Elu:
  parameters: Tensor self, Scalar alpha, Scalar scale, Scalar input_scale, Tensor! out

EluBackward:
  parameters: Tensor grad, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result,
    Tensor self_or_result, Tensor! grad_input

HardtanhBackward:
  parameters: Tensor grad, Tensor self, Scalar min, Scalar max, Tensor! out

LogSigmoidForward:
  parameters: Tensor self, Tensor! out, Tensor! buffer

LogSigmoidBackward:
  parameters: Tensor grad, Tensor self, Tensor buffer, Tensor! grad_input

BinaryCrossEntropy:
  parameters: Tensor self, Tensor target, Tensor weight, int64 reduction, Tensor! out

BinaryCrossEntropyBackward:
  parameters: Tensor grad, Tensor self, Tensor target, Tensor? weight, int64 reduction, Tensor! out

SmoothL1Loss:
  parameters: Tensor self, Tensor target, int64 reduction, float beta, Tensor! result

SmoothL1LossBackward:
  parameters: Tensor grad, Tensor self, Tensor target, int64 reduction, float beta,
    Tensor! grad_input

NLLLoss2d:
  parameters: Tensor self, Tensor target, Tensor weight, int64 reduction, int64 ignore_index,
    Tensor! out, Tensor! total_weight

NLLLoss2dBackward:
  parameters: Tensor grad, Tensor self, Tensor target, Tensor weight, int64 reduction,
    int64 ignore_index, Tensor total_weight, Tensor! out

AdaptiveAvgPool2d:
  parameters: Tensor self, int64[] output_size, Tensor! out

AdaptiveAvgPool2dBackward:
  parameters: Tensor grad, Tensor self, Tensor! out
