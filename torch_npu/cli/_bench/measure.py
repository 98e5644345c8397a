"""Times and checks a collective, whichever library carries it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from torch_npu.cli._bench.cases import UNWRITTEN, Case

_MIN_ITERATIONS = 3
_SETTLING_CALLS = 3  # They may connect, and map or move memory, so they predict nothing.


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


class TimedLoop:
    """Calls of one case that fill about ``seconds``. All ranks must use theirs together."""

    def __init__(self, comm: Communicator, case: Case, seconds: float) -> None:
        self._comm = comm
        self._values, self._expected = case.input(comm.rank), case.expected_output(comm.rank)
        self._source = self._output = comm.copy_in(self._values)
        if not case.in_place:
            self._output = comm.copy_in(torch.zeros_like(self._expected))
        self._call = comm.bind(case.op, self._output, self._source)

        self.repeat(_SETTLING_CALLS)
        self.iterations = 1
        while True:
            # The better of two, since one delay would end this early.
            latency = min(self.seconds_per_call() for _ in range(2))
            if latency * self.iterations >= seconds / 8:
                break
            self.iterations *= 4
        self.iterations = max(_MIN_ITERATIONS, round(seconds / latency))

    def repeat(self, times: int) -> None:
        """Make the call so often."""
        call = self._call
        for _ in range(times):
            call()

    def seconds_per_call(self) -> float:
        """Run the loop, and return the mean on the slowest rank."""
        self._comm.barrier()
        self._comm.synchronize()
        start = time.perf_counter()
        self.repeat(self.iterations)
        self._comm.synchronize()
        seconds = time.perf_counter() - start
        self._comm.barrier()  # Or what follows would delay the ranks that share this one's core.
        return max(self._comm.share(seconds)) / self.iterations

    def count_wrong(self) -> int:
        """Make one more call, and return how many elements of all ranks are wrong."""
        # Start afresh: sums in place have overflowed, and an earlier call's output must not pass.
        self._output.fill_(UNWRITTEN)
        self._source.copy_(self._values)
        self._call()
        wrong = int((self._output.cpu() != self._expected).count_nonzero())
        return int(sum(self._comm.share(wrong)))


def measure(comm: Communicator, case: Case, seconds: float) -> Result:
    """Time ``case`` for about ``seconds``, then check it. All ranks must call this together."""
    loop = TimedLoop(comm, case, seconds)
    latency = loop.seconds_per_call()
    bandwidth = case.size / latency / 1e9
    return Result(
        op=case.op,
        size_bytes=case.size,
        count=case.count,
        iterations=loop.iterations,
        time_us=latency * 1e6,
        algbw_gb_s=bandwidth,
        busbw_gb_s=bandwidth * case.bus_factor,
        wrong=loop.count_wrong(),
    )
