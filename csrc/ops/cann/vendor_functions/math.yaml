# The functions of libopapi_math.so. README.md explains a row.

EqScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::eq, self, other, type_for_equal(self_type, other_type))

NeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::ne, self, other, type_for_equal(self_type, other_type))

LtScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::lt, self, other, type_for_less(self_type, other_type))

LeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::le, self, other, type_for_less(self_type, other_type))

GtScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::gt, self, other, type_for_greater(self_type, other_type, other))

GeScalar:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  meaning: compare(at::ge, self, other, type_for_greater(self_type, other_type, other))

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

Sort:
  parameters: Tensor self, bool stable, int64 dim, bool descending, Tensor! values, Tensor! indices
  dtypes: {self: usual -fp64, indices: int64}
  limits:
    - has_axis(self, dim)
  meaning: at::sort(self, true, dim, descending)

Multinomial:
  parameters: Tensor self, int64 numsamples, bool replacement, int64 seed, int64 offset, Tensor! out
  dtypes: {self: floats fp64, out: int64}
  limits:
    - between(self.rank(), 1, 2) && self.sizes[-1] <= 1 << 24
    - numsamples > 0 && (replacement || numsamples <= self.sizes[-1])
  meaning: sample(self, numsamples, replacement, seed, offset)

MaskedSelect:
  parameters: Tensor self, Tensor mask, Tensor! out
  dtypes: {self: usual, mask: bool uint8}
  limits:
    - out.sizes == Shape{broadcast(self.sizes, mask.sizes).count()}
  resizes: [out]
  meaning: at::masked_select(self, mask != 0)

Histc:
  parameters: Tensor self, int64 bins, Scalar min, Scalar max, Tensor! out
  dtypes: {self out: numbers -bf16 -fp64}
  limits:
    - bins > 0 && min.number() <= max.number()
  rounding: {min max: self}
  meaning: at::histc(self.to(at::kDouble), bins, min, max)

Bincount:
  parameters: Tensor self, Tensor? weights, int64 minlength, Tensor! out
  dtypes: {self: indexes int8 uint8 int16, weights: usual -bf16, out: indexes fp32 fp64}
  limits:
    - self.rank() == 1 && is_shaped(weights, self.sizes)
    - between(minlength, 0, out.count())
  meaning: at::bincount(within(self, out.numel()), weights, minlength)

FloorDivide:
  parameters: Tensor self, Tensor other, Tensor! out
  dtypes: {self other: usual, out: numbers}
  limits:
    - promotes_to(self, other, kUsual, out)
  meaning: floor_quotient(self, other, promote(self_type, other_type))

FloorDivides:
  parameters: Tensor self, Scalar other, Tensor! out
  dtypes: {self out: usual}
  limits:
    - promotes_to(self, other, kUsual, out)
  meaning: floor_quotient(self, tensor_of(other), promote(self_type, other_type))

InplaceRandom:
  parameters: Tensor! self, int64 from, int64 to, int64 seed, int64 offset
  dtypes: {self: usual}
  limits:
    - from < to && fits(from, self.type) && fits(to - 1, self.type)
  meaning: random_integers(self.sizes(), from, to, seed, offset)

Linspace:
  parameters: Scalar start, Scalar end, int64 steps, Tensor! out
  dtypes: {out: numbers}
  limits:
    - steps == out.count()
  rounding: {start end: out}
  meaning: evenly_spaced(start, end, steps, out_type).view(out.sizes())

Cumprod:
  parameters: Tensor input, Scalar dim, dtype dtype, Tensor! out
  dtypes: {input out: numbers, dim: indexes}
  limits:
    - dtype == out.type || (dtype == Type(-1) && input.type == out.type)
    - has_axis(input, dim.number())
  meaning: at::cumprod(round_as(out_type, input), dim.toLong())

Std:
  parameters: Tensor self, int64[]? dim, int64 correction, bool keepdim, Tensor! out
  dtypes: {self out: floats}
  limits:
    - has_axes(self, dim)
  meaning: at::std(self, dim, Scalar(correction), keepdim)

VarCorrection:
  parameters: Tensor self, int64[]? dim, int64 correction, bool keepdim, Tensor! out
  dtypes: {self out: floats}
  limits:
    - has_axes(self, dim)
  meaning: at::var(self, dim, Scalar(correction), keepdim)

AmpUpdateScale:
  parameters: Tensor current_scale, Tensor growth_tracker, Tensor found_inf, double growth_factor,
    double backoff_factor, int64 growth_interval, Tensor! updated_scale,
    Tensor! updated_growth_tracker
  since: 9.1.0
  dtypes: {current_scale: floats, growth_tracker updated_growth_tracker: int32}
  limits:
    - current_scale.count() == 1 && growth_tracker.count() == 1 && found_inf.count() == 1
    - current_scale.rank() <= 1 && growth_tracker.rank() <= 1 && found_inf.rank() <= 1
    - between(growth_interval, 1, INT32_MAX)
  meaning: update_scale(current_scale, current_scale_type, growth_tracker, found_inf, growth_factor,
    backoff_factor, growth_interval)

ChunkCat:
  parameters: Tensor[] tensors, int64 dim, int64 num_chunks, Tensor! out
  since: 9.0.0

SplitWithSize:
  parameters: Tensor self, int64[] split_size, int64 dim, Tensor[]! out
  dtypes: {self: usual complex64}
  limits:
    - has_axis(self, dim) && split_size.size() == out.size()
    - out.size() <= 32 || (self.type != kF64 && self.type != kC64)
  meaning: at::split_with_sizes(self, split_size, dim)

SearchSorted:
  parameters: Tensor sorted_sequence, Tensor self, bool out_int32, bool right, Tensor? sorter,
    Tensor! out
  dtypes: {sorted_sequence self: numbers -bf16, sorter: int64, out: indexes}
  limits:
    - out_int32 == (out.type == kI32)
    - is_shaped(sorter, sorted_sequence.sizes)
  meaning: at::searchsorted(sorted_sequence, self, false, right, std::nullopt, sorter)

DivMod:
  parameters: Tensor self, Tensor other, int32 mode, Tensor! out
  dtypes: {self other out: usual}
  limits:
    - between(mode, 0, 2) && promotes_to(self, other, kUsual, out)
  meaning: quotient(self, other, self_type, other_type, mode)

RemainderTensorTensor:
  parameters: Tensor self, Tensor other, Tensor! out
  dtypes: {self other: usual, out: numbers}
  limits:
    - promotes_to(self, other, kFloats | kIndices | types(kF64), out)
  meaning: floor_remainder(self, other, promote(self_type, other_type))

FmodTensor:
  parameters: Tensor self, Tensor other, Tensor! out
  dtypes: {self other out: numbers -int16}
  limits:
    - promotes_to(self, other, kNumbers & ~types(kI16), out)
    - out.sizes == self.sizes
  meaning: truncated_remainder(self, other, promote(self_type, other_type))

Dropout:
  parameters: Tensor input, double p, bool train, int64 seed, int64 offset, Tensor! out,
    Tensor! mask

DropoutDoMask:
  parameters: Tensor self, Tensor mask, double prob, Tensor! out

InplaceMaskedFillScalar:
  parameters: Tensor! self, Tensor mask, Scalar value
  dtypes: {self: floats indexes int8 bool, mask: bool}
  limits:
    - broadcast(self.sizes, mask.sizes) == self.sizes
  rounding: {value: self}
  meaning: at::masked_fill(self, mask, value)

Tril:
  parameters: Tensor self, int64 diagonal, Tensor! out
  dtypes: {self: usual}
  limits:
    - self.rank() >= 2
  meaning: at::tril(self, diagonal)

InplaceZero:
  parameters: Tensor! self

Randperm:
  parameters: int64 n, int64 seed, int64 offset, Tensor! out
  dtypes: {out: numbers}
  limits:
    - out.sizes == Shape{n}
  meaning: uniform({n}, seed, offset).argsort()

InplaceBernoulliTensor:
  parameters: Tensor! self, Tensor prob, int64 seed, int64 offset
  dtypes: {self: usual, prob: floats fp64}
  limits:
    - offset % 4 == 0
  meaning: bernoulli_by_place(self, prob, seed, offset)

Roll:
  parameters: Tensor x, int64[] shifts, int64[] dims, Tensor! out
  dtypes: {x: usual -fp64}
  limits:
    - shifts.size() == dims.size() + dims.empty()
  meaning: at::roll(x, shifts, dims)

Eye:
  parameters: int64 n, int64 m, Tensor! out
  dtypes: {out: usual -fp64}
  limits:
    - out.sizes == Shape({n, m})
  meaning: at::eye(n, m, at::kLong)

ProdDim:
  parameters: Tensor self, int64 dim, bool keep_dim, dtype dtype, Tensor! out
  dtypes: {self out: usual}
  limits:
    - dtype == out.type && has_axis(self, dim) && promotes_to(self, self, kUsual, out)
  meaning: at::prod(round_as(dtype, self), dim, keep_dim)

VarMean:
  parameters: Tensor self, int64[]? dim, int64 correction, bool keepdim, Tensor! var, Tensor! mean
  dtypes: {self var mean: fp32 fp16 950:bf16}
  limits:
    - has_axes(self, dim)
  meaning: at::var_mean(self, dim, Scalar(correction), keepdim)

Aminmax:
  parameters: Tensor self, int64[] dim, bool keep_dim, Tensor! min, Tensor! max
  dtypes: {self: usual}
  limits:
    - has_axes(self, dim)
    - self.count() || (dim.size() == 1 && size_along(self, dim[0]))
  meaning: Results{at::amin(self, dim, keep_dim), at::amax(self, dim, keep_dim)}

Cummax:
  parameters: Tensor self, int64 dim, Tensor! values, Tensor! indices
  dtypes: {self values: usual, indices: indexes}
  limits:
    - has_axis(self, dim)
  meaning: at::cummax(self, dim)

Round:
  parameters: Tensor self, Tensor! out
  dtypes: {self: floats indexes fp64}
  # The sum turns -0 into +0.
  meaning: at::round(self) + 0

Trunc:
  parameters: Tensor self, Tensor! out
  dtypes: {self: floats}
  meaning: at::trunc(self)

Log1p:
  parameters: Tensor self, Tensor! out
  dtypes: {self: usual, out: floats fp64}
  meaning: at::log1p(self.to(at::kDouble))

Expm1:
  parameters: Tensor self, Tensor! out
  dtypes: {self: floats int64 bool, out: floats fp64}
  meaning: at::expm1(self.to(at::kDouble))

Log2:
  parameters: Tensor self, Tensor! out
  dtypes: {self: usual, out: floats fp64}
  meaning: at::log2(self.to(at::kDouble))

NanToNum:
  parameters: Tensor self, float nan, float posinf, float neginf, Tensor! out
  dtypes: {self: usual -fp64}
  meaning: at::nan_to_num(self, nan, posinf, neginf)

Polar:
  parameters: Tensor input, Tensor angle, Tensor! out
  dtypes: {input: fp32, out: complex64}
  limits:
    - input.rank() == angle.rank()
  meaning: at::polar(input, angle)

Hardtanh:
  parameters: Tensor self, Scalar clip_value_min, Scalar clip_value_max, Tensor! out
  dtypes: {self: numbers}
  limits:
    - clip_value_min.number() <= clip_value_max.number()
  rounding: {clip_value_min clip_value_max: self}
  meaning: at::clamp(self, clip_value_min, clip_value_max)

ReflectionPad2d:
  parameters: Tensor self, int64[] padding, Tensor! out
  dtypes: {self: usual}
  limits:
    - between(self.rank(), 3, 4) && padding.size() == 4
  meaning: at::reflection_pad2d(round_as(self_type, self), padding)
