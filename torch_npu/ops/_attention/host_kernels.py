"""Attention and its gradients as one C++ kernel each, which only the host driver can run."""

from typing import Any

import torch
from torch import Tensor

from torch_npu import _C
from torch_npu._driver import chosen
from torch_npu.ops._attention.arguments import CAUSAL_MASK_MODES, AttentionArgs
from torch_npu.ops._attention.layouts import head_major, statistic_in, statistic_out
from torch_npu.ops._attention.tiles import banded_sequences

# The kernels first rearrange all keys and values, which does not pay for fewer, as in decoding.
_FEWEST_QUERIES = 16


def takes(call: AttentionArgs) -> bool:
    """Whether `forward` and `backward` can compute this call, and should."""
    return (
        call.query.device.type == "npu"
        and chosen().name == "host"
        and not _C.is_strict()  # It wants to see the operators that a card might run.
        and call.query.dtype != torch.float64
        and call.pse is call.sink is call.seeds is None
        and call.value.numel() > 0
        and call.scores_shape()[2] >= _FEWEST_QUERIES
    )


def forward(call: AttentionArgs) -> tuple[Tensor, Tensor, Tensor]:
    """The attention, and softmax's maxima and sums."""
    batch, heads, queries, _ = call.scores_shape()
    out = call.query.new_zeros(call.output_shape(), dtype=torch.float32)
    row_max = out.new_full((batch, heads, queries, 1), torch.finfo(torch.float32).min)
    row_sum = torch.zeros_like(row_max)
    torch.ops.npu_host.attention(*_inputs(call), head_major(call, out, heads), row_max, row_sum)
    return out.to(call.query.dtype), statistic_out(call, row_max), statistic_out(call, row_sum)


def backward(
    call: AttentionArgs, grad: Tensor, out: Tensor, row_max: Tensor, row_sum: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value, and empty ones for pse and sink."""
    heads = call.scores_shape()[1]
    results = [each.new_zeros(each.shape, dtype=torch.float32) for each in call[:3]]
    torch.ops.npu_host.attention_backward(
        *_inputs(call),
        *(head_major(call, each.float(), heads) for each in (grad, out)),
        *(statistic_in(call, each) for each in (row_max, row_sum)),
        *_by_head(call, *results),
    )
    query = call.query
    return *(each.to(query.dtype) for each in results), query.new_empty(0), query.new_empty(0)


def _by_head(call: AttentionArgs, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    heads, key_heads = call.scores_shape()[1], call.key_heads()
    counted = (query, heads), (key, key_heads), (value, key_heads)
    return [head_major(call, tensor.float(), count) for tensor, count in counted]


def _inputs(call: AttentionArgs) -> tuple[Any, ...]:
    sequences = [
        number
        for queries, keys, *band in banded_sequences(call)
        for number in (queries.start, len(queries), keys.start, len(keys), *band)
    ]
    mask = None
    if call.mask is not None and call.sparse_mode not in CAUSAL_MASK_MODES:
        mask = call.mask.expand(*call.scores_shape()[:2], -1, -1)
    return *_by_head(call, *call[:3]), mask, sequences, call.scale
