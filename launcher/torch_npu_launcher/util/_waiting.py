"""Waits that a signal can end, and a clock that stands still while this process is stopped.

A call to a store can block for ever in C++, where Python runs no signal handler. So such calls get
a thread, and the main thread only ever sleeps.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

from torch.distributed.elastic.multiprocessing import SignalException

POLL_SECONDS = 0.05
_THREAD_NAME = "launcher-store"
_T = TypeVar("_T")


class Stopwatch:
    """Must be read at least once a second. A longer gap is time in which nobody was looking."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = time.monotonic()

    def read(self) -> float:
        """The seconds since it was made, without the long gaps."""
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, 1)
        return self._seconds


class SignalHandler:
    """The first signal raises `SignalException`. Later ones cannot break the cleaning up."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._numbers = list(numbers)
        self._is_ending = False
        self.received: list[signal.Signals] = []

    def install(self) -> None:
        """Takes over the signals, also from handlers that PyTorch has set."""
        for number in self._numbers:
            signal.signal(number, self._handle)

    def check(self) -> None:
        """Raises again, in case a library has swallowed the exception."""
        if self.received and not self._is_ending:
            raise SignalException(f"got {self.received[0].name}", self.received[0])

    def defer(self) -> None:
        """From now on, signals are only recorded."""
        self._is_ending = True

    def _handle(self, number: int, frame: object) -> None:
        self.received.append(signal.Signals(number))
        if len(self.received) == 1:
            self.check()


def in_background(call: Callable[[], _T]) -> futures.Future[_T]:
    """Runs `call` on a daemon thread of its own."""
    future: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


def has_background_calls() -> bool:
    """Whether a call from `in_background` has yet to return."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


def poll_seconds(nodes: int) -> float:
    """How often a node looks up from a wait for the others. More of them take longer anyway."""
    return min(max(POLL_SECONDS, nodes / 1000), 0.9)


def result_of(
    call: Callable[[], _T], tick: Callable[[], object] = lambda: None, every: float = POLL_SECONDS
) -> _T:
    """Calls `tick`, which may raise, until `call` has returned."""
    future = in_background(call)
    while not futures.wait([future], every).done:
        tick()
    return future.result()


def try_for(
    seconds: float, call: Callable[[], object], must_hurry: Callable[[], bool] = lambda: False
) -> None:
    """Waits that long for a call whose failure changes nothing."""
    future, deadline = in_background(call), time.monotonic() + seconds
    while not (future.done() or must_hurry()) and time.monotonic() < deadline:
        futures.wait([future], POLL_SECONDS)
