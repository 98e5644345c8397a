"""Patterns in the current device's memory."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

from torch_npu import npu
from torch_npu._C import _health

_SMALLEST = 64 << 10
_BLOCKS = 256  # That the room is cut into.
# Every bit is set and cleared, with its neighbours and against them.
_PATTERNS = (0, -1, 0x55555555, ~0x55555555)

_T = TypeVar("_T")


@dataclass
class MemoryResult:
    """How much was tested, and what was wrong with it."""

    tested_bytes: int
    problem: str | None


def free_bytes() -> int:
    """What a check may allocate, which leaves the device some room."""
    return int(0.9 * npu.mem_get_info()[0])


def shrink_to_fit(allocate: Callable[[int], _T], size: int) -> _T:
    """Calls `allocate` with that many bytes, then with half as many, until it finds room."""
    size = max(size, _SMALLEST)
    while size >= 2 * _SMALLEST:
        try:
            return allocate(size)
        except torch.OutOfMemoryError:
            size //= 2
    return allocate(size)


def check_memory(seconds: float, sharers: int) -> MemoryResult:
    """Tests block after block, until the time is up or the memory is full.

    A device's memory may be the host's, so `sharers` checks at once take half of that at most.
    """
    host_bytes = min(psutil.virtual_memory().available, _health.usable_memory())
    room = min(free_bytes(), host_bytes // (2 * sharers))
    deadline = time.monotonic() + seconds
    ramp, first = shrink_to_fit(_ramp_and_block, room // _BLOCKS)
    blocks, wrong = [first], set()
    while True:
        number, block = len(blocks) - 1, blocks[-1]
        if not all(_holds_only(block.fill_(pattern), pattern) for pattern in _PATTERNS):
            wrong.add(number)
        # Each word gets a value of its own, which shows two addresses that share a cell.
        torch.add(ramp, _base(number, ramp), out=block)
        if time.monotonic() >= deadline or (len(blocks) + 2) * ramp.nbytes > room:
            break
        try:
            blocks.append(torch.empty_like(ramp))
        except torch.OutOfMemoryError:
            break
    for number, block in enumerate(blocks):
        if not _holds_only(block.sub_(ramp), _base(number, ramp)):
            wrong.add(number)
    problem = f"wrong bits in {len(wrong)} of {len(blocks)} blocks of memory" if wrong else None
    return MemoryResult(len(blocks) * ramp.nbytes, problem)


def _ramp_and_block(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    ramp = torch.arange(size // 4, dtype=torch.int32, device="npu")
    return ramp, torch.empty_like(ramp)


def _base(number: int, ramp: torch.Tensor) -> int:
    return number * (ramp.numel() + 1) % (1 << 30)


def _holds_only(block: torch.Tensor, value: int) -> bool:
    return block.amin().item() == block.amax().item() == value
