#include <cmath>

#include "aclnn/operator.h"
#include "ops/draws.h"
#include "ops/mask.h"

namespace fake {
namespace {

Kernel normal(View x, double mean, double deviation, u64 seed, u64 offset) {
  expect_types(kUsual, {x});
  EXPECT(deviation >= 0, "the deviation is negative");
  EXPECT(offset % 4 == 0 || !is_950(), "the offset is not a multiple of 4");
  return [=, draws = Draws(seed, offset)] {
    Reals values(x.count());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = mean + deviation * std::sqrt(-2 * std::log(1 - draws[2 * i])) *
                             std::cos(2 * M_PI * draws[2 * i + 1]);
    }
    write(x, values);
  };
}

Kernel uniform(View x, double from, double to, Draws draws) {
  expect_types(kUsual, {x});
  EXPECT(from <= to, "the range is empty");
  return [=] {
    Reals values(x.count());
    for (size_t i = 0; i < values.size(); ++i) values[i] = from + (to - from) * draws[i];
    round_to(x.type, values);
    for (double& value : values) value = value >= to ? from : value;
    write(x, values);
  };
}

void expect_probability(double p) {
  EXPECT(p >= 0 && p <= 1, "%g is no probability", p);
}

Kernel make_mask(Shape shape, double p, Draws draws, View mask) {
  expect_probability(p);
  expect_mask(mask, shape.count());
  return [=] {
    Integers bytes(mask.count());
    for (size_t i = 0; i < bytes.size() * 8; ++i) bytes[i / 8] |= (draws[i] >= p) << i % 8;
    write(mask, bytes);
  };
}

Kernel apply_mask(View x, View mask, double scale, View out) {
  expect_alike({x, out});
  expect_mask(mask, x.count());
  return [=] {
    Reals values = read(x);
    Integers bytes = read_integers(mask);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = is_kept(bytes, i) ? values[i] * scale : 0;
    write(out, values);
  };
}

Kernel drop(View x, View mask, double p, View out) {
  expect_probability(p);
  Kernel masked = apply_mask(x, mask, 1 / (1 - p), out);
  if (p > 0 && p < 1) return masked;
  return [=] { write(out, p == 0 ? read(x) : Reals(x.count())); };
}

Kernel dropout(View x, double p, bool train, Draws draws, View out, View mask) {
  EXPECT(x.count(), "the input is empty");
  return [=, make = make_mask(x.sizes, p, draws, mask), apply = drop(x, mask, train ? p : 0, out)] {
    if (train && p > 0 && p < 1) make();
    apply();
  };
}

}  // namespace

OPERATOR(InplaceNormal, (Out x, float mean, float deviation, u64 seed, u64 offset),
         normal(x, mean, deviation, seed, offset))
OPERATOR(InplaceUniform, (Out x, double from, double to, u64 seed, u64 offset),
         uniform(x, from, to, {seed, offset}))
OPERATOR(Dropout, (T x, double p, bool train, i64 seed, i64 offset, Out out, Out mask),
         dropout(x, p, train, Draws(seed, offset), out, mask))
OPERATOR(DropoutBackward, (T grad, T mask, double scale, Out out),
         apply_mask(grad, mask, scale, out))
OPERATOR(DropoutGenMask, (Ints shape, double p, u64 seed, u64 offset, Out mask),
         make_mask(shape, p, {seed, offset}, mask))
OPERATOR(DropoutGenMaskV2, (Ints shape, double p, u64 seed, u64 offset, Type, Out mask),
         make_mask(shape, p, {seed, offset}, mask))
OPERATOR(DropoutDoMask, (T x, T mask, double p, Out out), drop(x, mask, p, out))

}  // namespace fake
