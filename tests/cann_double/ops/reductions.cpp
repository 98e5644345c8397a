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

// The first NaN wins, or else the first of the best.
template <class Number>
std::vector<Number> best(const std::vector<Number>& values, i64 groups, bool largest, bool place) {
  std::vector<Number> found(groups);
  for (i64 group = 0, length = values.size() / groups; group < groups; ++group) {
    const Number *row = &values[group * length], *top = row;
    for (const Number* it = row; it < row + length && *top == *top; ++it) {
      if (*it != *it || (largest ? *it > *top : *it < *top)) top = it;
    }
    found[group] = place ? top - row : *top;
  }
  return found;
}

Kernel extreme(View x, Shape dims, bool keep, View out, Types allowed, bool largest,
               bool place = false) {
  EXPECT(x.count(), "the input is empty");
  expect_types(allowed, {x});
  expect_types(place ? kIndices : types(x.type), {out});
  x = grouped(x, dims, keep, out);
  return [=] {
    is_float(x.type) ? write(out, best(read(x), out.count(), largest, place))
                     : write(out, best(read_integers(x), out.count(), largest, place));
  };
}

Kernel truth(View x, Shape dims, bool keep, View out, bool of_all) {
  expect_types(kUsual, {x});
  expect_types(types(kBool, kU8), {out});
  x = grouped(x, dims, keep, out);
  return [=] {
    write(out, fold(read(x), out.count(), double(of_all), [=](double total, double value) {
            return of_all ? total && value : total || value;
          }));
  };
}

Kernel running_sum(View x, i64 dim, Type type, View out) {
  expect_types(kUsual, {x});
  expect_types(kNumbers & types(type), {out});
  expect_shape(x.sizes, {out});
  return [x = x.move_to_end(x.axis(dim)), out = out.move_to_end(x.axis(dim))] {
    auto run = [&](auto values) {
      round_to(out.type, values);
      for (size_t i = 0; i < values.size(); ++i) values[i] += i % x.sizes[-1] ? values[i - 1] : 0;
      write(out, values);
    };
    is_float(x.type) || is_float(out.type) ? run(read(x)) : run(read_integers(x));
  };
}

}  // namespace

OPERATOR(Amax, (T x, Ints dims, bool keep, Out out), extreme(x, dims, keep, out, kUsual, true))
OPERATOR(Amin, (T x, Ints dims, bool keep, Out out), extreme(x, dims, keep, out, kUsual, false))
OPERATOR(Any, (T x, Ints dims, bool keep, Out out), truth(x, dims, keep, out, false))
OPERATOR(All, (T x, Ints dims, bool keep, Out out), truth(x, dims, keep, out, true))
OPERATOR(ArgMax, (T x, i64 dim, bool keep, Out out),
         extreme(x, {dim}, keep, out, kNumbers, true, true))
OPERATOR(Cumsum, (T x, i64 dim, Type type, Out out), running_sum(x, dim, type, out))
OPERATOR(ReduceSum, (T x, Ints dims, bool keep, Type type, Out out),
         sum(x, dims, keep, type, out, false))
OPERATOR(Mean, (T x, Ints dims, bool keep, Type type, Out out), sum(x, dims, keep, type, out, true))
OPERATOR(Norm, (T x, S order, Ints dims, bool keep, Out out), norm(x, order, dims, keep, out))
OPERATOR(LinalgVectorNorm, (T x, S order, Ints dims, bool keep, Type type, Out out),
         vector_norm(x, order, dims, keep, type, out))

}  // namespace fake
