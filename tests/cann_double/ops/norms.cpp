// Layer norm, and RMS norm, which is the same without a mean.
#include <cmath>

#include "aclnn/operator.h"

namespace fake {
namespace {

// Gives the shape of the statistics: that of `x`, with 1 for each normalised dimension.
Shape expect_normalised(const View& x, const Shape& shape, std::initializer_list<View> parameters) {
  int leading = x.rank() - shape.rank;
  EXPECT(shape.rank && leading >= 0 && x.sizes.part(leading, x.rank()) == shape,
         "the normalised shape is not the end of the input's");
  expect_shape(shape, parameters);
  expect_types(types(x.type, kF32), parameters);
  Shape statistics = x.sizes;
  for (int i = leading; i < x.rank(); ++i) statistics[i] = 1;
  return statistics;
}

Kernel normalise(View x, Shape shape, View weight, View bias, double eps, View out, View mean,
                 View rstd, bool centres) {
  expect_alike({x, out});
  Shape statistics = expect_normalised(x, shape, {weight, bias});
  expect_shape(statistics, {mean, rstd});
  expect_types(centres ? types(x.type, kF32) : types(kF32), {mean, rstd});
  return [=, width = shape.count()] {
    Reals values = read(x), w = read(weight), b = read(bias), means(statistics.count()),
          scales = means;
    w.resize(width, 1);
    b.resize(width);
    for (size_t row = 0; row < means.size(); ++row) {
      double* v = values.data() + row * width;
      double centre = 0, squares = 0;
      for (i64 i = 0; centres && i < width; ++i) centre += v[i] / width;
      for (i64 i = 0; i < width; ++i) squares += (v[i] - centre) * (v[i] - centre);
      means[row] = centre;
      scales[row] = 1 / std::sqrt(squares / width + eps);
      for (i64 i = 0; i < width; ++i) v[i] = (v[i] - centre) * scales[row] * w[i] + b[i];
    }
    write(out, values);
    write(mean, means);
    write(rstd, scales);
  };
}

Kernel normalise_backward(View grad, View x, Shape shape, View mean, View rstd, View weight,
                          View dx, View dweight, View dbias) {
  expect_alike({x, grad, dx});
  Shape statistics = expect_normalised(x, shape, {weight, dweight, dbias});
  expect_shape(statistics, {mean, rstd});
  expect_types(types(x.type, kF32), {mean, rstd});
  return [=, width = shape.count()] {
    Reals grads = read(grad), values = read(x), means = read(mean), scales = read(rstd),
          w = read(weight), dw(width), db(width);
    w.resize(width, 1);
    means.resize(scales.size());
    for (size_t row = 0; row < scales.size(); ++row) {
      double *v = values.data() + row * width, *g = grads.data() + row * width;
      double shift = 0, stretch = 0;
      for (i64 i = 0; i < width; ++i) {
        v[i] = (v[i] - means[row]) * scales[row];
        dw[i] += g[i] * v[i];
        db[i] += g[i];
        g[i] *= w[i];
        shift += g[i];
        stretch += g[i] * v[i];
      }
      if (!mean) shift = 0;
      for (i64 i = 0; i < width; ++i)
        g[i] = scales[row] * (g[i] - (shift + v[i] * stretch) / width);
    }
    write(dx, grads);
    write(dweight, dw);
    write(dbias, db);
  };
}

// An output that the mask leaves out is not looked at.
View wanted(const Shape& mask, int which, Out out) {
  EXPECT(mask.rank == 3, "the mask has %d entries", mask.rank);
  return mask[which] ? out : View{};
}

Kernel rms_backward(View grad, View x, View rstd, View gamma, View dx, View dgamma) {
  EXPECT(x.rank() >= 2, "the input has fewer than 2 dimensions");
  expect_types(types(kF32), {rstd, dgamma});
  return normalise_backward(grad, x, gamma.sizes, {}, rstd, gamma, dx, dgamma, {});
}

}  // namespace

OPERATOR(LayerNorm,
         (T x, Ints shape, OptionalT weight, OptionalT bias, double eps, Out out, OptionalOut mean,
          OptionalOut rstd),
         normalise(x, shape, weight, bias, eps, out, mean, rstd, true))
OPERATOR(LayerNormBackward,
         (T grad, T x, Ints shape, T mean, T rstd, OptionalT weight, OptionalT bias, Bools mask,
          Out dx, Out dweight, Out dbias),
         expect_shape(shape, {bias}),
         normalise_backward(grad, x, shape, mean, rstd, weight, wanted(mask, 0, dx),
                            wanted(mask, 1, dweight), wanted(mask, 2, dbias)))
OPERATOR(RmsNorm, (T x, T gamma, double eps, Out out, Out rstd),
         normalise(x, View(gamma).sizes, gamma, {}, eps, out, {}, rstd, false))
OPERATOR(RmsNormGrad, (T grad, T x, T rstd, T gamma, Out dx, Out dgamma),
         rms_backward(grad, x, rstd, gamma, dx, dgamma))

}  // namespace fake
