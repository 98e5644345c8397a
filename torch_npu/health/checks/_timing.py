"""Single kernels that are timed on the current device.

They are sized to last a fraction of a scheduler's time slice, so that on busy cores some still run
undisturbed. That also fits the checks to the device, be it a card or one core.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from torch_npu import npu
from torch_npu.health.checks._workloads import TERMS, size_steps

_LONG_ENOUGH = 200e-6  # Seconds. Launching takes a small part of this.
_SAMPLES = 3


@dataclass(frozen=True)
class ReferenceSpeed:
    """A kernel by which devices are compared, and the sizes that it comes in."""

    sizes: list[int]
    prepare: Callable[[int], Callable[[], object]]
    amount: Callable[[int], int]
    """Of floating-point operations or bytes, at a size."""

    def fit(self) -> int:
        """The smallest size that takes long enough, or else the largest that has room."""
        room = npu.mem_get_info()[0] + npu.memory_reserved() - npu.memory_allocated()
        for size, larger in zip(self.sizes, self.sizes[1:], strict=False):
            before = npu.memory_allocated()
            kernel = self.prepare(size)
            # The stress test holds many workloads, each of several such tensors.
            is_tight = (npu.memory_allocated() - before) * (larger / size) ** 2 > room / 64
            if is_tight or best_time(kernel) >= _LONG_ENOUGH:
                return size
            del kernel
        return self.sizes[-1]


def _ones(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.ones(rows, columns, dtype=dtype, device="npu")


def matrix_reference(dtype: torch.dtype) -> ReferenceSpeed:
    """A matrix product, whose size is the side of its result."""

    def prepare(side: int) -> Callable[[], object]:
        a, b = _ones(side, TERMS, dtype), _ones(side, TERMS, dtype)
        return partial(torch.mm, a, b.t(), out=_ones(side, side, dtype))

    return ReferenceSpeed(size_steps(16, 16384), prepare, lambda side: 2 * side * side * TERMS)


def _prepare_sum(rows: int) -> Callable[[], object]:
    a, b, total = (_ones(rows, TERMS, torch.float32) for _ in range(3))
    return partial(torch.add, a, b, out=total)


REFERENCE_SPEEDS = {
    "matrix": matrix_reference(torch.bfloat16),
    "vector": ReferenceSpeed(
        size_steps(16, 1 << 18), _prepare_sum, lambda rows: 3 * 4 * rows * TERMS
    ),
}


def best_time(kernel: Callable[[], object]) -> float:
    """In seconds, on the device's clock."""
    times = []
    for _ in range(_SAMPLES):
        start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        start.record()
        kernel()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return max(min(times), 1e-9)
