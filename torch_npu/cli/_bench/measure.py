"""Times and checks a collective, whichever library carries it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from torch_npu.cli._bench.cases import UNWRITTEN, Case

_MIN_ITERATIONS = 3


class Communicator(Protocol):
    """One rank's end of the library under test."""

    rank: int

    def copy_in(self, values: torch.Tensor) -> torch.Tensor:
        """Copy CPU ``values`` to a new buffer of the kind that the library works on."""

    def bind(self, op: str, output: torch.Tensor, source: torch.Tensor) -> Callable[[], object]:
        """Make a blocking call of ``op``. In-place operations use ``output`` alone."""

    def barrier(self) -> None:
        """Wait for all ranks."""

    def synchronize(self) -> None:
        """Wait for the device to finish the calls made so far."""

    def share(self, value: float) -> list[float]:
        """Return every rank's ``value``."""


@dataclass(frozen=True)
class Result:
    """A measurement, the same on all ranks. Bandwidths are in 10^9 bytes per second."""

    op: str
    size_bytes: int
    count: int
    iterations: int
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int


def measure(comm: Communicator, case: Case, seconds: float) -> Result:
    """Time ``case`` for about ``seconds``, then check it. All ranks must call this together."""
    values, expected = case.input(comm.rank), case.expected_output(comm.rank)
    source = comm.copy_in(values)
    output = source if case.in_place else comm.copy_in(torch.zeros_like(expected))
    call = comm.bind(case.op, output, source)

    iterations = _warm_up(comm, call, seconds)
    latency = _time_loop(comm, call, iterations) / iterations

    # Start afresh: sums in place have overflowed, and an earlier call's output must not pass.
    output.fill_(UNWRITTEN)
    source.copy_(values)
    call()
    wrong = sum(comm.share(int((output.cpu() != expected).count_nonzero())))

    bandwidth = case.size / latency / 1e9
    return Result(
        op=case.op,
        size_bytes=case.size,
        count=case.count,
        iterations=iterations,
        time_us=latency * 1e6,
        algbw_gb_s=bandwidth,
        busbw_gb_s=bandwidth * case.bus_factor,
        wrong=int(wrong),
    )


def _warm_up(comm: Communicator, call: Callable[[], object], seconds: float) -> int:
    """Run ever longer loops, and return how many calls fill ``seconds``."""
    call()  # The first call may connect and map memory, so it predicts nothing.
    iterations = 1
    while (elapsed := _time_loop(comm, call, iterations)) < seconds / 8:
        iterations *= 4
    return max(_MIN_ITERATIONS, round(iterations * seconds / elapsed))


def _time_loop(comm: Communicator, call: Callable[[], object], iterations: int) -> float:
    """Return the seconds that the slowest rank took."""
    comm.barrier()
    comm.synchronize()
    start = time.perf_counter()
    for _ in range(iterations):
        call()
    comm.synchronize()
    return max(comm.share(time.perf_counter() - start))
