"""One contender's ranks. They sleep until they get a request, so all can be up at once."""

import contextlib
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Client, Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from torch_npu._local_job import Member
from torch_npu.cli import _launch
from torch_npu.cli._bench.cases import Case
from torch_npu.cli._bench.measure import Communicator, TimedLoop
from torch_npu_watchdog.cli.errors import CommandError

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
CORES = len(os.sched_getaffinity(0))
BUILD = Path(__file__).resolve().parents[3] / "build/benchmarks"
TIMEOUT = timedelta(minutes=5)  # For starting, and for each request.
LIFETIME = timedelta(days=1)


class Job(Protocol):
    """Takes one case at a time."""

    def prepare(self, case: Case, seconds: float) -> None:
        """Makes a loop of about that length."""

    def time(self) -> float:
        """Runs the loop, and gives the microseconds per call."""

    def count_wrong(self) -> int:
        """How many elements one more call gets wrong."""


def serve(comm: Communicator, address: str) -> None:
    """One rank's part in a `job_of`."""
    with Client(address) as parent:
        while request := parent.recv():
            match request:
                case ("prepare", case, seconds):
                    loop = TimedLoop(comm, case, seconds)
                    parent.send(None)
                case "time":
                    loop.repeat(loop.iterations // 2 + 1)  # The others have had the caches.
                    parent.send(1e6 * loop.seconds_per_call())
                case "check":
                    parent.send(loop.count_wrong())


def pin(rank: int) -> None:
    """Gives the ranks the cores in turn, or the kernel could leave more on one for a whole turn."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank % CORES]})


def fork_ranks(work: Callable[[Member], None], ranks: int) -> None:
    """Returns when `work` has, on all of them."""
    _launch.run_ranks(work, ranks, LIFETIME, steps=0)


class _Ranks:
    def __init__(self, launcher: BaseProcess, listener: socket.socket, ranks: int) -> None:
        self._launcher = launcher
        self._ranks = []
        for _ in range(ranks):
            self._await(listener)
            self._ranks.append(Connection(listener.accept()[0].detach()))

    def prepare(self, case: Case, seconds: float) -> None:
        self._ask(("prepare", case, seconds))

    def time(self) -> float:
        return float(self._ask("time"))

    def count_wrong(self) -> int:
        return int(self._ask("check"))

    def tell(self, request: object) -> None:
        for rank in self._ranks:
            rank.send(request)

    def _ask(self, request: object) -> Any:
        try:
            self.tell(request)
            for rank in self._ranks:
                self._await(rank)
                reply = rank.recv()
        except (EOFError, OSError):
            self._launcher.join(10)  # It prints the ranks' output.
            raise CommandError("a contender's ranks have failed") from None
        return reply

    def _await(self, source: Connection | socket.socket) -> None:
        if source not in wait([source, self._launcher.sentinel], TIMEOUT.total_seconds()):
            raise CommandError("a contender's ranks have failed, or do not answer")


@contextlib.contextmanager
def job_of(launch: Callable[[int, str], None], ranks: int) -> Iterator[Job]:
    """`launch` gets a process of its own, and runs so many ranks that `serve` at the address."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/ranks")
        listener.listen(ranks)
        launcher = multiprocessing.get_context("fork").Process(target=launch, args=(ranks, address))
        launcher.start()
        try:
            yield (job := _Ranks(launcher, listener, ranks))
            job.tell(None)
            launcher.join(TIMEOUT.total_seconds())
        finally:
            launcher.terminate()
            launcher.join(TIMEOUT.total_seconds())
