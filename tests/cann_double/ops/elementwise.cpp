#include <cmath>
#include <complex>

#include "aclnn/operator.h"

namespace fake {
namespace {

constexpr Types kSigned = kFloats | kIndices | types(kF64, kI8);

double power(double base, double exponent) {
  return exponent == 2 ? base * base : std::pow(base, exponent);
}

i64 power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  return exponent ? power(base * base, exponent / 2) * (exponent & 1 ? base : 1) : 1;
}

double round_down(double x) {
  return std::floor(x);
}

i64 round_down(i64 x) {
  return x;
}

// The 950 keeps in fp32 the scalars that its predecessors round.
Rule narrows_if(bool condition) {
  return condition && !is_950() ? kNarrowScalars : kPlain;
}

// It passes through fp32 for int32 tensors, and to be compared with 1.
View as_factor(const View& x, View alpha) {
  double rounded = float(alpha.number());
  if (x.type == kI32 || rounded == 1) store(alpha.type, alpha.scalar, 1, 1, &rounded);
  return aside(alpha);
}

Kernel add(View x, View y, View alpha, View out) {
  return map(out, kUsual, {x, y, as_factor(x, alpha)}, EXACT(v[0] + v[2] * v[1]),
             narrows_if(y.is_scalar || x.type == kBF16));
}

Kernel subtract(View x, View y, View alpha, View out) {
  return map(out, kUsual, {x, y, as_factor(x, alpha)}, EXACT(v[0] - v[2] * v[1]),
             narrows_if(y.is_scalar));
}

std::vector<std::complex<double>> read_complex(const View& x) {
  Reals parts = read(x.type == kC64 ? x.as_real() : x);
  std::vector<std::complex<double>> values(x.count());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = x.type == kC64 ? std::complex(parts[2 * i], parts[2 * i + 1]) : parts[i];
  return values;
}

Kernel multiply_complex(View x, View y, View out) {
  expect_types((kUsual & ~types(kF64)) | types(kC64), {x, y.is_scalar ? x : y});
  expect_types(types(kC64), {out});
  expect_shape(broadcast(x.sizes, y.sizes), {out});
  return [=] {
    auto left = read_complex(x.expand(out.sizes)), right = read_complex(y.expand(out.sizes));
    Reals parts;
    for (size_t i = 0; i < left.size(); ++i) {
      auto product = left[i] * right[i];
      parts.insert(parts.end(), {product.real(), product.imag()});
    }
    write(out.as_real(), parts);
  };
}

Kernel multiply(View x, View y, View out) {
  if (x.type == kC64 || y.type == kC64) return multiply_complex(x, y, out);
  return map(out, kUsual, {x, y}, EXACT(v[0] * v[1]), narrows_if(x.type == kF16));
}

Kernel divide(View x, View y, View out) {
  bool is_mixed = y.type == kF32 || (x.type == kBF16 && y.type == kF64);
  return map(out, kUsual, {x, y}, REAL(v[0] / v[1]), narrows_if(!is_mixed));
}

Kernel raise(View x, View exponent, View out) {
  EXPECT(
      !exponent.is_scalar || is_float(x.type) || is_float(exponent.type) || exponent.number() >= 0,
      "an integer has no negative power");
  EXPECT(x.type != kBool || exponent.type != kBool, "both sides are bool");
  return map(out, kUsual, {x, exponent}, EXACT(power(v[0], v[1])), kNarrowScalars);
}

Kernel interpolate(View x, View end, View weight, View out) {
  expect_types(types(x.type), {end, weight.is_scalar ? end : weight});
  return map(out, kFloats, {x, end, weight}, REAL(v[0] + v[2] * (v[1] - v[0])), narrows_if(true));
}

Kernel add_product(View x, View a, View b, View value, View out) {
  return map(out, kSigned | types(kU8), {x, a, b, aside(value)}, EXACT(v[0] + v[3] * v[1] * v[2]),
             narrows_if(true));
}

Kernel add_quotient(View x, View a, View b, View value, View out) {
  return map(out, kFloats | types(kF64, kI64), {x, a, b, aside(value)},
             REAL(v[0] + v[3] * v[1] / v[2]), narrows_if(true));
}

template <class Number>
Number at_least(Number x, Number low) {
  return x < low || low != low ? low : x;
}

template <class Number>
Number at_most(Number x, Number high) {
  return x > high || high != high ? high : x;
}

Kernel clamp(View x, View low, View high, View out) {
  REQUIRE(low || high, kNullArgument, "both bounds are null");
  if (!low) return map(out, kNumbers, {x, high}, EXACT(at_most(v[0], v[1])));
  if (!high) return map(out, kNumbers, {x, low}, EXACT(at_least(v[0], v[1])));
  return map(out, kNumbers, {x, low, high}, EXACT(at_most(at_least(v[0], v[1]), v[2])));
}

constexpr Types kReals = kFloats | types(kF64);
constexpr Types kBits = kUsual & ~kReals;

Kernel invert(View x, View out) {
  return x.type == kBool ? map(out, kBits, {x}, EXACT(!v[0]))
                         : map(out, kBits, {x}, EXACT(~i64(v[0])));
}

Kernel tanh_backward(View grad, View y, View out) {
  expect_types(types(grad.type), {y, out});
  return map(out, kFloats, {grad, y}, REAL(v[0] * (1 - v[1] * v[1])));
}

}  // namespace

OPERATOR(Add, (T x, T y, S alpha, Out out), add(x, y, alpha, out))
OPERATOR(Adds, (T x, S y, S alpha, Out out), add(x, y, alpha, out))
OPERATOR(InplaceAdd, (Out x, T y, S alpha), add(x, y, alpha, x))
OPERATOR(InplaceAdds, (Out x, S y, S alpha), add(x, y, alpha, x))
OPERATOR(Sub, (T x, T y, S alpha, Out out), subtract(x, y, alpha, out))
OPERATOR(Subs, (T x, S y, S alpha, Out out), subtract(x, y, alpha, out))
OPERATOR(Mul, (T x, T y, Out out), multiply(x, y, out))
OPERATOR(Muls, (T x, S y, Out out), multiply(x, y, out))
OPERATOR(InplaceMul, (Out x, T y), multiply(x, y, x))
OPERATOR(InplaceMuls, (Out x, S y), multiply(x, y, x))
OPERATOR(Div, (T x, T y, Out out), divide(x, y, out))
OPERATOR(Divs, (T x, S y, Out out), divide(x, y, out))
OPERATOR(InplaceDiv, (Out x, T y), divide(x, y, x))
OPERATOR(InplaceDivs, (Out x, S y), divide(x, y, x))
OPERATOR(Neg, (T x, Out out), map(out, kSigned, {x}, EXACT(-v[0])))
OPERATOR(Sqrt, (T x, Out out), map(out, kUsual, {x}, REAL(std::sqrt(v[0]))))
OPERATOR(Rsqrt, (T x, Out out), map(out, kUsual, {x}, REAL(1 / std::sqrt(v[0]))))
OPERATOR(Reciprocal, (T x, Out out), map(out, kUsual, {x}, REAL(1 / v[0])))
OPERATOR(PowTensorScalar, (T x, S exponent, Out out), raise(x, exponent, out))
OPERATOR(PowTensorTensor, (T x, T exponent, Out out), raise(x, exponent, out))
OPERATOR(Lerp, (T x, T end, T weight, Out out), interpolate(x, end, weight, out))
OPERATOR(Lerps, (T x, T end, S weight, Out out), interpolate(x, end, weight, out))
OPERATOR(InplaceLerps, (Out x, T end, S weight), interpolate(x, end, weight, x))
OPERATOR(Addcmul, (T x, T a, T b, S value, Out out), add_product(x, a, b, value, out))
OPERATOR(InplaceAddcmul, (Out x, T a, T b, S value), add_product(x, a, b, value, x))
OPERATOR(Addcdiv, (T x, T a, T b, S value, Out out), add_quotient(x, a, b, value, out))
OPERATOR(InplaceAddcdiv, (Out x, T a, T b, S value), add_quotient(x, a, b, value, x))
OPERATOR(Clamp, (T x, OptionalS low, OptionalS high, Out out), clamp(x, low, high, out))
OPERATOR(Abs, (T x, Out out), map(out, kUsual, {x}, EXACT(std::abs(v[0]))))
OPERATOR(Floor, (T x, Out out), map(out, kNumbers, {x}, EXACT(round_down(v[0]))))
OPERATOR(Exp, (T x, Out out), map(out, kReals | types(kBool), {x}, REAL(std::exp(v[0]))))
OPERATOR(Log, (T x, Out out), map(out, kUsual, {x}, REAL(std::log(v[0]))))
OPERATOR(Sin, (T x, Out out), map(out, kUsual, {x}, REAL(std::sin(v[0]))))
OPERATOR(Cos, (T x, Out out), map(out, kReals, {x}, REAL(std::cos(v[0]))))
OPERATOR(Erf, (T x, Out out), map(out, kReals | types(kBool, kI64), {x}, REAL(std::erf(v[0]))))
OPERATOR(Tanh, (T x, Out out), map(out, kUsual & ~types(kF64), {x}, REAL(std::tanh(v[0]))))
OPERATOR(TanhBackward, (T grad, T y, Out out), tanh_backward(grad, y, out))
OPERATOR(Maximum, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(at_least(v[0], v[1]))))
OPERATOR(Minimum, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(at_most(v[0], v[1]))))
OPERATOR(EqTensor, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(v[0] == v[1]), kCompares))
OPERATOR(NeTensor, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(v[0] != v[1]), kCompares))
OPERATOR(LtTensor, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(v[0] < v[1]), kCompares))
OPERATOR(LeTensor, (T x, T y, Out out), map(out, kUsual, {x, y}, EXACT(v[0] <= v[1]), kCompares))
OPERATOR(BitwiseNot, (T x, Out out), invert(x, out))
OPERATOR(BitwiseAndTensor, (T x, T y, Out out),
         map(out, kBits, {x, y}, EXACT(i64(v[0]) & i64(v[1]))))
OPERATOR(BitwiseOrTensor, (T x, T y, Out out),
         map(out, kBits, {x, y}, EXACT(i64(v[0]) | i64(v[1]))))
OPERATOR(BitwiseXorTensor, (T x, T y, Out out),
         map(out, kBits, {x, y}, EXACT(i64(v[0]) ^ i64(v[1]))))
OPERATOR(SWhere, (T mask, T x, T y, Out out),
         map(out, kUsual, {aside(mask), x, y}, EXACT(v[0] ? v[1] : v[2])))

}  // namespace fake
