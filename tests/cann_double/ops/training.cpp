// Embeddings, the loss and the optimizer.
#include <cmath>

#include "aclnn/operator.h"
#include "ops/indices.h"

namespace fake {
namespace {

void require_index(i64 index, i64 limit) {
  REQUIRE(index >= 0 && index < limit, kVectorCoreFault, "the index %ld is not below %ld", index,
          limit);
}

Kernel embedding(View weight, View indices, View out) {
  EXPECT(weight.rank() == 2, "the weight is not a matrix");
  expect_types(kIndices, {indices});
  expect_types(types(weight.type), {out});
  expect_shape(indices.sizes + Shape{weight.sizes[1]}, {out});
  return [=] {
    Integers rows = read_integers(indices);
    i64 width = weight.sizes[1] * size_of(weight.type);
    std::string bytes(rows.size() * width, 0);
    for (size_t i = 0; i < rows.size(); ++i) {
      require_index(rows[i], weight.sizes[0]);
      read_bytes(weight.narrow(0, rows[i], 1), &bytes[i * width]);
    }
    write_bytes(out, bytes.data());
  };
}

Kernel embedding_backward(View grad, View indices, i64 count, i64 padding, bool by_frequency,
                          View out) {
  EXPECT(grad.rank() && grad.sizes.part(0, grad.rank() - 1).count() == indices.count(),
         "the gradient does not have a row for each index");
  expect_types(kIndices, {indices});
  expect_types(kFloats & types(grad.type), {grad, out});
  i64 width = grad.sizes[-1];
  expect_shape({count, width}, {out});
  return [=] {
    Integers rows = read_integers(indices), uses(count);
    Reals g = read(grad), sums(out.count());
    for (i64& row : rows) ++uses[row = unchecked_index(row, count)];
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] == padding) continue;
      for (i64 j = 0; j < width; ++j)
        sums[rows[i] * width + j] += g[i * width + j] / (by_frequency ? uses[rows[i]] : 1);
    }
    write(out, sums);
  };
}

enum { kEach, kMean, kSum };

// `loss` is the result, or its gradient.
void expect_loss(const View& x, const View& target, const View& weight, i64 reduction,
                 const View& loss, const View& total) {
  EXPECT(x.rank() == 1 || x.rank() == 2, "the input has %d dimensions", x.rank());
  EXPECT(reduction >= kEach && reduction <= kSum, "there is no reduction %ld", reduction);
  expect_types(kFloats, {x, loss, total});
  expect_types(types(x.type), {weight});
  expect_types(kIndices | types(kU8), {target});
  expect_shape(x.sizes.part(0, x.rank() - 1), {target});
  expect_shape({x.sizes[-1]}, {weight});
  EXPECT(loss.rank() <= 1 && loss.count() == (reduction == kEach ? target.count() : 1) &&
             total.count() == 1,
         "the loss or the total weight has the wrong shape");
}

Kernel nll_loss(View x, View target, View weight, i64 reduction, i64 ignored, View out,
                View total_weight) {
  expect_loss(x, target, weight, reduction, out, total_weight);
  return [=] {
    Integers labels = read_integers(target);
    Reals w = read(weight), losses(labels.size());
    double total = 0, weights = 0;
    for (size_t i = 0; i < labels.size(); ++i) {
      if (labels[i] == ignored) continue;
      labels[i] = unchecked_index(labels[i], w.size());
      View row = x.rank() == 2 ? x.narrow(0, i, 1) : x;
      total += losses[i] = -w[labels[i]] * row.narrow(-1, labels[i], 1).number();
      weights += w[labels[i]];
    }
    // As in the vendor's, the total weight is left unwritten without a reduction.
    if (reduction == kEach) return write(out, losses);
    // One of the vendor's kernels gives NaN for the mean of nothing, and another 0.
    write(out, Reals{reduction != kMean ? total : weights ? total / weights : 0});
    write(total_weight, Reals{weights});
  };
}

Kernel nll_loss_backward(View grad, View x, View target, View weight, i64 reduction, i64 ignored,
                         View total_weight, View out) {
  expect_loss(x, target, weight, reduction, grad, total_weight);
  expect_alike({x, out});
  return [=] {
    Integers labels = read_integers(target);
    Reals w = read(weight), g = read(grad), values(x.count());
    double divisor = reduction == kMean ? total_weight.number() : 1;
    for (size_t i = 0; i < labels.size(); ++i) {
      if (labels[i] == ignored) continue;
      labels[i] = unchecked_index(labels[i], w.size());
      values[i * w.size() + labels[i]] = -w[labels[i]] * g[reduction == kEach ? i : 0] / divisor;
    }
    write(out, values);
  };
}

struct AdamSettings {
  double rate, beta1, beta2, decay, eps;
  bool amsgrad, maximize;
};

Kernel adamw(View parameter, View first, View second, View peak, View grad, View step,
             AdamSettings with) {
  REQUIRE(peak || !with.amsgrad, kNullArgument, "amsgrad needs the largest second moment");
  expect_alike({parameter, first, second, peak, grad});
  expect_types(types(kI64, kF32), {step});
  EXPECT(step.count() == 1, "the step is not one element");
  return [=] {
    Reals p = read(parameter), m = read(first), v = read(second), top = read(peak), g = read(grad);
    double count = step.number() + 1;
    double rate = with.rate / (1 - std::pow(with.beta1, count)),
           correction = 1 - std::pow(with.beta2, count);
    for (size_t i = 0; i < p.size(); ++i) {
      m[i] = with.beta1 * m[i] + (1 - with.beta1) * (with.maximize ? -g[i] : g[i]);
      v[i] = with.beta2 * v[i] + (1 - with.beta2) * g[i] * g[i];
      if (with.amsgrad && !(top[i] > v[i])) top[i] = v[i];
      p[i] = p[i] * (1 - with.rate * with.decay) -
             rate * m[i] / (std::sqrt((with.amsgrad ? top[i] : v[i]) / correction) + with.eps);
    }
    write(parameter, p);
    write(first, m);
    write(second, v);
    write(peak, top);
  };
}

}  // namespace

OPERATOR(Embedding, (T weight, T indices, Out out), embedding(weight, indices, out))
OPERATOR(EmbeddingDenseBackward,
         (T grad, T indices, u64 rows, u64 padding, bool by_frequency, Out out),
         embedding_backward(grad, indices, rows, padding, by_frequency, out))
OPERATOR(NLLLoss, (T x, T target, T weight, i64 reduction, i64 ignored, Out out, Out total),
         nll_loss(x, target, weight, reduction, ignored, out, total))
OPERATOR(NLLLossBackward,
         (T grad, T x, T target, T weight, i64 reduction, i64 ignored, T total, Out out),
         nll_loss_backward(grad, x, target, weight, reduction, ignored, total, out))
OPERATOR(ApplyAdamWV2,
         (Out parameter, Out first, Out second, OptionalOut peak, T grad, T step, float rate,
          float beta1, float beta2, float decay, float eps, bool amsgrad, bool maximize),
         adamw(parameter, first, second, peak, grad, step,
               {rate, beta1, beta2, decay, eps, amsgrad, maximize}))

}  // namespace fake
