#include <cfloat>
#include <cmath>

#include "aclnn/operator.h"
#include "ops/mask.h"

namespace fake {
namespace {

enum { kBandedMask, kFullMask, kTopLeft, kBottomRight, kBand };
constexpr i64 kTriangle = 2048;

// Huawei's package passes an empty array for none.
bool has_prefix(OptionalInts prefix) {
  return prefix.handle && !Integers(prefix).empty();
}

struct Settings {
  double scale, keep;
  i64 before, after, heads;
  const char* layout;
  i64 precise, sparse;
};

struct Attention : Settings {
  Attention(View query, View key, View value, View shift, View drops, View padding, View excluded,
            OptionalInts prefix, Settings settings)
      : Settings(settings), bias(shift), drop_mask(drops), mask(excluded) {
    EXPECT(heads >= 1 && heads <= 256, "there are %ld heads", heads);
    EXPECT(keep > 0 && keep <= 1, "the share to keep is %g", keep);
    EXPECT(precise >= 0 && precise <= 2, "there is no precision mode %ld", precise);
    EXPECT(!padding && !has_prefix(prefix) && sparse >= 0 && sparse <= kBand,
           "padding masks, prefixes and sparse modes above 4 are not supported");
    expect_types(kFloats & types(query.type), {query, key, value, bias});
    q = by_head(query, heads);
    i64 width = q.sizes[3];
    EXPECT(width >= 1 && width <= 768 && q.sizes[1] == heads,
           "the query does not have %ld heads of at most 768", heads);
    k = by_head(key, key.sizes[2] / width);
    v = by_head(value, k.sizes[1]);
    EXPECT(k.sizes[1] && heads % k.sizes[1] == 0, "the heads are no multiple of the key's");
    rows = q.sizes[2], columns = k.sizes[2];
    expect_shape({q.sizes[0], k.sizes[1], columns, width}, {k});
    expect_shape(k.sizes.part(0, 3) + Shape{std::min(v.sizes[3], width)}, {v});

    Shape scores = q.sizes.part(0, 3) + Shape{columns};
    if (bias) bias = bias.expand(scores);
    EXPECT(drop_mask || keep == 1, "dropout needs a mask");
    expect_types(types(kU8), {drop_mask});
    EXPECT(!drop_mask || drop_mask.count() * 8 >= scores.count(), "the dropout mask is too short");
    expect_types(types(kBool, kU8), {mask});
    EXPECT(mask || sparse < kTopLeft, "sparse mode %ld would be ignored without a mask", sparse);
    if (sparse >= kTopLeft) {
      expect_shape({kTriangle, kTriangle}, {mask});
    } else if (mask) {
      EXPECT((mask.rank() == 2 || mask.rank() == 4) && mask.sizes[-2] == rows &&
                 mask.sizes[-1] == columns,
             "the mask is not [Sq, Skv] or [B, N, Sq, Skv]");
      mask = mask.expand(scores);
    }
  }

  // As [B, N, S, D]. `count` is N, for the layouts that do not show it.
  View by_head(View x, i64 count) const {
    REQUIRE(layout, kNullArgument, "the layout is null");
    std::string order = layout;
    EXPECT(order == "BSH" || order == "SBH" || order == "BSND" || order == "BNSD",
           "there is no layout '%s'", layout);
    EXPECT(x.rank() == std::ssize(order), "a tensor of %d dimensions is not %s", x.rank(), layout);
    if (x.rank() == 3) {
      EXPECT(count > 0 && x.sizes[2] % count == 0, "the hidden size does not divide into heads");
      i64 width = x.sizes[2] / count;
      x.sizes = x.sizes.part(0, 2) + Shape{count, width};
      x.strides = x.strides.part(0, 2) + Shape{x.strides[2] * width, x.strides[2]};
    }
    return order == "BNSD" ? x : x.move_to_end(order[0] == 'S' ? 0 : 1).move_to_end(2);
  }

  // A tensor with the output's shape.
  View like_output(const View& x) const {
    if (!x) return x;
    expect_types(types(q.type), {x});
    expect_shape(q.sizes.part(0, 3) + Shape{v.sizes[3]}, {by_head(x, heads)});
    return by_head(x, heads);
  }

  void expect_statistics(const View& top, const View& total) const {
    expect_types(types(kF32), {top, total});
    expect_shape(q.sizes.part(0, 3) + Shape{8}, {top, total});
  }

  // `head` counts the query's heads through the batch.
  View slice(const View& x, i64 head) const {
    return x.narrow(0, head / heads, 1).narrow(1, head % heads / (heads / x.sizes[1]), 1);
  }

  void require_triangle() const {
    if (sparse < kTopLeft) return;
    i64 side = std::min(kTriangle, std::max(rows, columns));
    Integers corner = read_integers(mask.narrow(0, 0, side).narrow(1, 0, side));
    for (i64 i = 0; i < side * side; ++i) {
      REQUIRE(corner[i] == (i % side > i / side), kVectorCoreFault,
              "the causal mask is not set just above its diagonal");
    }
  }

  bool outside_band(i64 row, i64 column) const {
    if (!mask || sparse == kFullMask) return false;
    i64 ahead = column - row - (sparse >= kBottomRight ? columns - rows : 0);
    return sparse == kTopLeft || sparse == kBottomRight ? ahead > 0
                                                        : ahead > after || -ahead > before;
  }

  // An excluded score is the lowest float, so a row with nothing else attends to all alike.
  Reals scores(i64 head, const Reals& query, const Reals& key) const {
    i64 width = q.sizes[3];
    Reals values = bias ? read(slice(bias, head)) : Reals(rows * columns);
    Integers excluded =
        mask && sparse < kTopLeft ? read_integers(slice(mask, head)) : Integers(values.size());
    add_product({query.data(), rows, width, width}, {key.data(), width, columns, 1, width},
                values.data());
    for (i64 row = 0, i = 0; row < rows; ++row) {
      for (i64 column = 0; column < columns; ++column, ++i) {
        values[i] = excluded[i] || outside_band(row, column) ? -FLT_MAX : float(values[i] * scale);
      }
    }
    return values;
  }

  // Fills in the largest score and the sum of each row, unless they are given.
  Reals softmax(Reals values, Reals& tops, Reals& totals) const {
    bool given = !tops.empty() && !totals.empty();
    tops.resize(rows * 8);
    totals.resize(rows * 8);
    for (i64 row = 0; row < rows; ++row) {
      double* p = values.data() + row * columns;
      double top = given ? tops[row * 8] : -FLT_MAX, total = 0;
      for (i64 i = 0; !given && i < columns; ++i) top = p[i] > top ? p[i] : top;
      for (i64 i = 0; i < columns; ++i) total += p[i] = std::exp(p[i] - top);
      if (given) total = totals[row * 8];
      for (i64 i = 0; i < columns; ++i) p[i] = precise == 2 && top == -FLT_MAX ? 0 : p[i] / total;
      for (int i = 0; i < 8; ++i) tops[row * 8 + i] = top, totals[row * 8 + i] = total;
    }
    return values;
  }

  Reals dropped(Reals values, i64 head, const Integers& bits) const {
    for (size_t i = 0; keep < 1 && i < values.size(); ++i) {
      values[i] = is_kept(bits, first_bit + head * values.size() + i) ? values[i] / keep : 0;
    }
    return values;
  }

  View q, k, v, bias, drop_mask, mask;
  i64 rows, columns;
  i64 first_bit = 0;
};

Reals product(const Matrix& a, const Matrix& b) {
  Reals out(a.rows * b.columns);
  add_product(a, b, out.data());
  return out;
}

Matrix matrix(const Reals& values, i64 rows, i64 columns) {
  return {values.data(), rows, columns, columns};
}

Kernel attend(const Attention& a, View top, View total, View out) {
  a.expect_statistics(top, total);
  return [=, out = a.like_output(out)] {
    a.require_triangle();
    Integers bits = read_integers(a.drop_mask);
    for (i64 head = 0; head < a.q.sizes[0] * a.heads; ++head) {
      Reals tops, totals, value = read(a.slice(a.v, head));
      Reals scores = a.scores(head, read(a.slice(a.q, head)), read(a.slice(a.k, head)));
      Reals weights = a.dropped(a.softmax(scores, tops, totals), head, bits);
      write(a.slice(out, head),
            product(matrix(weights, a.rows, a.columns), matrix(value, a.columns, a.v.sizes[3])));
      write(a.slice(top, head), tops);
      write(a.slice(total, head), totals);
    }
  };
}

Kernel attend_backward(const Attention& a, View grad, View top, View total, View out, View dq,
                       View dk, View dv) {
  a.expect_statistics(top, total);
  dq = a.by_head(dq, a.heads), dk = a.by_head(dk, a.k.sizes[1]), dv = a.by_head(dv, a.k.sizes[1]);
  expect_alike({a.q, dq});
  expect_alike({a.k, dk});
  expect_alike({a.v, dv});
  return [=, grad = a.like_output(grad), out = a.like_output(out)] {
    a.require_triangle();
    Integers bits = read_integers(a.drop_mask);
    Reals key_grads(dk.count()), value_grads(dv.count());
    i64 rows = a.rows, columns = a.columns, width = a.q.sizes[3], value_width = a.v.sizes[3];
    for (i64 head = 0; head < a.q.sizes[0] * a.heads; ++head) {
      auto part = [&](const View& x) { return x ? read(a.slice(x, head)) : Reals(); };
      Reals query = part(a.q), key = part(a.k), value = part(a.v), g = part(grad), y = part(out),
            tops = part(top), totals = part(total);
      Reals p = a.softmax(a.scores(head, query, key), tops, totals),
            weights = a.dropped(p, head, bits);
      Matrix values = matrix(value, columns, value_width), grads = matrix(g, rows, value_width);
      if (!out) y = product(matrix(weights, rows, columns), values);
      Reals ds = a.dropped(product(grads, values.transposed()), head, bits);
      for (i64 row = 0; row < rows; ++row) {
        double shared = 0;
        for (i64 i = row * value_width; i < (row + 1) * value_width; ++i) shared += g[i] * y[i];
        for (i64 i = row * columns; i < (row + 1) * columns; ++i)
          ds[i] = p[i] * (ds[i] - shared) * a.scale;
      }
      i64 first = head / (a.heads / a.k.sizes[1]) * columns;
      write(a.slice(dq, head), product(matrix(ds, rows, columns), matrix(key, columns, width)));
      add_product(matrix(ds, rows, columns).transposed(), matrix(query, rows, width),
                  key_grads.data() + first * width);
      add_product(matrix(weights, rows, columns).transposed(), grads,
                  value_grads.data() + first * value_width);
    }
    write(dk, key_grads);
    write(dv, value_grads);
  };
}

// Packed sequences are so many batches of one. Their statistics and their bits for dropout lie one
// sequence after another, each head by head, unless the statistics are asked for token by token.
struct Packed {
  Packed(View query, View key, View value, View drops, View mask, Integers query_ends,
         Integers key_ends, Settings settings, const char* softmax_layout) {
    REQUIRE(settings.layout && softmax_layout, kNullArgument, "a required argument is null");
    by_token = std::string(softmax_layout) == "same_as_input";
    EXPECT(by_token || !*softmax_layout, "there is no softmax layout '%s'", softmax_layout);
    EXPECT(std::string(settings.layout) == "TND", "the layout is not TND");
    EXPECT(!mask || settings.sparse >= kTopLeft, "only the causal masks are supported");
    settings.layout = "BSND";
    rows = query_ends, columns = key_ends;
    EXPECT(!rows.empty() && rows.size() == columns.size(), "the lists of ends differ in length");
    EXPECT(rows.size() <= 2048, "there are %zu sequences", rows.size());
    i64 bits = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      Attention& a =
          parts.emplace_back(part(query, rows, i), part(key, columns, i), part(value, columns, i),
                             View{}, drops, View{}, mask, OptionalInts{}, settings);
      EXPECT(a.sparse != kBottomRight || a.rows <= a.columns, "a query would see no key");
      a.first_bit = bits;
      bits += a.heads * a.rows * a.columns;
    }
    EXPECT(!drops || drops.count() * 8 >= bits, "the dropout mask is too short");
  }

  static View part(const View& x, const Integers& ends, size_t i) {
    i64 start = i ? ends[i - 1] : 0;
    EXPECT(x.rank() == 3 && x.sizes[0] == ends.back() && start < ends[i] && ends[i] <= ends.back(),
           "the ends do not divide the tokens into sequences");
    return x.narrow(0, start, ends[i] - start).with_axis(0);
  }

  View statistics(View x, size_t i) const {
    const Attention& a = parts[i];
    EXPECT(x.is_contiguous(), "the statistics are not contiguous");
    expect_shape({rows.back(), a.heads, 8}, {x});
    x = part(x, rows, i);
    if (by_token) return a.by_head(x, a.heads);
    x.sizes = {1, a.heads, a.rows, 8};
    x.strides = {0, a.rows * 8, 8, 1};
    return x;
  }

  template <class Plan>
  Kernel each(Plan plan) const {
    std::vector<Kernel> kernels;
    for (size_t i = 0; i < parts.size(); ++i) kernels.push_back(plan(i));
    return [=] {
      for (const Kernel& kernel : kernels) kernel();
    };
  }

  Kernel forward(View top, View total, View out) const {
    return each([&](size_t i) {
      return attend(parts[i], statistics(top, i), statistics(total, i), part(out, rows, i));
    });
  }

  Kernel backward(View grad, View top, View total, View out, View dq, View dk, View dv) const {
    return each([&](size_t i) {
      return attend_backward(parts[i], part(grad, rows, i), statistics(top, i),
                             statistics(total, i), part(out, rows, i), part(dq, rows, i),
                             part(dk, columns, i), part(dv, columns, i));
    });
  }

  Integers rows, columns;
  bool by_token;
  std::vector<Attention> parts;
};

void expect_absent(OptionalT bias, OptionalT padding, OptionalInts prefix) {
  EXPECT(!bias.handle && !padding.handle && !has_prefix(prefix),
         "biases, padding masks and prefixes are not supported");
}

}  // namespace

#define SETTINGS                                                                                \
  double scale, double keep, i64 before, i64 after, i64 heads, const char *layout, i64 precise, \
      i64 sparse
#define ATTENTION                                        \
  Attention(q, k, v, bias, drops, padding, mask, prefix, \
            {scale, keep, before, after, heads, layout, precise, sparse})

// The softmax output and the gradient of the bias are checked for null, and never written.
OPERATOR(FlashAttentionScore,
         (T q, T k, T v, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          OptionalInts prefix, SETTINGS, Out top, Out total, Out softmax, Out out),
         void(View(softmax)), attend(ATTENTION, top, total, out))
OPERATOR(FlashAttentionScoreGrad,
         (T q, T k, T v, T grad, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          OptionalT top, OptionalT total, OptionalT softmax, OptionalT out, OptionalInts prefix,
          SETTINGS, Out dq, Out dk, Out dv, Out dbias),
         void(View(softmax)), void(View(dbias)),
         attend_backward(ATTENTION, grad, top, total, out, dq, dk, dv))

#define PACKED(softmax_layout)                       \
  Packed(q, k, v, drops, mask, query_ends, key_ends, \
         {scale, keep, before, after, heads, layout, precise, sparse}, softmax_layout)

OPERATOR(FlashAttentionVarLenScore,
         (T q, T k, T v, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          OptionalInts prefix, Ints query_ends, Ints key_ends, SETTINGS, Out top, Out total,
          Out softmax, Out out),
         void(View(softmax)), expect_absent(bias, padding, prefix),
         PACKED("").forward(top, total, out))
OPERATOR(FlashAttentionUnpaddingScoreGrad,
         (T q, T k, T v, T grad, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          T top, T total, OptionalT softmax, T out, OptionalInts prefix, Ints query_ends,
          Ints key_ends, SETTINGS, Out dq, Out dk, Out dv, Out dbias),
         void(View(softmax)), void(View(dbias)), expect_absent(bias, padding, prefix),
         PACKED("").backward(grad, top, total, out, dq, dk, dv))
OPERATOR(FlashAttentionVarLenScoreV4,
         (T q, T k, T v, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          OptionalInts prefix, Ints query_ends, Ints key_ends, SETTINGS, const char* softmax_layout,
          Out top, Out total, Out softmax, Out out),
         void(View(softmax)), expect_absent(bias, padding, prefix),
         PACKED(softmax_layout).forward(top, total, out))
OPERATOR(FlashAttentionUnpaddingScoreGradV4,
         (T q, T k, T v, T grad, OptionalT bias, OptionalT drops, OptionalT padding, OptionalT mask,
          T top, T total, OptionalT softmax, T out, OptionalInts prefix, Ints query_ends,
          Ints key_ends, SETTINGS, Out dq, Out dk, Out dv, Out dbias, const char* softmax_layout),
         void(View(softmax)), void(View(dbias)), expect_absent(bias, padding, prefix),
         PACKED(softmax_layout).backward(grad, top, total, out, dq, dk, dv))

}  // namespace fake
