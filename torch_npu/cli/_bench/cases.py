"""What a collective benchmark sends and must receive, with nccl-tests' conventions."""

import functools
from dataclasses import dataclass

import torch

from torch_npu_watchdog.cli.errors import UsageError

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "int32", "int64")
ROOT = 0
UNWRITTEN = -1  # No input or correct output holds this value.

_PERIOD = 4099  # A prime, so that data misplaced by a chunk or a page does not match.
_MAX_SUM = 127  # Every dtype adds up to here exactly, in any order.


@functools.cache
def _periods(ranks: int) -> torch.Tensor:
    """One period of each rank's input, in rows. All ranks compute the same table."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(_MAX_SUM // ranks + 2, (ranks, _PERIOD), generator=generator)
    return table * (table.cumsum(dim=0) <= _MAX_SUM)


@dataclass(frozen=True)
class Case:
    """One operation at one size. ``count`` is the number of elements in its larger buffer."""

    op: str
    count: int
    dtype: torch.dtype
    ranks: int

    @classmethod
    def of_size(cls, op: str, size: int, dtype: torch.dtype, ranks: int) -> "Case":
        """Round ``size`` bytes down to whole elements, and to equal shares where it is split."""
        shares = 1 if op in ("all_reduce", "broadcast") else ranks
        smallest = shares * dtype.itemsize
        if size < smallest:
            raise UsageError(
                f"{size} B is too small for {op} of {dtype} on {ranks} ranks:"
                f" the smallest size is {smallest} B"
            )
        return cls(op, size // smallest * shares, dtype, ranks)

    @property
    def size(self) -> int:
        """The bytes in the larger buffer."""
        return self.count * self.dtype.itemsize

    @property
    def in_place(self) -> bool:
        """Whether the output replaces the input."""
        return self.op in ("all_reduce", "broadcast")

    @property
    def bus_factor(self) -> float:
        """Bus bandwidth over algorithm bandwidth."""
        if self.op == "broadcast":
            return 1.0
        passes = 2 if self.op == "all_reduce" else 1
        return passes * (self.ranks - 1) / self.ranks

    def input(self, rank: int) -> torch.Tensor:
        """What ``rank`` contributes."""
        count = self.count // self.ranks if self.op == "all_gather" else self.count
        return self._repeat(_periods(self.ranks)[rank], 0, count)

    def expected_output(self, rank: int) -> torch.Tensor:
        """What ``rank`` must hold afterwards."""
        periods = _periods(self.ranks)
        share = self.count // self.ranks
        if self.op == "broadcast":
            return self.input(ROOT)
        if self.op == "all_reduce":
            return self._repeat(periods.sum(dim=0), 0, self.count)
        if self.op == "reduce_scatter":
            return self._repeat(periods.sum(dim=0), rank * share, share)
        start = rank * share if self.op == "all_to_all" else 0
        return torch.cat([self._repeat(period, start, share) for period in periods])

    def _repeat(self, period: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return period.to(self.dtype).roll(-start).repeat(count // _PERIOD + 1)[:count]
