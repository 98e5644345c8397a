"""Between the layouts of attention's arguments and results, and the one that the kernels use."""

import torch
from torch import Tensor

from torch_npu.ops._attention.arguments import STATISTIC_COPIES, AttentionArgs
from torch_npu.ops._attention.tiles import sequences
from torch_npu.ops._common.define import wide_dtype


def head_major(call: AttentionArgs, tensor: Tensor, heads: int) -> Tensor:
    """A view as (batch, head, position, feature)."""
    layout = call.layout
    if layout == "BNSD":
        return tensor
    if layout == "TND":
        return tensor.transpose(0, 1)[None]
    if "H" in layout:
        tensor = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))
    return tensor.permute(*map(layout.replace("H", "ND").index, "BNSD"))


def statistic_out(call: AttentionArgs, by_head: Tensor) -> Tensor:
    """From (batch, head, query, 1) to what a card returns."""
    values = by_head
    if call.layout == "TND":
        values = by_head.new_empty(*call.query.shape[:2], 1)
        for rows, stored in _stored(call, values):
            stored.copy_(by_head[0, :, rows])
    return values.expand(*values.shape[:-1], STATISTIC_COPIES)


def statistic_in(call: AttentionArgs, given: Tensor) -> Tensor:
    """The other way."""
    values = given[..., :1].to(wide_dtype(call.query))
    if call.layout != "TND":
        return values
    return torch.cat([stored for _, stored in _stored(call, values.contiguous())], 1)[None]


def _stored(call: AttentionArgs, values: Tensor) -> list[tuple[slice, Tensor]]:
    """Runs of packed queries, each with its part of `values` as (head, query, 1)."""
    if call.by_token:
        return [(slice(None), values.transpose(0, 1))]
    # Whatever the shape says, a card stores one sequence after another, each head by head.
    tokens, heads = call.query.shape[:2]
    ends = [queries.stop for queries, _ in sequences(call)]
    runs = map(slice, [0, *ends], [*ends, tokens])
    return [(run, values[run].view(heads, run.stop - run.start, 1)) for run in runs]
