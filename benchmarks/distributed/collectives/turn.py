"""One contender's job: its cases at one number of ranks."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch_npu._local_job import Member
from torch_npu.cli import _launch
from torch_npu.cli._bench.cases import Case
from torch_npu.cli._bench.measure import Communicator, Result, measure

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
CORES = len(os.sched_getaffinity(0))
BUILD = Path(__file__).resolve().parents[3] / "build/benchmarks"


@dataclass(frozen=True)
class Turn:
    """`seconds` is the length of each timed loop."""

    ranks: int
    cases: list[Case]
    seconds: float

    @property
    def timeout(self) -> timedelta:
        """For one case."""
        return timedelta(seconds=60 + 2 * self.seconds)

    def measure(self, comm: Communicator) -> list[Result]:
        """One rank's part."""
        return [measure(comm, case, self.seconds) for case in self.cases]

    def on_forked_ranks(self, work: Callable[[Member], list[Result]]) -> list[Result]:
        """Returns what `work` returns on rank 0."""
        return _launch.run_ranks(work, self.ranks, self.timeout, steps=len(self.cases))
