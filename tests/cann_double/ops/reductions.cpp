#include <cmath>

#include "aclnn/operator.h"

namespace fake {
namespace {

// Reordered so that each output has one run of inputs. No dimensions means all of them.
View grouped(View x, const Shape& dims, bool keep, const View& out) {
  bool reduced[8] = {};
  for (int i = 0; i < dims.rank; ++i) {
    EXPECT(!reduced[x.axis(dims[i])], "dimension %ld is given twice", dims[i]);
    reduced[x.axis(dims[i])] = true;
  }
  Shape shape;
  View result = x;
  for (int i = 0, moved = 0; i < x.rank(); ++i) {
    bool goes = reduced[i] || !dims.rank;
    if (goes) result = result.move_to_end(i - moved++);
    if (!goes || keep) shape.push(goes ? 1 : x.sizes[i]);
  }
  expect_shape(shape, {out});
  return result;
}

template <class Number, class Step>
std::vector<Number> fold(const std::vector<Number>& values, i64 groups, Number start, Step step) {
  std::vector<Number> totals(groups, start);
  i64 length = groups ? values.size() / groups : 0;
  for (i64 group = 0; group < groups; ++group) {
    for (i64 i = 0; i < length; ++i)
      totals[group] = step(totals[group], values[group * length + i]);
  }
  return totals;
}

Kernel sum(View x, Shape dims, bool keep, Type type, View out, bool mean) {
  EXPECT(type == out.type, "the output is not of the type asked for");
  expect_types(mean ? kNumbers : kUsual, {x, out});
  x = grouped(x, dims, keep, out);
  return [=] {
    if (!mean && !is_float(type) && !is_float(x.type)) {
      Integers values = read_integers(x);
      round_to(type, values);
      return write(out, fold(values, out.count(), i64{0}, std::plus{}));
    }
    Reals values = read(x);
    if (x.type != type) round_to(type, values);
    Reals totals = fold(values, out.count(), 0.0, std::plus{});
    for (double& total : totals) total /= mean ? x.count() / out.count() : 1;
    write(out, totals);
  };
}

Kernel norm(View x, View order, Shape dims, bool keep, View out) {
  expect_types(kFloats, {x, out});
  x = grouped(x, dims, keep, out);
  return [=, p = order.number()] {
    Reals totals = fold(
        read(x), out.count(), p == -HUGE_VAL ? HUGE_VAL : 0.0, [p](double total, double value) {
          value = std::abs(value);
          if (std::isinf(p))
            return std::isnan(value) || (p > 0 ? value > total : value < total) ? value : total;
          return total + (p == 2 ? value * value : p == 0 ? value != 0 : std::pow(value, p));
        });
    for (double& total : totals) total = p == 0 || std::isinf(p) ? total : std::pow(total, 1 / p);
    write(out, totals);
  };
}

Kernel vector_norm(View x, View order, Shape dims, bool keep, Type type, View out) {
  EXPECT(type == out.type, "the output is not of the type asked for");
  expect_types(types(x.type, kF32), {out});
  return norm(x, order, dims, keep, out);
}

}  // namespace

OPERATOR(ReduceSum, (T x, Ints dims, bool keep, Type type, Out out),
         sum(x, dims, keep, type, out, false))
OPERATOR(Mean, (T x, Ints dims, bool keep, Type type, Out out), sum(x, dims, keep, type, out, true))
OPERATOR(Norm, (T x, S order, Ints dims, bool keep, Out out), norm(x, order, dims, keep, out))
OPERATOR(LinalgVectorNorm, (T x, S order, Ints dims, bool keep, Type type, Out out),
         vector_norm(x, order, dims, keep, type, out))

}  // namespace fake
