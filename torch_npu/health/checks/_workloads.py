"""Matrix and vector work whose answers are exact in any order of summation.

Operands are whole numbers, so small that the magnitudes of all terms of a sum add up to a number
that the dtype holds exactly. The answers come from integer arithmetic on the host. A large workload
repeats the rows and columns of a small one in random order, so its answer costs little.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

TERMS = 256  # Of each sum. bfloat16 holds every whole number up to this.
_DISTINCT_ROWS = 61
# The largest magnitude of an operand. float32's is also exact where a card rounds to HF32.
_LIMITS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 256, torch.int32: 256}

MATRIX_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
VECTOR_DTYPES = tuple(_LIMITS)

_Integers = npt.NDArray[np.int64]


@dataclass
class Workload:
    """Work on the device, and what it must give."""

    run: Callable[[], tuple[torch.Tensor, ...]]
    answers: tuple[torch.Tensor, ...]


def _operands(random: np.random.Generator, dtype: torch.dtype) -> _Integers:
    limit = _LIMITS[dtype]
    values = random.integers(-limit, limit + 1, (2, _DISTINCT_ROWS, TERMS))
    return np.where(values == 0, limit, values)  # A zero would leave a multiplier idle.


def _upload(values: _Integers, dtype: torch.dtype, *picks: torch.Tensor) -> torch.Tensor:
    tensor = torch.from_numpy(values).to(dtype).to("npu")
    for dim, pick in enumerate(picks):
        tensor = tensor.index_select(dim, pick)
    return tensor


def _picks(random: np.random.Generator, count: int) -> torch.Tensor:
    return torch.from_numpy(random.integers(_DISTINCT_ROWS, size=count)).to("npu")


def matrix_workload(random: np.random.Generator, dtype: torch.dtype, side: int) -> Workload:
    """A product whose result has `side` rows and columns."""
    left, right = _operands(random, dtype)
    rows, columns = _picks(random, side), _picks(random, side)
    a, b = _upload(left, dtype, rows), _upload(right, dtype, columns).t()
    return Workload(lambda: (torch.mm(a, b),), (_upload(left @ right.T, dtype, rows, columns),))


def vector_workload(random: np.random.Generator, dtype: torch.dtype, rows: int) -> Workload:
    """An elementwise product and sum, and a sum of each row."""
    left, right = _operands(random, dtype)
    picks = _picks(random, rows)
    a, b = _upload(left, dtype, picks), _upload(right, dtype, picks)
    return Workload(
        lambda: ((a * b).add_(a), a.sum(1, dtype=dtype)),
        (_upload(left * right + left, dtype, picks), _upload(left.sum(1), dtype, picks)),
    )


def size_steps(lowest: int, highest: int) -> list[int]:
    """Multiples of 16, each about 1.4 times the one before."""
    steps = range(2 * int(math.log2(lowest)), 2 * int(math.log2(highest)) + 1)
    return sorted({16 * round(2 ** (step / 2) / 16) for step in steps})
