#include <cfloat>
#include <cmath>

#include "aclnn/operator.h"
#include "core/device.h"

namespace fake {
namespace {

Reals read_for_cube(const View& x, int math) {
  Reals values = read(x);
  round_for_cube(x.type, math, values);
  return values;
}

struct Product {
  // Both have the given rank, or any from 1 to 6 for 0.
  Product(View left, View right, const View& out, int math, int rank)
      : a(left), b(right), math(math) {
    expect_types(kFloats, {a, b, out});
    EXPECT(math >= 0 && math <= 3, "there is no math type %d", math);
    EXPECT(!machine().is_first_generation || a.type != kF32 || math == 1 || math == 2,
           "this product cannot multiply fp32 with math type %d", math);
    for (int given : {a.rank(), b.rank()})
      EXPECT(rank ? given == rank : given >= 1 && given <= 6, "a factor has %d dimensions", given);
    Shape tail;
    a.rank() == 1 ? void(a = a.with_axis(0)) : tail.push(a.sizes[-2]);
    b.rank() == 1 ? void(b = b.with_axis(1)) : tail.push(b.sizes[-1]);
    m = a.sizes[-2], k = a.sizes[-1], n = b.sizes[-1];
    EXPECT(k == b.sizes[-2], "the inner sizes are %ld and %ld", k, b.sizes[-2]);
    batch = broadcast(a.sizes.part(0, a.rank() - 2), b.sizes.part(0, b.rank() - 2));
    expect_shape(batch + tail, {out});
    a = a.expand(batch + Shape{m, k});
    if (b.rank() > 2) {
      b = b.expand(batch + Shape{k, n});
    } else {
      m *= batch.count();
      batch = {};
    }
  }

  Reals compute() const {
    Reals left = read_for_cube(a, math), right = read_for_cube(b, math), out(batch.count() * m * n);
    for (i64 i = 0; i < batch.count(); ++i) {
      add_product({left.data() + i * m * k, m, k, k}, {right.data() + i * k * n, k, n, n},
                  out.data() + i * m * n);
    }
    return out;
  }

  View a, b;
  int math;
  Shape batch;
  i64 m, k, n;
};

Kernel matmul(View a, View b, View out, int math, int rank) {
  return [out, product = Product(a, b, out, math, rank)] { write(out, product.compute()); };
}

// What is within fp32's epsilon of 0 counts as 0.
double factor_of(const View& scalar) {
  return std::abs(scalar.number()) <= FLT_EPSILON ? 0 : scalar.number();
}

Kernel addmm(View bias, View a, View b, View beta, View alpha, View out, int math) {
  Product product(a, b, out, math, 2);
  expect_types(kFloats, {bias});
  return [=, bias = bias.expand(out.sizes), beta = factor_of(beta), alpha = factor_of(alpha)] {
    Reals values = product.compute(), offsets = read(bias);
    if (alpha != 1) round_to(out.type, values);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = alpha * values[i] + (beta ? beta * offsets[i] : 0);
    write(out, values);
  };
}

}  // namespace

OPERATOR(Mm, (T a, T b, Out out, int8_t math), matmul(a, b, out, math, 2))
OPERATOR(BatchMatMul, (T a, T b, Out out, int8_t math), matmul(a, b, out, math, 3))
OPERATOR(Matmul, (T a, T b, Out out, int8_t math), matmul(a, b, out, math, 0))
OPERATOR(Addmm, (T bias, T a, T b, S beta, S alpha, Out out, int8_t math),
         addmm(bias, a, b, beta, alpha, out, math))

}  // namespace fake
