"""Cuts attention into tiles: a few queries, and the keys that those can see."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_npu._errors import ErrCode
from torch_npu.ops._attention.arguments import (
    CAUSAL_MASK_MODES,
    CAUSAL_MASK_SIZE,
    OP,
    AttentionArgs,
)
from torch_npu.ops._common.check import invalid

# A tile's scores take about as much memory as the keys, however long the sequence.
_TILE_ROWS = 64
_checked_causal_masks = WeakIdKeyDictionary()  # Each with its version when it was checked.


class Tile(NamedTuple):
    """A block of the scores: its rows are queries, and its columns keys."""

    rows: slice
    columns: slice
    origin: tuple[int, int]  # The first query and key of the tile's sequence.
    band: tuple[int, int]  # The tile's row i sees its column j if band[0] <= j - i <= band[1].

    def apply_mask(self, scores: Tensor, call: AttentionArgs) -> None:
        """Sets what must not be seen to minus infinity."""
        height, width = scores.shape[-2:]
        low, high = self.band
        if high + 1 < width:
            start = max(high + 1, 0)
            edge = scores.new_ones(height, width - start, dtype=torch.bool)
            scores[..., start:].masked_fill_(edge.triu_(high + 1 - start), -torch.inf)
        if low + height - 1 > 0:
            edge = scores.new_ones(height, min(low + height - 1, width), dtype=torch.bool)
            scores[..., : edge.shape[1]].masked_fill_(edge.tril_(low - 1), -torch.inf)
        if call.mask is not None and call.sparse_mode not in CAUSAL_MASK_MODES:
            top, left = self.rows.start - self.origin[0], self.columns.start - self.origin[1]
            hidden = call.mask[..., top : top + height, left : left + width]
            scores.masked_fill_(hidden.bool(), -torch.inf)

    def slice_pse(self, pse: Tensor) -> Tensor:
        """The tile's part of the position bias."""
        return pse[:, :, slice(None) if pse.shape[2] == 1 else self.rows, self.columns]


def sequences(call: AttentionArgs) -> list[tuple[range, range]]:
    """The queries and the keys of each sequence."""
    _, _, queries, keys = call.scores_shape()
    ends = call.ends if call.ends_tensor is None else call.ends_tensor.tolist()
    if ends is None:
        return [(range(queries), range(keys))]
    given = used = len(ends) // 2
    while used and ends[used - 1] == ends[given + used - 1] == 0:  # Unused entries come last.
        used -= 1
    rows = _ranges("actual_seq_qlen", list(ends[:used]), queries)
    columns = _ranges("actual_seq_kvlen", list(ends[given : given + used]), keys)
    return list(zip(rows, columns, strict=True))


def _ranges(name: str, ends: list[int], total: int) -> list[range]:
    bounds = [0, *ends, total]
    if bounds != sorted(bounds):
        problem = f"{name} must hold cumulative ends within the {total} tokens, but is {ends}"
        raise invalid(OP, problem, ErrCode.VALUE)
    return list(itertools.starmap(range, itertools.pairwise(bounds[:-1])))


def _band(call: AttentionArgs, queries: int, keys: int) -> tuple[int, int]:
    if call.mask is None or call.sparse_mode == 1:
        return -queries, keys
    diagonal = keys - queries if call.sparse_mode in (3, 4) else 0
    if call.sparse_mode in (2, 3):
        return -queries, diagonal
    return diagonal - min(call.before, queries + keys), diagonal + min(call.after, queries + keys)


def banded_sequences(call: AttentionArgs) -> Iterator[tuple[range, range, int, int]]:
    """Each sequence's queries and keys, and the least and the greatest `key - query` it sees."""
    for queries, keys in sequences(call):
        _check_mask(call, len(queries), len(keys))
        yield queries, keys, *_band(call, len(queries), len(keys))


def tiles(call: AttentionArgs) -> Iterator[Tile]:
    """Leaves out the tiles that would see no key."""
    if 0 in call.scores_shape()[:2]:
        return
    for queries, keys, low, high in banded_sequences(call):
        for top in range(0, len(queries), _TILE_ROWS):
            bottom = min(top + _TILE_ROWS, len(queries))
            left, right = max(top + low, 0), min(bottom + high, len(keys))
            if left < right:
                yield Tile(
                    slice(queries.start + top, queries.start + bottom),
                    slice(keys.start + left, keys.start + right),
                    (queries.start, keys.start),
                    (low + top - left, high + top - left),
                )


def _check_mask(call: AttentionArgs, queries: int, keys: int) -> None:
    mask = call.mask
    if mask is None:
        return
    if call.sparse_mode not in CAUSAL_MASK_MODES:
        if mask.shape[-2] < queries or mask.shape[-1] < keys:
            problem = f"a sequence of {queries} queries and {keys} keys"
            raise invalid(OP, f"atten_mask {list(mask.shape)} is too small for {problem}")
        return
    if mask.numel() == 0:
        return
    # A card reads this mask, so a wrong one must not pass here. Programs keep theirs for good.
    version = None if mask.is_inference() else mask._version
    if _checked_causal_masks.get(mask, -1) == version:
        return
    triangle = mask.new_ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE).triu_(1)
    if not torch.equal(mask, triangle.view(mask.shape)):
        problem = f"sparse_mode {call.sparse_mode} needs the atten_mask ones(2048, 2048).triu(1)"
        raise invalid(OP, f"{problem}, in which true means hidden", ErrCode.VALUE)
    _checked_causal_masks[mask] = version


class Dropout:
    """A mask that is a hash of seed, query and key, so that backward can make it again."""

    def __init__(self, seeds: Tensor, call: AttentionArgs) -> None:
        _, _, queries, keys = call.scores_shape()
        positions = torch.arange(queries + keys, device=seeds.device)
        words = (_hash(_hash(seeds)[..., None] + positions) >> 32).to(torch.int32)
        self._row_words, self._column_words = words[..., :queries, None], words[..., None, queries:]
        self._threshold = min(round(call.keep_prob * 2**32), 2**32 - 1) - 2**31

    def keep_mask(self, tile: Tile) -> Tensor:
        """True for the tile's weights that are not dropped."""
        words = self._row_words[:, :, tile.rows] ^ self._column_words[..., tile.columns]
        words.mul_(0x2C1B3C6D)
        words.bitwise_xor_(words >> 15).mul_(0x297A2D39)
        return words < self._threshold


def _hash(words: Tensor) -> Tensor:
    for factor in 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85:
        words = (words ^ (words >> 29)) * factor
    return words
