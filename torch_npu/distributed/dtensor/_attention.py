"""Attention can be sharded by batch entry and by head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Placement, Shard

from torch_npu.distributed.dtensor._rules import REPLICATE, Sharding, aligned, gradient_of, rule
from torch_npu.ops._attention.arguments import CAUSAL_MASK_MODES, AttentionArgs

npu = torch.ops.npu
_BATCH, _HEADS = 0, 1  # Their dimensions in the scores, the seeds and softmax's statistics.


def _shardings(arguments: Any) -> Iterator[tuple[dict[str, Placement], int | None]]:
    """Placements for every tensor of both passes, and what must stay whole."""
    call = AttentionArgs(*(getattr(arguments, name) for name in AttentionArgs._fields))
    heads, key_heads = call.scores_shape()[_HEADS], call.key_heads()
    if call.layout != "TND":
        batch = Shard(call.layout.index("B"))
        yield _placements(call, _BATCH, batch, batch), None
    if call.layout != "TND" or call.by_token:  # Otherwise the statistics mix heads and tokens.
        head = Shard(call.layout.replace("H", "N").index("N"))
        if key_heads == 1:
            yield _placements(call, _HEADS, head, REPLICATE), heads
        else:
            may_be_uneven = key_heads == heads and "N" in call.layout
            yield _placements(call, _HEADS, head, head), None if may_be_uneven else key_heads


def _placements(
    call: AttentionArgs, dim: int, query: Placement, key: Placement
) -> dict[str, Placement]:
    def along_scores(tensor: Any) -> Placement:
        return aligned(tensor, call.scores_shape(), dim)

    return {
        **dict.fromkeys(["query", "grad", "out"], query),
        **dict.fromkeys(["key", "value"], key),
        **dict.fromkeys(["seeds", "row_max", "row_sum"], Shard(dim)),
        "pse": along_scores(call.pse),
        "mask": REPLICATE if call.sparse_mode in CAUSAL_MASK_MODES else along_scores(call.mask),
        "sink": Shard(0) if dim == _HEADS else REPLICATE,
    }


@rule(npu._attention.default)
def _attention(call: Any) -> Iterator[Sharding]:
    for placements, units in _shardings(call):
        yield Sharding(
            [placements[name] for name in ("out", "row_max", "row_sum")], placements, units
        )


def _fixed_input_under_dropout(call: Any) -> str | None:
    """A card draws one dropout mask for a whole shard, so other shards would get other masks."""
    return None if call.seeds is None else "row_max"


@rule(npu._attention_backward.default, fixed_input=_fixed_input_under_dropout)
def _attention_backward(call: Any) -> Iterator[Sharding]:
    for placements, units in _shardings(call):
        results = [
            REPLICATE if getattr(call, name) is None else gradient_of(placements[name])
            for name in ("query", "key", "value", "pse", "sink")
        ]
        yield Sharding(results, placements, units)
