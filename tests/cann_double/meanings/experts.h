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

inline Tensor sum_groups(const Tensor& grad, const Tensor& list, i64 type) {
  if (!list.defined()) return grad.sum(1);
  Integers bounds = group_bounds(list, type, grad.size(0));
  REQUIRE(bounds.back() == grad.size(0), kVectorCoreFault, "the groups do not cover all rows");
  Tensors sums;
  for (i64 i = 0; i < list.numel(); ++i)
    sums.push_back(grad.slice(0, bounds[i], bounds[i + 1]).sum(0));
  return at::stack(sums);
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

inline Tensor sum_choices(const Tensor& rows, const Tensor& places, i64 choices) {
  return rows_at(rows, places).unflatten(0, {places.numel() / choices, choices}).sum(1);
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

// With padding, each expert has as many rows. This gives the place of each row's probability in the
// flattened matrix of tokens by experts.
inline Tensor padded_places(const Tensor& tokens, i64 experts) {
  Tensor by_expert = tokens.view({experts, -1});
  return (by_expert * experts + at::arange(experts, at::kLong).unsqueeze(1)).flatten();
}

inline Results permute_by_map(const Tensor& tokens, const Tensor& map, const Tensor& probs,
                              i64 count, bool is_padded) {
  Tensor by_expert = map.t() != 0, sources, sorted_probs;
  if (is_padded) {
    sources = stable_order(~by_expert).slice(1, 0, count / map.size(1)).flatten();
    if (probs.defined()) sorted_probs = probs.take(padded_places(sources, map.size(1)));
    return {tokens.index_select(0, sources), sorted_probs, sources};
  }
  REQUIRE((by_expert.sum(0) == count / map.size(0)).all().item<bool>(), kVectorCoreFault,
          "not every token has %ld choices", count / map.size(0));
  sources = by_expert.nonzero().select(1, 1);
  if (probs.defined()) sorted_probs = probs.t().masked_select(by_expert);
  return {tokens.index_select(0, sources), sorted_probs, stable_order(sources)};
}

inline Tensor add_to_tokens(const Tensor& rows, const Tensor& indices, i64 tokens, bool is_padded) {
  if (!is_padded) return sum_choices(rows, within(indices, rows.size(0)), indices.numel() / tokens);
  return at::zeros({tokens, rows.size(1)}, at::kDouble).index_add(0, within(indices, tokens), rows);
}

inline Results permute_by_map_backward(const Tensor& grad, const Tensor& probs_grad,
                                       const Tensor& indices, const Tensor& map, i64 experts,
                                       i64 tokens, bool is_padded) {
  Tensor tokens_grad = add_to_tokens(grad, indices, tokens, is_padded);
  if (!probs_grad.defined()) return {tokens_grad, unwritten};
  Tensor zeros = at::zeros({tokens, experts}, at::kDouble);
  if (is_padded) zeros.view(-1).index_copy_(0, padded_places(indices, experts), probs_grad);
  return {tokens_grad, is_padded ? zeros : zeros.t().masked_scatter(map.t() != 0, probs_grad).t()};
}

// The order and the sorted tokens are written only with padding.
inline Results unpermute_by_map(const Tensor& rows, const Tensor& indices, const Tensor& map,
                                const Tensor& probs, bool is_padded, i64 tokens) {
  Tensor weights;
  if (probs.defined()) {
    weights = is_padded ? probs.take(padded_places(indices, probs.size(1)))
                        : probs.t().masked_select(map.t() != 0);
  }
  Tensor sums = add_to_tokens(probs.defined() ? rows * weights.unsqueeze(1) : rows, indices, tokens,
                              is_padded);
  if (!is_padded) return {sums, unwritten, unwritten, weights};
  return {sums, stable_order(indices), indices.take(stable_order(indices)), weights};
}

}  // namespace fake::meanings
