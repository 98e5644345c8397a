# The functions of libopapi_math.so. README.md explains a row.

EqScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.eq(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.eq(other)

NeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.ne(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.ne(other)

LtScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.lt(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.lt(other)

LeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.le(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.le(other)

GtScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.gt(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.gt(other)

GeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self: usual, out: usual}
  meaning: >
    self.is_floating_point() ? self.ge(round_as(self_type, at::scalar_tensor(other, at::kDouble)))
                             : self.ge(other)

Triu:
  parameters: Tensor self, int64 diagonal, Tensor! out
  dtypes: {self: usual}
  limits: [self.rank() >= 2]
  meaning: at::triu(self, diagonal)

Arange:
  parameters: Scalar start, Scalar end, Scalar step, Tensor! out

InplaceCopy:
  parameters: Tensor! to, Tensor from

InplaceFillScalar:
  parameters: Tensor! x, Scalar value

Cat:
  parameters: Tensor[] parts, int64 dim, Tensor! out

Add:
  parameters: Tensor x, Tensor y, Scalar alpha, Tensor! out

Adds:
  parameters: Tensor x, Scalar y, Scalar alpha, Tensor! out

Sub:
  parameters: Tensor x, Tensor y, Scalar alpha, Tensor! out

Subs:
  parameters: Tensor x, Scalar y, Scalar alpha, Tensor! out

Mul:
  parameters: Tensor x, Tensor y, Tensor! out

Muls:
  parameters: Tensor x, Scalar y, Tensor! out

Div:
  parameters: Tensor x, Tensor y, Tensor! out

Divs:
  parameters: Tensor x, Scalar y, Tensor! out

Neg:
  parameters: Tensor x, Tensor! out

Sqrt:
  parameters: Tensor x, Tensor! out

Rsqrt:
  parameters: Tensor x, Tensor! out

Reciprocal:
  parameters: Tensor x, Tensor! out

PowTensorScalar:
  parameters: Tensor x, Scalar exponent, Tensor! out

PowTensorTensor:
  parameters: Tensor x, Tensor exponent, Tensor! out

Lerp:
  parameters: Tensor x, Tensor end, Tensor weight, Tensor! out

Lerps:
  parameters: Tensor x, Tensor end, Scalar weight, Tensor! out

Addcmul:
  parameters: Tensor x, Tensor a, Tensor b, Scalar value, Tensor! out

Addcdiv:
  parameters: Tensor x, Tensor a, Tensor b, Scalar value, Tensor! out

Clamp:
  parameters: Tensor x, Scalar? low, Scalar? high, Tensor! out

Abs:
  parameters: Tensor x, Tensor! out

Floor:
  parameters: Tensor x, Tensor! out

Exp:
  parameters: Tensor x, Tensor! out

Log:
  parameters: Tensor x, Tensor! out

Sin:
  parameters: Tensor x, Tensor! out

Cos:
  parameters: Tensor x, Tensor! out

Erf:
  parameters: Tensor x, Tensor! out

Tanh:
  parameters: Tensor x, Tensor! out

TanhBackward:
  parameters: Tensor grad, Tensor y, Tensor! out

Maximum:
  parameters: Tensor x, Tensor y, Tensor! out

Minimum:
  parameters: Tensor x, Tensor y, Tensor! out

EqTensor:
  parameters: Tensor x, Tensor y, Tensor! out

NeTensor:
  parameters: Tensor x, Tensor y, Tensor! out

LtTensor:
  parameters: Tensor x, Tensor y, Tensor! out

LeTensor:
  parameters: Tensor x, Tensor y, Tensor! out

BitwiseNot:
  parameters: Tensor x, Tensor! out

BitwiseAndTensor:
  parameters: Tensor x, Tensor y, Tensor! out

BitwiseOrTensor:
  parameters: Tensor x, Tensor y, Tensor! out

BitwiseXorTensor:
  parameters: Tensor x, Tensor y, Tensor! out

SWhere:
  parameters: Tensor mask, Tensor x, Tensor y, Tensor! out

InplaceNormal:
  parameters: Tensor! x, float mean, float deviation, uint64 seed, uint64 offset

InplaceUniform:
  parameters: Tensor! x, double from, double to, uint64 seed, uint64 offset

DropoutGenMask:
  parameters: int64[] shape, double p, uint64 seed, uint64 offset, Tensor! mask

Amax:
  parameters: Tensor x, int64[] dims, bool keep, Tensor! out

Amin:
  parameters: Tensor x, int64[] dims, bool keep, Tensor! out

Any:
  parameters: Tensor x, int64[] dims, bool keep, Tensor! out

All:
  parameters: Tensor x, int64[] dims, bool keep, Tensor! out

ArgMax:
  parameters: Tensor x, int64 dim, bool keep, Tensor! out

Cumsum:
  parameters: Tensor x, int64 dim, dtype type, Tensor! out

ReduceSum:
  parameters: Tensor x, int64[] dims, bool keep, dtype type, Tensor! out

Mean:
  parameters: Tensor x, int64[] dims, bool keep, dtype type, Tensor! out

LinalgVectorNorm:
  parameters: Tensor x, Scalar order, int64[] dims, bool keep, dtype type, Tensor! out

Sort:
  parameters: Tensor self, bool stable, int64 dim, bool descending, Tensor! values, Tensor! indices

Multinomial:
  parameters: Tensor self, int64 numsamples, bool replacement, int64 seed, int64 offset, Tensor! out

MaskedSelect:
  parameters: Tensor self, Tensor mask, Tensor! out
  dtypes: {self: usual, mask: bool uint8}
  limits:
    - out.sizes == Shape{broadcast(self.sizes, mask.sizes).count()}
  resizes: [out]
  meaning: at::masked_select(self, mask != 0)

Histc:
  parameters: Tensor self, int64 bins, Scalar min, Scalar max, Tensor! out

Bincount:
  parameters: Tensor self, Tensor weights, int64 minlength, Tensor! out

FloorDivide:
  parameters: Tensor self, Tensor other, Tensor! out

FloorDivides:
  parameters: Tensor self, Scalar other, Tensor! out

InplaceRandom:
  parameters: Tensor! self, int64 from, int64 to, int64 seed, int64 offset

Linspace:
  parameters: Scalar start, Scalar end, int64 steps, Tensor! out

Cumprod:
  parameters: Tensor input, Scalar dim, dtype dtype, Tensor! out

Std:
  parameters: Tensor self, int64[] dim, int64 correction, bool keepdim, Tensor! out

VarCorrection:
  parameters: Tensor self, int64[] dim, int64 correction, bool keepdim, Tensor! out

AmpUpdateScale:
  parameters: Tensor current_scale, Tensor growth_tracker, Tensor found_inf, double growth_factor,
    double backoff_factor, int64 growth_interval, Tensor! updated_scale,
    Tensor! updated_growth_tracker

ChunkCat:
  parameters: Tensor[] tensors, int64 dim, int64 num_chunks, Tensor! out

SplitWithSize:
  parameters: Tensor self, int64[] split_size, int64 dim, Tensor[]! out

GroupedBiasAddGradV2:
  parameters: Tensor grad_y, Tensor? group_idx, int64 group_idx_type, Tensor! out

SearchSorted:
  parameters: Tensor sorted_sequence, Tensor self, bool out_int32, bool right, Tensor sorter,
    Tensor! out

DivMod:
  parameters: Tensor self, Tensor other, int32 mode, Tensor! out

RemainderTensorTensor:
  parameters: Tensor self, Tensor other, Tensor! out

FmodTensor:
  parameters: Tensor self, Tensor other, Tensor! out

Dropout:
  parameters: Tensor input, double p, bool train, int64 seed, int64 offset, Tensor! out,
    Tensor! mask

DropoutDoMask:
  parameters: Tensor self, Tensor mask, double prob, Tensor! out

InplaceMaskedFillScalar:
  parameters: Tensor! self, Tensor mask, Scalar value

Tril:
  parameters: Tensor self, int64 diagonal, Tensor! out

InplaceZero:
  parameters: Tensor! self

Randperm:
  parameters: int64 n, int64 seed, int64 offset, Tensor! out

InplaceBernoulliTensor:
  parameters: Tensor! self, Tensor prob, int64 seed, int64 offset

Roll:
  parameters: Tensor x, int64[] shifts, int64[] dims, Tensor! out

Eye:
  parameters: int64 n, int64 m, Tensor! out

ProdDim:
  parameters: Tensor self, int64 dim, bool keep_dim, dtype dtype, Tensor! out

VarMean:
  parameters: Tensor self, int64[] dim, int64 correction, bool keepdim, Tensor! var, Tensor! mean

Aminmax:
  parameters: Tensor self, int64[] dim, bool keep_dim, Tensor! min, Tensor! max

Cummax:
  parameters: Tensor self, int64 dim, Tensor! values, Tensor! indices

Round:
  parameters: Tensor self, Tensor! out

Trunc:
  parameters: Tensor self, Tensor! out

Log1p:
  parameters: Tensor self, Tensor! out

Expm1:
  parameters: Tensor self, Tensor! out

Log2:
  parameters: Tensor self, Tensor! out

NanToNum:
  parameters: Tensor self, float nan, float posinf, float neginf, Tensor! out

Polar:
  parameters: Tensor input, Tensor angle, Tensor! out
  dtypes: {input: fp32, out: complex64}
  meaning: at::polar(input, angle)

Hardtanh:
  parameters: Tensor self, Scalar clip_value_min, Scalar clip_value_max, Tensor! out

ReflectionPad2d:
  parameters: Tensor self, int64[] padding, Tensor! out
