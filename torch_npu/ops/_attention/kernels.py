"""Attention and its gradients, a tile at a time, so that no matrix of all scores ever exists."""

from typing import Any

import torch
from torch import Tensor

from torch_npu.ops._attention import host_kernels
from torch_npu.ops._attention.arguments import SCHEMA, AttentionArgs
from torch_npu.ops._attention.layouts import head_major, statistic_in, statistic_out
from torch_npu.ops._attention.tiles import Dropout, Tile, tiles
from torch_npu.ops._common.define import Gradient, npu, operator, wide_dtype

_TENSORS = AttentionArgs._fields.index("ends")  # The fields before this one.


class _HeadMajorTensors:
    """A call's tensors as (batch, head, position, feature), in the dtype of the arithmetic."""

    def __init__(self, call: AttentionArgs) -> None:
        self.call = call
        self.dtype = wide_dtype(call.query)
        self.batch, self.heads, _, _ = call.scores_shape()
        self.key_heads = call.key_heads()
        self.query = head_major(call, call.query, self.heads)
        self.keys, self.values = (
            head_major(call, tensor, self.key_heads).contiguous().to(self.dtype).flatten(0, 1)
            for tensor in (call.key, call.value)
        )
        self.sink = None if call.sink is None else call.sink.to(self.dtype)[:, None, None]
        self.dropout = None if call.seeds is None else Dropout(call.seeds, call)

    def by_key_head(self, tile: Tensor) -> Tensor:
        """Stacks the rows of the heads that share a key, so that keys need not be repeated."""
        return tile.reshape(self.batch * self.key_heads, -1, tile.shape[-1])

    def by_head(self, tile: Tensor) -> Tensor:
        return tile.view(self.batch, self.heads, -1, tile.shape[-1])

    def scores(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Returns the tile's scaled queries by key head, and its scores by head."""
        call = self.call
        queries = self.by_key_head(self.query[:, :, tile.rows].to(self.dtype) * call.scale)
        scores = self.by_head(torch.bmm(queries, self.keys[:, tile.columns].mT))
        if call.pse is not None:
            scores.add_(tile.slice_pse(call.pse), alpha=call.scale)
        tile.apply_mask(scores, call)
        return queries, scores


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:_TENSORS], *output)


def _backward(ctx: Any, grad: Tensor, *_: None) -> Any:
    saved = ctx.saved_tensors
    grads = npu._attention_backward(*saved[:_TENSORS], *ctx.options, grad, *saved[_TENSORS:])
    grads = [*grads, *[None] * (len(AttentionArgs._fields) - len(grads))]
    return tuple(
        each if needed else None for each, needed in zip(grads, ctx.needs_input_grad, strict=True)
    )


def _fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionArgs(*arguments)
    statistic = call.query.new_empty(call.statistics_shape(), dtype=wide_dtype(call.query))
    return call.query.new_empty(call.output_shape()), statistic, torch.empty_like(statistic)


@operator(Gradient(_save, _backward), _fake, f"({SCHEMA}) -> (Tensor, Tensor, Tensor)")
def _attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionArgs(*arguments)
    if host_kernels.takes(call):
        return host_kernels.forward(call)
    heads = _HeadMajorTensors(call)
    result = call.query.new_zeros(call.output_shape())
    out = head_major(call, result, heads.heads)
    # A row that sees nothing keeps these: a finite maximum, and no weight but the sink's.
    row_sum = out.new_zeros(*out.shape[:3], 1, dtype=heads.dtype)
    row_max = torch.full_like(row_sum, torch.finfo(heads.dtype).min)
    if heads.sink is not None:
        row_max.clamp_(min=heads.sink)
        row_sum.add_((heads.sink - row_max).exp_())

    for tile in tiles(call):
        _, scores = heads.scores(tile)
        top, total = row_max[:, :, tile.rows], row_sum[:, :, tile.rows]
        top.clamp_(min=scores.amax(-1, keepdim=True))
        weights = scores.sub_(top).exp_()
        total.copy_(weights.sum(-1, keepdim=True))
        if heads.sink is not None:
            total.add_((heads.sink - top).exp_())
        if heads.dropout:
            weights.mul_(heads.dropout.keep_mask(tile))
        mixed = torch.bmm(heads.by_key_head(weights), heads.values[:, tile.columns])
        out[:, :, tile.rows] = heads.by_head(mixed).mul_(_inverse(total) / call.keep_prob)
    return result, statistic_out(call, row_max), statistic_out(call, row_sum)


def _inverse(row_sum: Tensor) -> Tensor:
    return row_sum.reciprocal().masked_fill_(row_sum == 0, 0)


def _zero_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """For query, key, value, pse and sink. An absent one has an empty gradient."""
    query = arguments[0]
    return tuple(
        query.new_zeros(0) if each is None else each.new_zeros(each.shape) for each in arguments[:5]
    )


@operator(
    fake=_zero_gradients,
    schema=f"({SCHEMA}, Tensor grad, Tensor out, Tensor row_max, Tensor row_sum) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = AttentionArgs(*arguments[:-4])
    if host_kernels.takes(call):
        return host_kernels.backward(call, *arguments[-4:])
    heads = _HeadMajorTensors(call)
    grad, out = (head_major(call, tensor, heads.heads) for tensor in arguments[-4:-2])
    row_max, row_sum = (statistic_in(call, each) for each in arguments[-2:])
    inverse = _inverse(row_sum)
    results = dquery, dkey, dvalue, dpse, dsink = _zero_gradients(*call)
    dqueries = head_major(call, dquery, heads.heads)
    dkeys, dvalues = torch.zeros_like(heads.keys), torch.zeros_like(heads.values)
    pse_total, sink_total = dpse.to(heads.dtype), dsink.to(heads.dtype)

    for tile in tiles(call):
        queries, scores = heads.scores(tile)
        top = row_max[:, :, tile.rows]
        weights = scores.sub_(top).exp_()
        # Dividing the gradient by softmax's sum is cheaper than dividing the weights.
        upstream = grad[:, :, tile.rows] * inverse[:, :, tile.rows]
        mean = (upstream * out[:, :, tile.rows]).sum(-1, keepdim=True)
        upstream = heads.by_key_head(upstream.div_(call.keep_prob) if heads.dropout else upstream)
        dweights = heads.by_head(torch.bmm(upstream, heads.values[:, tile.columns].mT))
        kept = weights
        if heads.dropout:
            keeps = heads.dropout.keep_mask(tile).to(heads.dtype)
            dweights.mul_(keeps)
            kept = keeps.mul_(weights)
        dvalues[:, tile.columns].baddbmm_(heads.by_key_head(kept).mT, upstream)
        dscores = dweights.sub_(mean).mul_(weights)
        if call.pse is not None:
            part = tile.slice_pse(pse_total)
            part.add_(dscores.sum_to_size(part.shape), alpha=call.scale)
        if heads.sink is not None:
            sink_total.sub_(((heads.sink - top).exp_() * mean).sum((0, 2, 3)))
        dscores = heads.by_key_head(dscores)
        dkeys[:, tile.columns].baddbmm_(dscores.mT, queries)
        unscaled = heads.by_head(torch.bmm(dscores, heads.keys[:, tile.columns]))
        dqueries[:, :, tile.rows] = unscaled.mul_(call.scale)

    for result, total in (dkey, dkeys), (dvalue, dvalues):
        target = head_major(call, result, heads.key_heads)
        target.copy_(total.view(target.shape))
    dpse.copy_(pse_total)
    dsink.copy_(sink_total)
    return results
