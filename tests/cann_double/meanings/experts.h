// Mixtures of experts: sorting tokens by expert, and products in groups.
#pragma once

#include "meanings/evaluate.h"

namespace fake::meanings {

// Where each group of `rows` starts, and where the last ends. Type 0 gives ends, and 1 counts.
inline Integers group_bounds(const Tensor& list, i64 type, i64 rows) {
  Tensor ends = type ? list.cumsum(0) : list;
  Integers bounds{0};
  for (i64 i = 0; i < ends.numel(); ++i) {
    i64 end = ends[i].item<i64>();
    REQUIRE(end >= bounds.back() && end <= rows, kVectorCoreFault,
            "group %ld is from %ld to %ld of %ld rows", i, bounds.back(), end, rows);
    bounds.push_back(end);
  }
  return bounds;
}

// Type 0 groups the rows of x, and type 2 the axis that is summed. Rows after the last group are
// left as they are, and so is everything if x is empty.
inline Tensors multiply_groups(const Tensor& x, const Tensors& weights, const Tensors& biases,
                               const Tensor& list, i64 group_type, i64 list_type, Tensor out) {
  if (!x.numel()) return {};
  Integers bounds = group_bounds(list, list_type, x.size(group_type ? 1 : 0));
  auto member = [](const Tensors& all, i64 i) { return all.size() > 1 ? all.at(i) : all[0][i]; };
  for (i64 i = 0; i < list.numel(); ++i) {
    auto part = [&](const Tensor& whole, i64 dim) {
      return whole.slice(dim, bounds[i], bounds[i + 1]);
    };
    Tensor to = group_type ? out[i] : part(out, 0);
    Tensor product = group_type ? at::mm(part(x, 1), part(weights[0], 0))
                                : at::mm(part(x, 0), member(weights, i));
    EXPECT(to.sizes() == product.sizes(), "out does not have the shape of the products");
    to.copy_(biases.empty() ? product : product + member(biases, i));
  }
  return {out};
}

inline Tensor stable_order(const Tensor& keys) {
  return at::argsort(keys, true, -1, false);
}

// A count of 0 keeps all rows, and a negative one counts from the end.
inline Results permute_tokens_by(const Tensor& tokens, const Tensor& experts, i64 count) {
  Tensor order = stable_order(within(experts.flatten(), (1 << 24) - 1));
  Tensor sources = at::floor_divide(order, experts.dim() == 2 ? experts.size(1) : 1);
  return {tokens.index_select(0, count ? sources.slice(0, 0, count) : sources), order.argsort()};
}

// A place beyond the rows is that of a token that was dropped, and gives zeros.
inline Tensor rows_at(const Tensor& rows, const Tensor& places) {
  return at::constant_pad_nd(rows, {0, 0, 0, 1})
      .index_select(0, within(places, INT32_MAX).clamp_max(rows.size(0)));
}

inline Tensor unpermute(const Tensor& rows, const Tensor& places, const Tensor& probs) {
  if (!probs.defined()) return rows_at(rows, places);
  return (rows_at(rows, places).unflatten(0, probs.sizes()) * probs.unsqueeze(2)).sum(1);
}

inline Results unpermute_backward(const Tensor& rows, const Tensor& grad, const Tensor& places,
                                  const Tensor& probs) {
  Tensor chosen = rows_at(rows, places), each = grad, probs_grad;
  if (probs.defined()) {
    each = (grad.unsqueeze(1) * probs.unsqueeze(2)).flatten(0, 1);
    probs_grad = (chosen.unflatten(0, probs.sizes()) * grad.unsqueeze(1)).sum(2);
  }
  Tensor padded = at::zeros({rows.size(0) + 1, rows.size(1)}, at::kDouble);
  padded.index_copy_(0, places.clamp_max(rows.size(0)), each);
  return {padded.slice(0, 0, -1), probs_grad};
}

}  // namespace fake::meanings
