#include "aclnn/operator.h"

namespace fake {
namespace {

void expect_rotary(const View& x, const View& cos, const View& sin, i64 mode) {
  EXPECT(x.rank() == 4 && cos.rank() == 4, "a tensor does not have 4 dimensions");
  EXPECT(x.sizes[-1] % 2 == 0 && x.sizes[-1] < 896 && cos.sizes[-1] == x.sizes[-1],
         "the last dimension is odd, too large or not the same everywhere");
  EXPECT(mode == 0 || mode == 1, "there is no mode %ld", mode);
  expect_alike({cos, sin});
  expect_types(types(cos.type), {x});
  cos.expand(x.sizes);
}

// Turns each pair (a, b) into (-b, a).
Reals quarter_turn(Reals values, i64 width, bool interleaved) {
  for (size_t row = 0; row < values.size(); row += width) {
    for (i64 i = 0; i < width / 2; ++i) {
      double* a = &values[row + (interleaved ? 2 * i : i)];
      double* b = a + (interleaved ? 1 : width / 2);
      *b = -*b;
      std::swap(*a, *b);
    }
  }
  return values;
}

Reals times(Reals a, const Reals& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] *= b[i];
  return a;
}

Reals plus(Reals a, double sign, const Reals& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += sign * b[i];
  return a;
}

Kernel rotary(View x, View cos, View sin, i64 mode, View out) {
  expect_rotary(x, cos, sin, mode);
  expect_alike({x, out});
  return [=] {
    Reals values = read(x), turned = quarter_turn(values, x.sizes[-1], mode);
    write(out, plus(times(values, read(cos.expand(x.sizes))), 1,
                    times(turned, read(sin.expand(x.sizes)))));
  };
}

Kernel rotary_backward(View grad, View cos, View sin, View x, i64 mode, View dx, View dcos,
                       View dsin) {
  expect_rotary(grad, cos, sin, mode);
  expect_alike({grad, x, dx});
  REQUIRE(!x || (dcos && dsin), kNullArgument, "a required argument is null");
  if (x) expect_alike({cos, dcos, dsin});
  return [=, shape = grad.sizes] {
    Reals g = read(grad), turned = quarter_turn(times(g, read(sin.expand(shape))), shape[-1], mode);
    if (x) {
      write(dcos, sum_to(times(g, read(x)), shape, cos.sizes));
      write(dsin, sum_to(times(g, quarter_turn(read(x), shape[-1], mode)), shape, cos.sizes));
    }
    write(dx, plus(times(g, read(cos.expand(shape))), -1, turned));
  };
}

}  // namespace

OPERATOR(RotaryPositionEmbedding, (T x, T cos, T sin, i64 mode, Out out),
         rotary(x, cos, sin, mode, out))
OPERATOR(RotaryPositionEmbeddingGrad,
         (T grad, T cos, T sin, OptionalT x, i64 mode, Out dx, OptionalOut dcos, OptionalOut dsin),
         rotary_backward(grad, cos, sin, x, mode, dx, dcos, dsin))

}  // namespace fake
