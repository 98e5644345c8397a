#include <cmath>
#include <cstring>

#include "aclnn/operator.h"

namespace fake {
namespace {

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

double silu_slope(double x) {
  double s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

// GELU is x times one of these two.
double normal_cdf(double x) {
  return std::erfc(-x * M_SQRT1_2) / 2;
}

double tanh_cdf(double x) {
  return sigmoid(2 * std::sqrt(M_2_PI) * (x + 0.044715 * x * x * x));
}

double gelu_slope(double x) {
  return normal_cdf(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI);
}

double tanh_gelu_slope(double x) {
  double s = tanh_cdf(x);
  return s + x * s * (1 - s) * 2 * std::sqrt(M_2_PI) * (1 + 3 * 0.044715 * x * x);
}

Kernel activate(View x, View out, Formula formula) {
  expect_alike({x, out});
  return map(out, kFloats, {x}, formula);
}

Kernel gelu(View x, i64 approximate, View out) {
  EXPECT(approximate == 0 || approximate == 1, "there is no approximation %ld", approximate);
  if (approximate) return activate(x, out, REAL(v[0] * tanh_cdf(v[0])));
  return activate(x, out, REAL(v[0] * normal_cdf(v[0])));
}

Kernel gelu_backward(View grad, View x, const char* approximate, View out) {
  REQUIRE(approximate, kNullArgument, "the approximation is null");
  if (!strcmp(approximate, "tanh"))
    return map(out, kFloats, {grad, x}, REAL(v[0] * tanh_gelu_slope(v[1])));
  EXPECT(!strcmp(approximate, "none"), "there is no approximation '%s'", approximate);
  return map(out, kFloats, {grad, x}, REAL(v[0] * gelu_slope(v[1])));
}

Kernel silu_backward(View grad, View x, View out) {
  if (!is_950()) expect_shape(out.sizes, {grad, x});
  return map(out, kFloats, {grad, x}, REAL(v[0] * silu_slope(v[1])));
}

View half_of(const View& x, i64 dim, int which) {
  int axis = x.axis(dim);
  EXPECT(x.rank() && x.sizes[axis] % 2 == 0, "the dimension to split is not of even size");
  return x.narrow(axis, which * x.sizes[axis] / 2, x.sizes[axis] / 2);
}

Kernel swiglu(View x, i64 dim, View out) {
  EXPECT(out.is_contiguous(), "the output is not contiguous");
  expect_alike({half_of(x, dim, 0), out});
  return map(out, kFloats, {half_of(x, dim, 0), half_of(x, dim, 1)},
             REAL(v[0] * sigmoid(v[0]) * v[1]));
}

Kernel swiglu_backward(View grad, View x, i64 dim, View out) {
  View gate = half_of(x, dim, 0), value = half_of(x, dim, 1);
  expect_alike({x, out});
  expect_alike({gate, grad});
  return [first = map(half_of(out, dim, 0), kFloats, {grad, gate, value},
                      REAL(v[0] * silu_slope(v[1]) * v[2])),
          second =
              map(half_of(out, dim, 1), kFloats, {grad, gate}, REAL(v[0] * v[1] * sigmoid(v[1])))] {
    first();
    second();
  };
}

Kernel softmax(View x, i64 dim, View out, bool logarithm) {
  expect_types(kFloats | types(kF64), {x, out});
  expect_shape(x.sizes, {out});
  return [logarithm, x = x.move_to_end(x.axis(dim)), out = out.move_to_end(x.axis(dim))] {
    Reals values = read(x);
    i64 width = x.sizes[-1];
    for (double* row = values.data(); row < values.data() + values.size(); row += width) {
      double top = -HUGE_VAL, total = 0;
      for (i64 i = 0; i < width; ++i) top = row[i] > top ? row[i] : top;
      for (i64 i = 0; i < width; ++i) total += std::exp(row[i] -= top);
      total = std::log(total);
      for (i64 i = 0; i < width; ++i)
        row[i] = logarithm ? row[i] - total : std::exp(row[i] - total);
    }
    write(out, values);
  };
}

Kernel softmax_backward(View grad, View y, i64 dim, View out, bool logarithm) {
  expect_types(kFloats, {grad, y, out});
  expect_shape(y.sizes, {grad, out});
  return [=, axis = y.axis(dim)] {
    Reals g = read(grad.move_to_end(axis)), p = read(y.move_to_end(axis));
    size_t width = y.move_to_end(axis).sizes[-1];
    for (size_t row = 0; row < g.size(); row += width) {
      double total = 0;
      for (size_t i = row; i < row + width; ++i) total += logarithm ? g[i] : g[i] * p[i];
      for (size_t i = row; i < row + width; ++i)
        g[i] = logarithm ? g[i] - std::exp(p[i]) * total : p[i] * (g[i] - total);
    }
    write(out.move_to_end(axis), g);
  };
}

}  // namespace

OPERATOR(Sigmoid, (T x, Out out), activate(x, out, REAL(sigmoid(v[0]))))
OPERATOR(Silu, (T x, Out out), activate(x, out, REAL(v[0] * sigmoid(v[0]))))
OPERATOR(SiluBackward, (T grad, T x, Out out), silu_backward(grad, x, out))
// The first GELU has no choice of form, and uses the tanh one.
OPERATOR(Gelu, (T x, Out out), gelu(x, 1, out))
OPERATOR(GeluBackward, (T grad, T x, Out out), gelu_backward(grad, x, "tanh", out))
OPERATOR(GeluV2, (T x, i64 approximate, Out out), gelu(x, approximate, out))
OPERATOR(GeluBackwardV2, (T grad, T x, const char* approximate, Out out),
         gelu_backward(grad, x, approximate, out))
OPERATOR(SwiGlu, (T x, i64 dim, Out out), swiglu(x, dim, out))
OPERATOR(SwiGluGrad, (T grad, T x, i64 dim, Out out), swiglu_backward(grad, x, dim, out))
OPERATOR(Softmax, (T x, i64 dim, Out out), softmax(x, dim, out, false))
OPERATOR(LogSoftmax, (T x, i64 dim, Out out), softmax(x, dim, out, true))
OPERATOR(SoftmaxBackward, (T grad, T y, i64 dim, Out out),
         softmax_backward(grad, y, dim, out, false))
OPERATOR(LogSoftmaxBackward, (T grad, T y, i64 dim, Out out),
         softmax_backward(grad, y, dim, out, true))

}  // namespace fake
