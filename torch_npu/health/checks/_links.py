"""Patterned traffic between two ranks. Both call the same functions, each naming the other.

What arrives is compared on the host, and transfers are timed by the driver, so a device that
computes wrongly or slowly does not discredit its links.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from torch_npu import npu
from torch_npu.health.checks._workloads import TERMS

_ROWS = 128
_CHECKED_ROWS = 96  # One transfer each, both ways. One wrong in twenty escapes once in 19,000.
_TIMED_TRANSFERS = 5

Pair = tuple[int, int]
Group = Any  # A process group, or its backend.


@dataclass
class TransferStats:
    """Of what one end has received."""

    transfers: int = 0
    wrong: int = 0
    bandwidth: float = 0
    """The best, in bytes per second."""

    def add(self, other: "TransferStats") -> None:
        """Counts the transfers of `other` in."""
        self.transfers += other.transfers
        self.wrong += other.wrong
        self.bandwidth = max(self.bandwidth, other.bandwidth)


def rounds(members: Sequence[int]) -> Iterator[list[Pair]]:
    """Every pair once, and nobody twice in a round."""
    slots: list[int | None] = [*members, *[None] * (len(members) % 2)]
    for _ in slots[1:]:
        facing = zip(slots[: len(slots) // 2], reversed(slots), strict=False)
        pairs = [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]
        if pairs:
            yield pairs
        slots.insert(1, slots.pop())


def payload_bytes(vector_rows: int) -> int:
    """The size of a timed transfer, for devices whose vector reference work has that size.

    A card needs megabytes to hide its latency. Between cores, a copy that large would be as fast
    as the cache that happens to be left, which varies by more than a slow link does.
    """
    quarter = vector_rows * TERMS  # Of an operand's bytes.
    return min(max(1 << quarter.bit_length() - 1, 256 << 10), 32 << 20)


def _pattern(size: int) -> npt.NDArray[np.int32]:
    words = size // 4 // _ROWS
    rows = np.random.default_rng(0).integers(0, 1 << 32, (_ROWS, words), dtype=np.uint32)
    # Between the random rows: all lines switching at once, neighbours opposed, and one line alone.
    rows[0::4] = np.resize([0, 0xFFFFFFFF], words)
    rows[1::8] = np.resize([0x55555555, 0xAAAAAAAA], words)
    rows[5::8] = 1 << np.arange(words) % 32
    rows[:, 0] = np.arange(1, _ROWS + 1)
    return rows.view(np.int32)


class LinkTester:
    """The buffers of one rank, on its current device."""

    def __init__(self, size: int) -> None:
        self._sent = _pattern(size)
        self._send_buffer = torch.from_numpy(self._sent).to("npu")
        self._receive_buffer = torch.empty_like(self._send_buffer)
        self._token = self._send_buffer[0, :1].clone()
        self._arrived = np.empty_like(self._sent)

    def check(self, group: Group, peer: int) -> TransferStats:
        """Many small transfers, both ways at once."""
        received = self._receive_buffer[:_CHECKED_ROWS].zero_()
        works = []
        for outgoing, incoming in zip(self._send_buffer[:_CHECKED_ROWS], received, strict=True):
            works += [group.send([outgoing], peer, 0), group.recv([incoming], peer, 0)]
        _finish(*works)
        return TransferStats(_CHECKED_ROWS, self._count_wrong_rows(_CHECKED_ROWS))

    def measure(self, group: Group, peer: int) -> TransferStats:
        """A few large transfers, one way at a time. The last is checked."""
        self._receive_buffer.zero_()
        best = math.inf
        for sender in sorted((group.rank(), peer)):
            for _ in range(_TIMED_TRANSFERS):
                # The token passes only once the data is on offer, so no receive waits for its send.
                if sender == peer:
                    _finish(group.send([self._token], peer, 0))
                    _finish(work := group.recv([self._receive_buffer], peer, 0))
                    best = min(best, max(work._get_duration(), 1e-6) / 1000)
                else:
                    offer = group.send([self._send_buffer], peer, 0)
                    _finish(group.recv([self._token], peer, 0), offer)
        return TransferStats(1, min(1, self._count_wrong_rows(_ROWS)), self._sent.nbytes / best)

    def _count_wrong_rows(self, rows: int) -> int:
        torch.from_numpy(self._arrived[:rows]).copy_(self._receive_buffer[:rows])
        return int((self._arrived[:rows] != self._sent[:rows]).any(axis=1).sum())


def exchange(group: Group, peer: int, size: int = 4 << 20) -> TransferStats:
    """Checks and measures the link to `peer`, a rank of the group."""
    tester = LinkTester(size)
    stats = tester.check(group, peer)
    stats.add(tester.measure(group, peer))
    return stats


def _finish(*works: Any) -> None:
    for work in works:
        work.wait()
    npu.current_stream().synchronize()
