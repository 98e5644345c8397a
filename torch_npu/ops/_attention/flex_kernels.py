"""`flex_attention` and its gradients, a tile at a time, so that no matrix of all scores exists.

The signatures are those of PyTorch's two operators, which count logarithms to base 2.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._torch_private.flex_attention import _permute_strides
from torch_npu.ops._attention.flex_mods import OP, ScoreMod
from torch_npu.ops._attention.flex_tiles import FlexTile, tiles
from torch_npu.ops._common import check
from torch_npu.ops._common.define import wide_dtype

_LN2 = math.log(2)


class _Operands:
    """Query, key and value in the dtype of the arithmetic, with the heads of one key stacked."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> None:
        self.dtype = wide_dtype(query)
        self.query, self.scale = query, scale
        self.batch, self.heads = query.shape[:2]
        check.broadcasts(OP, "key", key, (self.batch, *key.shape[1:]))
        check.shape(OP, "value", value, (*key.shape[:3], value.shape[3]))
        self.keys, self.values = (
            each.to(self.dtype).expand(self.batch, -1, -1, -1).contiguous().flatten(0, 1)
            for each in (key, value)
        )

    def by_key_head(self, tile: Tensor) -> Tensor:
        return tile.reshape(len(self.keys), -1, tile.shape[-1])

    def by_head(self, tile: Tensor) -> Tensor:
        return tile.view(self.batch, self.heads, -1, tile.shape[-1])

    def scores(self, tile: FlexTile) -> tuple[Tensor, Tensor]:
        """Returns the tile's scaled queries by key head, and its scores by head."""
        queries = self.by_key_head(self.query[:, :, tile.rows].to(self.dtype) * self.scale)
        return queries, self.by_head(torch.bmm(queries, self.keys[:, tile.columns].mT))


def _modified(scores: Tensor, tile: FlexTile, mod: ScoreMod) -> Tensor:
    return mod.forward(tile.indices, scores).masked_fill(tile.hidden, -torch.inf)


def _finite(logarithms: Tensor) -> Tensor:
    """What to subtract from a row's scores. If it sees nothing, any number gives it no weights."""
    return logarithms.masked_fill(logarithms == -torch.inf, 0)[..., None]


def _zeros_laid_out_as(given: Tensor, features: int) -> Tensor:
    return _permute_strides(given.new_zeros(*given.shape[:3], features), given.stride())


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The attention, and each query's log-sum-exp and largest score."""
    operands, mod = _Operands(query, key, value, scale), ScoreMod(score_mod, score_captured)
    out = _zeros_laid_out_as(query, value.shape[3])
    row_max = query.new_full(query.shape[:3], -torch.inf, dtype=operands.dtype)
    logsumexp = row_max.clone()
    for tile in tiles(query, key, block_mask, mask_captured):
        scores = _modified(operands.scores(tile)[1], tile, mod)
        row_max[:, :, tile.rows] = top = scores.amax(-1)
        weights = scores.sub_(_finite(top)).exp_()
        total = weights.sum(-1)
        logsumexp[:, :, tile.rows] = total.log().add_(top)
        mixed = torch.bmm(operands.by_key_head(weights), operands.values[:, tile.columns])
        # The sum is at least 1, which is the largest weight, unless the row sees nothing.
        out[:, :, tile.rows] = operands.by_head(mixed).div_(total.clamp_(min=1)[..., None])
    return out, logsumexp.div_(_LN2), row_max.div_(_LN2)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor | None,
    grad_logsumexp: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint_graph: Callable[..., Sequence[Tensor | None]],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """The gradients of query, key, value and the tensors that `score_mod` captures."""
    operands, mod = _Operands(query, key, value, scale), ScoreMod(score_mod, score_captured)
    dquery = _zeros_laid_out_as(query, query.shape[3])
    dkeys, dvalues = torch.zeros_like(operands.keys), torch.zeros_like(operands.values)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    shifts = _finite(logsumexp * _LN2)
    for tile in tiles(query, key, block_mask, mask_captured):
        queries, scores = operands.scores(tile)
        weights = _modified(scores, tile, mod)
        weights.sub_(shifts[:, :, tile.rows]).exp_()
        upstream = grad_out[:, :, tile.rows].to(operands.dtype)
        mean = (upstream * out[:, :, tile.rows]).sum(-1, keepdim=True)
        if grad_logsumexp is not None:
            mean.sub_(grad_logsumexp[:, :, tile.rows, None] / _LN2)
        upstream = operands.by_key_head(upstream)
        dvalues[:, tile.columns].baddbmm_(operands.by_key_head(weights).mT, upstream)
        dweights = operands.by_head(torch.bmm(upstream, operands.values[:, tile.columns].mT))
        dmodified = dweights.sub_(mean).mul_(weights)
        dscores = mod.backward(joint_graph, tile.indices, scores, dmodified, tile.hidden)
        dscores = operands.by_key_head(dscores.masked_fill(tile.hidden, 0))
        dkeys[:, tile.columns].baddbmm_(dscores.mT, queries)
        unscaled = operands.by_head(torch.bmm(dscores, operands.keys[:, tile.columns]))
        dquery[:, :, tile.rows] = unscaled.mul_(scale)

    def gradient(given: Tensor, total: Tensor) -> Tensor:
        summed = total.view(len(query), *given.shape[1:]).sum_to_size(given.shape).to(given.dtype)
        # PyTorch's fake kernel sums a shared key's gradient last, which makes it contiguous.
        return summed if len(given) < len(query) else _permute_strides(summed, given.stride())

    return dquery, gradient(key, dkeys), gradient(value, dvalues), mod.gradients()
