"""Cuts `flex_attention` into tiles: a few queries, and the blocks of keys that those can see."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu.npu import is_current_stream_capturing
from torch_npu.ops._attention.flex_mods import OP, allowed
from torch_npu.ops._common import check

_TILE_ROWS = 128
# What a block is, where 0 is empty. A score is seen if this and mask_mod's answer add up to _FULL.
_PARTIAL, _FULL = 1, 2


class FlexTile(NamedTuple):
    """A block of the scores: its rows are queries, and its columns keys."""

    rows: slice
    columns: slice
    indices: tuple[Tensor, ...]  # Of its batch entries, heads, queries and keys.
    hidden: Tensor


def tiles(
    query: Tensor, key: Tensor, block_mask: Sequence[Any], captured: Sequence[Any]
) -> Iterator[FlexTile]:
    """Leaves out the tiles that would see no key. `block_mask` is `BlockMask.as_tuple()`."""
    sizes = *query.shape[:3], key.shape[2]
    if 0 in sizes:
        return
    *_, height, width, mask_mod = block_mask
    blocks = _blocks(sizes, block_mask[2:6], height, width)
    used = _used_blocks(blocks)
    batches, heads, queries, keys = (torch.arange(size, device=query.device) for size in sizes)
    block_rows, block_columns = queries // height, keys // width
    for top in range(0, len(queries), _TILE_ROWS):
        rows = slice(top, min(top + _TILE_ROWS, len(queries)))
        seen = used[top // height : (rows.stop - 1) // height + 1].any(0).nonzero()
        if len(seen) == 0:
            continue
        columns = slice(int(seen[0]) * width, min((int(seen[-1]) + 1) * width, len(keys)))
        indices = batches, heads, queries[rows], keys[columns]
        kinds = blocks.index_select(2, block_rows[rows]).index_select(3, block_columns[columns])
        yield FlexTile(rows, columns, indices, kinds + allowed(mask_mod, captured, indices) < _FULL)


def _blocks(sizes: Sequence[int], lists: Sequence[Any], height: int, width: int) -> Tensor:
    """What each block is, by batch entry, head, row and column."""
    rows, columns = -(-sizes[2] // height), -(-sizes[3] // width)
    blocks = None
    for kind, (counts, indices) in (_PARTIAL, lists[:2]), (_FULL, lists[2:]):
        if counts is None:
            continue
        check.broadcasts(OP, "the block mask's counts", counts[..., :rows], (*sizes[:2], rows))
        counts, indices = counts[..., :rows, None], indices[..., :rows, :]
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts
        # One more column takes the entries that are not in use.
        targets = torch.where(is_listed, indices.long().clamp(max=columns), columns)
        table = targets.new_zeros(*targets.shape[:-1], columns + 1, dtype=torch.int32)
        table = table.scatter_(-1, targets, kind)[..., :columns]
        blocks = table if blocks is None else torch.maximum(blocks, table)
    assert blocks is not None
    return blocks[(None,) * (4 - blocks.dim())].expand(-1, -1, rows, -1)


def _used_blocks(blocks: Tensor) -> Tensor:
    """On the host, whether any head has each block. Asking makes the host wait for the device."""
    if blocks.shape[3] == 1 or is_current_stream_capturing():
        return torch.ones(blocks.shape[2:], dtype=torch.bool, device="cpu")
    return blocks.amax((0, 1)).cpu().bool()
