"""Sustained, checked work on the current device's cores."""

import time
from collections import Counter

import numpy as np
import torch

from torch_npu.health.checks import _workloads
from torch_npu.health.checks._timing import REFERENCE_SPEEDS, matrix_reference

# These make 192 products. One wrong in twenty then escapes once in 19,000 runs.
_FEWEST_ROUNDS = 16
_PRODUCTS_PER_ROUND = 4  # Of each dtype.


class ComputeCheck:
    """Repeats workloads with known answers, and counts the wrong results."""

    def __init__(self) -> None:
        self.operations = 0
        self._wrong: Counter[str] = Counter()
        self._rounds = 0
        self._round: list[tuple[str, _workloads.Workload]] = []
        random = np.random.default_rng(0)
        for dtype in _workloads.MATRIX_DTYPES:
            side = matrix_reference(dtype).fit()
            # Two in turn, or a product that wrote nothing would find the right answer in place.
            pair = [_workloads.matrix_workload(random, dtype, side) for _ in range(2)]
            name = f"{_name(dtype)} matrix products"
            self._round += [(name, pair[turn % 2]) for turn in range(_PRODUCTS_PER_ROUND)]
        rows = max(16, REFERENCE_SPEEDS["vector"].fit() // 8)  # A workload takes several passes.
        for dtype in _workloads.VECTOR_DTYPES:
            name = f"{_name(dtype)} vector operations"
            self._round.append((name, _workloads.vector_workload(random, dtype, rows)))
        for name, workload in self._round:
            # The device marks its own work, so it must be seen to notice a wrong answer.
            spoiled = workload.answers[0].clone()
            spoiled[-1, -1:].neg_().sub_(1)
            if not _differs(spoiled, workload.answers[0]).item():
                self._wrong[f"comparisons of {name}"] += 1

    def run(self, seconds: float) -> None:
        """Works for that long, and the first time for as long as a verdict needs."""
        deadline = time.monotonic() + seconds
        while self._rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
            marks = [
                (name, _differs(result, answer))
                for name, workload in self._round
                for result, answer in zip(workload.run(), workload.answers, strict=True)
            ]
            # One wait for the whole round keeps a card's queue full.
            flags = torch.stack([flag for _, flag in marks]).tolist()
            self._wrong.update(name for (name, _), flag in zip(marks, flags, strict=True) if flag)
            self.operations += len(marks)
            self._rounds += 1

    def problem(self) -> str | None:
        """What has gone wrong in all runs so far, if anything."""
        if not self._wrong:
            return None
        kinds = ", ".join(f"{count} {name}" for name, count in self._wrong.items())
        return f"wrong results in {self._wrong.total()} of {self.operations} operations: {kinds}"


def _differs(result: torch.Tensor, answer: torch.Tensor) -> torch.Tensor:
    return result.ne(answer).any()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
