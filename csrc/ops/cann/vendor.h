// The vendor's operators, each with the parameters of its first phase but for the last two.
#pragma once

#include "ops/cann/launch.h"

namespace npu::ops::aclnn {

#define NPU_ACLNN_SYMBOLS(name) "aclnn" #name "GetWorkspaceSize", "aclnn" #name
#define NPU_ACLNN(name, ...) \
  inline constinit const Operator<__VA_ARGS__> name(NPU_ACLNN_SYMBOLS(name))

NPU_ACLNN(InplaceCopy, Out, In);
NPU_ACLNN(InplaceFillScalar, Out, Number);
NPU_ACLNN(Arange, Number /*start*/, Number /*end*/, Number /*step*/, Out);
NPU_ACLNN(Cat, List, int64_t /*dim*/, Out);

NPU_ACLNN(Abs, In, Out);
NPU_ACLNN(BitwiseNot, In, Out);
NPU_ACLNN(Cos, In, Out);
NPU_ACLNN(Erf, In, Out);
NPU_ACLNN(Exp, In, Out);
NPU_ACLNN(Floor, In, Out);
NPU_ACLNN(Log, In, Out);
NPU_ACLNN(Neg, In, Out);
NPU_ACLNN(Reciprocal, In, Out);
NPU_ACLNN(Rsqrt, In, Out);
NPU_ACLNN(Sigmoid, In, Out);
NPU_ACLNN(Silu, In, Out);
NPU_ACLNN(Sin, In, Out);
NPU_ACLNN(Sqrt, In, Out);
NPU_ACLNN(Tanh, In, Out);
NPU_ACLNN(GeluV2, In, int64_t /*uses tanh*/, Out);
NPU_ACLNN(Clamp, In, Number /*min*/, Number /*max*/, Out);

NPU_ACLNN(Add, In, In, Number /*alpha*/, Out);
NPU_ACLNN(Adds, In, Number, Number /*alpha*/, Out);
NPU_ACLNN(Sub, In, In, Number /*alpha*/, Out);
NPU_ACLNN(Subs, In, Number, Number /*alpha*/, Out);
NPU_ACLNN(Mul, In, In, Out);
NPU_ACLNN(Muls, In, Number, Out);
NPU_ACLNN(Div, In, In, Out);
NPU_ACLNN(Divs, In, Number, Out);
NPU_ACLNN(PowTensorTensor, In, In, Out);
NPU_ACLNN(PowTensorScalar, In, Number, Out);
NPU_ACLNN(Maximum, In, In, Out);
NPU_ACLNN(Minimum, In, In, Out);
NPU_ACLNN(EqTensor, In, In, Out);
NPU_ACLNN(NeTensor, In, In, Out);
NPU_ACLNN(LtTensor, In, In, Out);
NPU_ACLNN(LeTensor, In, In, Out);
NPU_ACLNN(BitwiseAndTensor, In, In, Out);
NPU_ACLNN(BitwiseOrTensor, In, In, Out);
NPU_ACLNN(BitwiseXorTensor, In, In, Out);
NPU_ACLNN(SWhere, In /*condition*/, In, In, Out);
NPU_ACLNN(Lerp, In, In /*end*/, In /*weight*/, Out);
NPU_ACLNN(Lerps, In, In /*end*/, Number /*weight*/, Out);
NPU_ACLNN(Addcmul, In, In, In, Number /*value*/, Out);
NPU_ACLNN(Addcdiv, In, In, In, Number /*value*/, Out);
NPU_ACLNN(SiluBackward, In /*grad*/, In /*x*/, Out);
NPU_ACLNN(TanhBackward, In /*grad*/, In /*y*/, Out);
NPU_ACLNN(GeluBackwardV2, In /*grad*/, In /*x*/, const char* /*approximate*/, Out);

NPU_ACLNN(ReduceSum, In, Ints, bool /*keep*/, Dtype, Out);
NPU_ACLNN(Mean, In, Ints, bool /*keep*/, Dtype, Out);
NPU_ACLNN(LinalgVectorNorm, In, Number /*order*/, Ints, bool /*keep*/, Dtype, Out);
NPU_ACLNN(Amax, In, Ints, bool /*keep*/, Out);
NPU_ACLNN(Amin, In, Ints, bool /*keep*/, Out);
NPU_ACLNN(All, In, Ints, bool /*keep*/, Out);
NPU_ACLNN(Any, In, Ints, bool /*keep*/, Out);
NPU_ACLNN(ArgMax, In, int64_t /*dim*/, bool /*keep*/, Out);
NPU_ACLNN(Cumsum, In, int64_t /*dim*/, Dtype, Out);

NPU_ACLNN(IndexSelect, In, int64_t /*dim*/, In /*index*/, Out);
NPU_ACLNN(Gather, In, int64_t /*dim*/, In /*index*/, Out);
NPU_ACLNN(Scatter, In, int64_t /*dim*/, In /*index*/, In /*source*/, int64_t /*reduce*/, Out);
NPU_ACLNN(ScatterAdd, In, int64_t /*dim*/, In /*index*/, In /*source*/, Out);
NPU_ACLNN(Index, In, List, Out);
NPU_ACLNN(IndexPutImpl, Out, List, In /*values*/, bool /*accumulate*/, bool /*unsafe*/);
NPU_ACLNN(EmbeddingDenseBackward, In /*grad*/, In /*indices*/, uint64_t /*rows*/,
          uint64_t /*padding row*/, bool /*scale by frequency*/, Out);

NPU_ACLNN(Mm, In, In, Out, int8_t /*math*/);
NPU_ACLNN(BatchMatMul, In, In, Out, int8_t /*math*/);
NPU_ACLNN(Addmm, In /*bias*/, In, In, Number /*beta*/, Number /*alpha*/, Out, int8_t /*math*/);

NPU_ACLNN(Softmax, In, int64_t /*dim*/, Out);
NPU_ACLNN(LogSoftmax, In, int64_t /*dim*/, Out);
NPU_ACLNN(SoftmaxBackward, In /*grad*/, In /*y*/, int64_t /*dim*/, Out);
NPU_ACLNN(LogSoftmaxBackward, In /*grad*/, In /*y*/, int64_t /*dim*/, Out);
NPU_ACLNN(NLLLoss, In, In /*target*/, In /*weight*/, int64_t /*reduction*/, int64_t /*ignored*/,
          Out, Out /*total weight*/);
NPU_ACLNN(NLLLossBackward, In /*grad*/, In, In /*target*/, In /*weight*/, int64_t /*reduction*/,
          int64_t /*ignored*/, In /*total weight*/, Out);
NPU_ACLNN(LayerNorm, In, Ints, In /*weight*/, In /*bias*/, double /*eps*/, Out, Out /*mean*/,
          Out /*rstd*/);
NPU_ACLNN(LayerNormBackward, In /*grad*/, In, Ints, In /*mean*/, In /*rstd*/, In /*weight*/,
          In /*bias*/, Bools /*wanted*/, Out, Out /*dweight*/, Out /*dbias*/);
NPU_ACLNN(RmsNorm, In, In /*gamma*/, double /*eps*/, Out, Out /*rstd*/);
NPU_ACLNN(RmsNormGrad, In /*grad*/, In, In /*rstd*/, In /*gamma*/, Out, Out /*dgamma*/);
NPU_ACLNN(SwiGlu, In, int64_t /*dim*/, Out);
NPU_ACLNN(SwiGluGrad, In /*grad*/, In, int64_t /*dim*/, Out);
NPU_ACLNN(RotaryPositionEmbedding, In, In /*cos*/, In /*sin*/, int64_t /*interleaved*/, Out);
NPU_ACLNN(RotaryPositionEmbeddingGrad, In /*grad*/, In /*cos*/, In /*sin*/, In /*x*/,
          int64_t /*interleaved*/, Out, Out /*dcos*/, Out /*dsin*/);

// Scale, share that dropout keeps, keys before and after, heads, layout, precision, sparse mode.
#define NPU_ATTENTION_OPTIONS \
  double, double, int64_t, int64_t, int64_t, const char*, int64_t, int64_t
NPU_ACLNN(FlashAttentionScore, In /*q*/, In /*k*/, In /*v*/, Null /*bias*/, In /*dropout mask*/,
          Null /*padding mask*/, In /*mask*/, Null /*prefix*/, NPU_ATTENTION_OPTIONS, Out /*max*/,
          Out /*sum*/, Out /*softmax*/, Out);
NPU_ACLNN(FlashAttentionScoreGrad, In /*q*/, In /*k*/, In /*v*/, In /*grad*/, Null /*bias*/,
          In /*dropout mask*/, Null /*padding mask*/, In /*mask*/, In /*max*/, In /*sum*/,
          Null /*softmax*/, In /*out*/, Null /*prefix*/, NPU_ATTENTION_OPTIONS, Out /*dq*/,
          Out /*dk*/, Out /*dv*/, Out /*dbias*/);

// The same for packed sequences, with the ends of their queries and of their keys.
NPU_ACLNN(FlashAttentionVarLenScore, In, In, In, Null, In, Null, In, Null, Ints, Ints,
          NPU_ATTENTION_OPTIONS, Out, Out, Out, Out);
NPU_ACLNN(FlashAttentionUnpaddingScoreGrad, In, In, In, In, Null, In, Null, In, In, In, Null, In,
          Null, Ints, Ints, NPU_ATTENTION_OPTIONS, Out, Out, Out, Out);

NPU_ACLNN(InplaceNormal, Out, float /*mean*/, float /*std*/, int64_t /*seed*/, int64_t /*offset*/);
NPU_ACLNN(InplaceUniform, Out, double /*from*/, double /*to*/, uint64_t /*seed*/,
          uint64_t /*offset*/);
NPU_ACLNN(DropoutGenMask, Ints, double /*p*/, int64_t /*seed*/, int64_t /*offset*/, Out);
NPU_ACLNN(ApplyAdamWV2, Out, Out /*m*/, Out /*v*/, Out /*largest v*/, In /*grad*/, In /*step*/,
          float /*lr*/, float /*beta1*/, float /*beta2*/, float /*decay*/, float /*eps*/,
          bool /*amsgrad*/, bool /*maximize*/);

}  // namespace npu::ops::aclnn
