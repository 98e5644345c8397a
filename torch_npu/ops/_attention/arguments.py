"""The arguments of the attention kernels, and the checks that need no data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu.ops._common import card_limits, check
from torch_npu.ops._common.check import invalid, refuse_given, unsupported

OP = "npu_fusion_attention"
LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
CAUSAL_MASK_MODES = 2, 3, 4
CAUSAL_MASK_SIZE = 2048
STATISTIC_COPIES = 8  # A card keeps each of softmax's statistics this many times over.

# The fields of AttentionArgs.
SCHEMA = """Tensor query, Tensor key, Tensor value, Tensor? pse, Tensor? sink, Tensor? mask,
    Tensor? seeds, Tensor? ends_tensor, SymInt[]? ends, str layout, SymInt head_dim, float scale,
    float keep_prob, int sparse_mode, SymInt before, SymInt after, bool by_token"""


class AttentionArgs(NamedTuple):
    """The arguments of the attention kernels.

    Nothing here but the tensors changes when batch entries or heads are sharded.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    pse: Tensor | None
    sink: Tensor | None
    mask: Tensor | None  # In CAUSAL_MASK_MODES, an empty one stands for the causal mask.
    seeds: Tensor | None  # Dropout's, by batch entry and head.
    ends_tensor: Tensor | None
    ends: Sequence[int] | None  # Of packed sequences: all the queries', then all the keys'.
    layout: str
    head_dim: int
    scale: float
    keep_prob: float
    sparse_mode: int
    before: int
    after: int
    by_token: bool  # Whether packed sequences' statistics are really laid out as (T, N).

    def _size(self, tensor: Tensor, dim: str) -> int:
        if dim == "N" and "H" in self.layout:
            return tensor.shape[-1] // self.head_dim
        if self.layout == "TND" and dim in "BS":
            return 1 if dim == "B" else tensor.shape[0]
        return tensor.shape[self.layout.index(dim)]

    def key_heads(self) -> int:
        """The number of the key's heads, which several of the query's may share."""
        return self._size(self.key, "N")

    def scores_shape(self) -> tuple[int, int, int, int]:
        """Batch entries, heads, queries and keys. Packed sequences count as one entry."""
        size, query = self._size, self.query
        return size(query, "B"), size(query, "N"), size(query, "S"), size(self.key, "S")

    def output_shape(self) -> tuple[int, ...]:
        """The query's shape, with the value's features."""
        width = self.value.shape[-1]
        if "H" in self.layout:
            width = width // self.key_heads() * self._size(self.query, "N")
        return *self.query.shape[:-1], width

    def statistics_shape(self) -> tuple[int, ...]:
        """The shape of softmax's maxima, and of its sums."""
        batch, heads, queries, _ = self.scores_shape()
        return (
            (queries, heads, STATISTIC_COPIES)
            if self.layout == "TND"
            else (batch, heads, queries, STATISTIC_COPIES)
        )


def checked_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    padding_mask: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    prefix: Sequence[int] | None,
    actual_seq_qlen: Tensor | Sequence[int] | None,
    actual_seq_kvlen: Tensor | Sequence[int] | None,
    sparse_mode: int,
    softmax_layout: str,
    sink: Tensor | None,
    **_: object,  # With gen_mask_parallel and sync, which only say when a card makes its mask.
) -> AttentionArgs:
    """Checks the arguments of `npu_fusion_attention`, and turns them into the kernels'."""
    layout = input_layout.upper()
    check.choice(OP, "input_layout", layout, LAYOUTS)
    check.choice(OP, "softmax_layout", softmax_layout, ("", "TND") if layout == "TND" else ("",))
    # 2 asks for care with rows that see no key, and they always get it.
    check.choice(OP, "inner_precise", inner_precise, (0, 1, 2))
    refuse_given(OP, padding_mask=padding_mask, prefix=prefix)
    if 5 <= sparse_mode <= 8:
        raise unsupported(OP, f"sparse_mode {sparse_mode}")
    check.choice(OP, "sparse_mode", sparse_mode, range(5))
    if not 0 < keep_prob <= 1:
        raise invalid(OP, f"keep_prob must be in (0, 1], but is {keep_prob}", ErrCode.VALUE)
    check.floats(OP, query=query, pse=pse, sink=sink)
    check.shape(OP, "sink", sink, [head_num])

    call = AttentionArgs(
        query,
        key,
        value,
        pse,
        sink,
        atten_mask,
        None,
        *_packed_ends(layout, actual_seq_qlen, actual_seq_kvlen),
        layout=layout,
        head_dim=_head_dim(OP, query, key, value, head_num, layout),
        scale=scale,
        keep_prob=keep_prob,
        sparse_mode=sparse_mode,
        before=pre_tockens,
        after=next_tockens,
        by_token=softmax_layout == "TND",
    )
    _check_keys_and_values(OP, call)
    _check_pse_and_mask(call)
    card_limits.check_attention(OP, query, head_num, call.head_dim)
    return call


def check_tensors(op: str, call: AttentionArgs, heads: int) -> None:
    """Checks query, key and value for another operator that uses the kernels."""
    _head_dim(op, *call[:3], heads, call.layout)
    _check_keys_and_values(op, call)
    card_limits.check_attention(op, call.query, heads, call.head_dim)


def _packed_ends(
    layout: str, queries: Tensor | Sequence[int] | None, keys: Tensor | Sequence[int] | None
) -> tuple[Tensor | None, list[int] | None]:
    counts = [0 if ends is None else len(ends) for ends in (queries, keys)]
    if layout != "TND":
        if any(counts):
            raise invalid(OP, f"actual_seq_qlen and actual_seq_kvlen need TND, not {layout}")
        return None, None
    if queries is None or keys is None or counts[0] != counts[1] or counts[0] == 0:
        raise invalid(
            OP,
            "TND needs each sequence's end in actual_seq_qlen and in actual_seq_kvlen, but they "
            f"have {counts[0]} and {counts[1]} items",
        )
    if not isinstance(queries, Tensor) or not isinstance(keys, Tensor):
        return None, [*queries, *keys]
    for name, ends in ("actual_seq_qlen", queries), ("actual_seq_kvlen", keys):
        check.ndim(OP, name, ends, 1)
        check.dtype(OP, name, ends, torch.int64, torch.int32)
    return torch.cat([queries, keys]), None


def _head_dim(op: str, query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> int:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        check.ndim(op, f"{name} in layout {layout}", tensor, len(layout))
        check.dtype(op, name, tensor, query.dtype)
    width = query.shape[-1]
    if heads > 0 and width > 0:
        if "H" in layout and width % heads == 0:
            return width // heads
        if "N" in layout and query.shape[layout.index("N")] == heads:
            return width
    raise invalid(
        op, f"the query {list(query.shape)} in layout {layout} does not have {heads} heads"
    )


def _check_keys_and_values(op: str, call: AttentionArgs) -> None:
    query, key, value = call[:3]
    batch, heads, _, _ = call.scores_shape()
    key_heads = call.key_heads()
    heads_in_width = key_heads if "H" in call.layout else 1
    if key_heads == 0 or heads % key_heads != 0:
        problem = f"the query's {heads} heads must be a multiple of the key's {key_heads}"
    elif key.shape[-1] != heads_in_width * call.head_dim:
        problem = f"the key's heads must have the query's size, {call.head_dim}"
    elif call._size(key, "B") != batch:
        problem = "the key must have the query's batch size"
    elif value.shape[:-1] != key.shape[:-1] or value.shape[-1] % heads_in_width != 0:
        problem = "the value must have the key's batch size, length and heads"
    else:
        return
    shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
    raise invalid(op, f"{problem} ({call.layout}: {shapes})")


def _check_pse_and_mask(call: AttentionArgs) -> None:
    scores = call.scores_shape()
    if call.pse is not None:
        if call.layout == "TND":
            raise unsupported(OP, "pse with packed sequences")
        check.ndim(OP, "pse", call.pse, 4)
        if call.pse.shape[2] == 1024 and scores[2] > 1024:
            raise unsupported(OP, "a pse that is compressed to 1024 rows")
        check.broadcasts(OP, "pse", call.pse, scores)
        check.shape(OP, "pse", call.pse, (*call.pse.shape[:3], scores[3]))
    if call.mask is None:
        return
    check.dtype(OP, "atten_mask", call.mask, torch.bool, torch.uint8)
    check.ndim(OP, "atten_mask", call.mask, *((2,) if call.layout == "TND" else (2, 4)))
    leading = call.mask.shape[:-2]
    if call.sparse_mode in CAUSAL_MASK_MODES:
        name = f"atten_mask in sparse_mode {call.sparse_mode}"
        check.shape(OP, name, call.mask, (*[1] * len(leading), CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE))
    elif call.layout != "TND":
        check.shape(OP, "atten_mask", call.mask, (*leading, *scores[2:]))
        check.broadcasts(OP, "atten_mask", call.mask, scores)
