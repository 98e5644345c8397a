#include "ops/cann/table.h"

#include <ATen/ops/maximum.h>
#include <ATen/ops/promote_types.h>
#include <ATen/ops/rsub.h>

namespace npu::ops::aclnn {
namespace {

using enum Promotion;

#define EACH(...) [](const Operands& x) { __VA_ARGS__; }
// The second operand goes to the vendor as a number where it is one that stays whole.
#define WITH_NUMBER(of_number, of_tensor, ...)                                        \
  EACH(x.is_number(1)                                                                 \
           ? of_number(x.unrounded(0), x.number(1), __VA_ARGS__ __VA_OPT__(, ) x.out) \
           : of_tensor(x.unrounded(0), x.unrounded(1), __VA_ARGS__ __VA_OPT__(, ) x.out))

void multiply(const Operands& x) {
  x.is_number(1, /*spares=*/at::kBFloat16) ? Muls(x.unrounded(0), x.number(1), x.out)
                                           : Mul(x.unrounded(0), x.unrounded(1), x.out);
}

void clamp_by_tensors(const Operands& x) {
  if (x.size() == 3) return Minimum(at::maximum(x[0], x[1]), x[2], x.out);
  (x.call.tensor("min").defined() ? Maximum : Minimum)(x[0], x[1], x.out);
}

void masked_fill(const Operands& x) {
  const Tensor value = x.size() == 3 ? x[2] : fresh(x.out, {}).fill_(*x.call.number("value"));
  SWhere(x[1], value, x[0], x.out);
}

void sigmoid_backward(const Operands& x) {
  const Tensor y = x[1].to(at::promote_types(x.out.scalar_type(), at::kFloat));
  x.out.copy_(at::rsub(y, 1).mul_(y) * x[0]);
}

void threshold_backward(const Operands& x) {
  SWhere(x[1].le(*x.call.number("threshold")), fresh(x.out, {}).zero_(), x[0], x.out);
}

void sign(const Operands& x) {
  x.out.copy_(x[0].gt(0).to(at::kChar) - x[0].lt(0).to(at::kChar));
}

bool is_true_division(const Call& call) {
  return call["rounding_mode"].isNone();
}

constexpr Types kSigned = kFloats | kIndices | types(at::kDouble, at::kChar);
constexpr Types kFillable = kEvery & ~types(at::kComplexDouble);

// clang-format off
constexpr Native kTable[] = {
  {"add.Tensor", kUsual, kCommon, WITH_NUMBER(Adds, Add, x.call.number("alpha")), fits_factor},
  {"sub.Tensor", kNumbers, kCommon, WITH_NUMBER(Subs, Sub, x.call.number("alpha")), can_subtract},
  {"rsub.Tensor", kNumbers, kCommon,
   EACH(Sub(x.unrounded(1), x.unrounded(0), x.call.number("alpha"), x.out)), can_subtract},
  {"mul.Tensor", kUsual, kCommon, multiply},
  {"div.Tensor div.Tensor_mode", kReals, kToFloat, WITH_NUMBER(Divs, Div), is_true_division},
  {"pow.Tensor_Scalar", kReals | kIndices, kCommon,
   EACH(PowTensorScalar(x[0], x.number(1), x.out)), can_raise},
  {"pow.Tensor_Tensor pow.Scalar", kReals, kCommon, EACH(PowTensorTensor(x[0], x[1], x.out))},
  {"addcmul", kFloats, kCommon, EACH(Addcmul(x[0], x[1], x[2], x.call.number("value"), x.out)),
   fits_factor},
  {"addcdiv", kFloats, kCommon, EACH(Addcdiv(x[0], x[1], x[2], x.call.number("value"), x.out)),
   fits_factor},
  {"lerp.Scalar", kFloats, kCommon, EACH(Lerps(x[0], x[1], x.call.number("weight"), x.out)),
   has_one_dtype},
  {"lerp.Tensor", kFloats, kCommon, EACH(Lerp(x[0], x[1], x[2], x.out))},
  {"maximum", kUsual, kCommon, EACH(Maximum(x[0], x[1], x.out))},
  {"minimum", kUsual, kCommon, EACH(Minimum(x[0], x[1], x.out))},
  {"clamp clamp_min clamp_max", kNumbers, kCommon,
   EACH(Clamp(x[0], x.call.number("min"), x.call.number("max"), x.out)), has_bound},
  {"clamp.Tensor clamp_min.Tensor clamp_max.Tensor", kNumbers, kCommon, clamp_by_tensors,
   has_bound},

  {"abs", kNumbers, kCommon, EACH(Abs(x[0], x.out))},
  {"neg", kSigned, kCommon, EACH(Neg(x[0], x.out))},
  {"sign sgn", kNumbers, kCommon, sign},
  {"floor", kReals, kCommon, EACH(Floor(x[0], x.out))},
  {"ceil", kReals, kCommon, EACH(Neg(x[0].neg().floor_(), x.out))},
  {"reciprocal", kReals, kToFloat, EACH(Reciprocal(x[0], x.out))},
  {"sqrt", kReals, kToFloat, EACH(Sqrt(x[0], x.out))},
  {"rsqrt", kReals, kToFloat, EACH(Rsqrt(x[0], x.out))},
  {"exp", kReals, kToFloat, EACH(Exp(x[0], x.out))},
  {"log", kReals, kToFloat, EACH(Log(x[0], x.out))},
  {"sin", kReals, kToFloat, EACH(Sin(x[0], x.out))},
  {"cos", kReals, kToFloat, EACH(Cos(x[0], x.out))},
  {"erf", kReals, kToFloat, EACH(Erf(x[0], x.out))},

  {"tanh", kFloats, kToFloat, EACH(Tanh(x[0], x.out))},
  {"tanh_backward", kFloats, kCommon, EACH(TanhBackward(x.expanded(0), x.expanded(1), x.out))},
  {"sigmoid", kFloats, kToFloat, EACH(Sigmoid(x[0], x.out))},
  {"sigmoid_backward", kFloats, kCommon, sigmoid_backward},
  {"relu", kNumbers, kCommon, EACH(Clamp(x[0], at::Scalar(0), std::nullopt, x.out))},
  {"threshold_backward", kNumbers, kCommon, threshold_backward},
  {"silu", kFloats, kCommon, EACH(Silu(x[0], x.out))},
  {"silu_backward", kFloats, kCommon, EACH(SiluBackward(x.expanded(0), x.expanded(1), x.out))},
  {"gelu", kFloats, kCommon,
   EACH(GeluV2(x[0], x.call["approximate"].toStringRef() == "tanh", x.out)),
   has_known_approximation},
  {"gelu_backward", kFloats, kCommon,
   EACH(GeluBackwardV2(x.expanded(0), x.expanded(1), x.call["approximate"].toStringRef().c_str(),
                       x.out)),
   has_known_approximation},

  {"eq.Tensor eq.Scalar", kUsual, kCompare, EACH(EqTensor(x[0], x[1], x.out))},
  {"ne.Tensor ne.Scalar", kUsual, kCompare, EACH(NeTensor(x[0], x[1], x.out))},
  {"lt.Tensor lt.Scalar", kUsual, kCompare, EACH(LtTensor(x[0], x[1], x.out))},
  {"le.Tensor le.Scalar", kUsual, kCompare, EACH(LeTensor(x[0], x[1], x.out))},
  {"gt.Tensor gt.Scalar", kUsual, kCompare, EACH(LtTensor(x[1], x[0], x.out))},
  {"ge.Tensor ge.Scalar", kUsual, kCompare, EACH(LeTensor(x[1], x[0], x.out))},
  {"isnan", kUsual, kCompare, EACH(NeTensor(x[0], x[0], x.out))},
  {"isneginf", kReals, kCompare, EACH(EqTensor(x[0], fresh(x[0], {}).fill_(-INFINITY), x.out))},
  {"bitwise_and.Tensor", kBits, kCommon, EACH(BitwiseAndTensor(x[0], x[1], x.out))},
  {"bitwise_or.Tensor", kBits, kCommon, EACH(BitwiseOrTensor(x.expanded(0), x[1], x.out))},
  {"bitwise_xor.Tensor", kBits, kCommon, EACH(BitwiseXorTensor(x[0], x[1], x.out))},
  {"bitwise_not", kBits, kCommon, EACH(BitwiseNot(x[0], x.out))},
  {"logical_and", kBits, kToBool, EACH(BitwiseAndTensor(x[0], x[1], x.out))},
  {"logical_or", kBits, kToBool, EACH(BitwiseOrTensor(x.expanded(0), x[1], x.out))},
  {"logical_xor", kBits, kToBool, EACH(BitwiseXorTensor(x[0], x[1], x.out))},
  {"logical_not", kBits, kToBool, EACH(BitwiseNot(x[0], x.out))},
  {"where.self", kUsual, kCommon, EACH(SWhere(x[0], x[1], x[2], x.out)), has_bool_mask},
  {"masked_fill_.Scalar masked_fill_.Tensor", kUsual, kKeep, masked_fill, has_bool_mask},

  {"fill_.Scalar fill_.Tensor zero_", kFillable, fill},
  {"arange.start_out", kReals | kIndices, arange},
  {"cat", kUsual, cat, can_cat},
  {"_local_scalar_dense", kEvery, read_number, has_data},
  {"equal", kUsual, equal},

  {"sum.dim_IntList", kUsual, sum, can_sum},
  {"cumsum", kUsual, cumsum, can_sum},
  {"mean.dim", kUsual, mean, can_average},
  {"linalg_vector_norm", kFloats, vector_norm, can_take_norm},
  {"amax max", kUsual, amax, has_data},
  {"amin min", kUsual, amin, has_data},
  {"argmax max.dim", kNumbers, argmax, has_data},
  {"argmin min.dim", kNumbers, argmin, has_data},
  {"all all.dim all.dims", kUsual, all, names_dimensions},
  {"any any.dim any.dims", kUsual, any, names_dimensions},

  {"index_select", kUsual, index_select, can_select},
  {"gather", kUsual, gather, can_select},
  {"scatter.src scatter.value", kUsual, scatter, can_scatter},
  {"scatter_add", kNumbers, scatter_add, can_scatter},
  {"index.Tensor", kUsual, index, can_index},
  {"_index_put_impl_", kUsual, index_put, can_index_put},
  {"embedding_dense_backward", kFloats, embedding_backward, can_embed},
  {"tril", kUsual, tril},
  {"triu", kUsual, triu},

  {"mm", kFloats, mm, has_one_dtype},
  {"bmm", kFloats, bmm, has_one_dtype},
  {"dot", kFloats, dot, can_dot},
  {"addmm", kFloats, addmm, has_one_dtype},
  {"baddbmm", kFloats, baddbmm, has_one_dtype},
  {"addmv", kFloats, addmv, has_one_dtype},

  {"_softmax _log_softmax", kFloats, softmax, can_softmax},
  {"_softmax_backward_data _log_softmax_backward_data", kFloats, softmax_backward, can_softmax},
  {"nll_loss_forward", kFloats, nll_loss, can_take_loss},
  {"nll_loss_backward", kFloats, nll_loss_backward, can_take_loss},
  {"native_layer_norm", kFloats, layer_norm, can_normalize},
  {"native_layer_norm_backward", kFloats, layer_norm_backward, can_normalize},

  {"normal_", kFloats, normal, has_valid_distribution},
  {"uniform_", kFloats, uniform, has_valid_distribution},
  {"bernoulli_.float", kUsual, bernoulli, has_valid_distribution},
  {"native_dropout", kReals, dropout, has_valid_distribution},
  {"native_dropout_backward", kReals, kKeep,
   EACH(Mul(x[0], x[1], x.out), x.out.mul_(x.call.real("scale"))), has_bool_mask},

  {"_fused_adamw_ _fused_adamw_.tensor_lr", kFloats, adamw, can_step},
  {"_amp_foreach_non_finite_check_and_unscale_", kReals, unscale, can_unscale},
  {"_amp_update_scale_", types(at::kFloat), update_scale},

  {"_scaled_dot_product_fused_attention_overrideable", kFloats, sdpa, can_sdpa},
  {"_scaled_dot_product_fused_attention_overrideable_backward", kFloats, sdpa_backward, can_sdpa},
  {"npu::_attention", kFloats, attention, can_attend},
  {"npu::_attention_backward", kFloats, attention_backward, can_attend},
  {"npu::npu_rms_norm", kFloats, rms_norm, can_rms_norm},
  {"npu::npu_add_rms_norm", kFloats, add_rms_norm, can_rms_norm},
  {"npu::npu_rms_norm_backward", kFloats, rms_norm_backward, can_rms_norm},
  {"npu::npu_swiglu", kFloats, swiglu, can_swiglu},
  {"npu::npu_swiglu_backward", kFloats, swiglu_backward, can_swiglu},
  {"npu::npu_rotary_mul", kFloats, rotary, can_rotate},
  {"npu::npu_rotary_mul_backward npu::_rotary_mul_input_backward", kFloats, rotary_backward,
   can_rotate},
};
// clang-format on

#undef EACH
#undef WITH_NUMBER

}  // namespace

std::span<const Native> table() {
  return kTable;
}

}  // namespace npu::ops::aclnn
