"""How the nodes of one round come to the same decision, through that round's store."""

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousInfo

from torch_npu_launcher.state._codec import MalformedError, decode, encode
from torch_npu_launcher.util._waiting import (
    POLL_SECONDS,
    Stopwatch,
    in_background,
    result_of,
    try_for,
)

# How long a node has to answer once the round is over, before it counts as lost.
ANSWER_SECONDS = 8
_PING_SECONDS = 4  # For a node whose ranks the watchdog has lost too.
_LEAVING_SECONDS = 5
_DECIDERS = 2  # So that one may leave without delaying the rest.
_ENDED_BY = "launcher/alarm"
_Mine = TypeVar("_Mine")
_Agreed = TypeVar("_Agreed")


class RoundConsensus:
    """Agreements among the nodes of one round, and the signal that ends it.

    Threads: one polls for the round's end and for pings, and each use of the store gets one. All
    end with `close`. `is_over` asks the rendezvous. It runs on the main thread in every wait, and
    may raise. An outage of the store that is shorter than `lease` ends no wait.
    """

    def __init__(self, info: RendezvousInfo, is_over: Callable[[], bool], lease: float = 0) -> None:
        self.index, self.size = info.rank, info.world_size
        self._store: Any = info.store
        self._is_over = is_over
        self._limit = lease + 3 * ANSWER_SECONDS
        self._interval = max(POLL_SECONDS, self.size / 1000)
        self._ended = threading.Event()
        self._closed = threading.Event()
        self._last_topic = ""
        self._since_over: Stopwatch | None = None
        self._seconds_over = 0.0
        self._pings: dict[int, Future[None]] = {}
        self._silent: set[int] = set()
        if self.size > 1:
            in_background(self._listen)

    def close(self) -> None:
        """Ends the threads of this round."""
        self._closed.set()

    def is_over(self) -> bool:
        """Whether the rendezvous or any node has ended the round. Never blocks."""
        if (self._is_over() or self._ended.is_set()) and not self._since_over:
            self._since_over = Stopwatch()
        if self._since_over:
            self._seconds_over = self._since_over.read()
        return self._since_over is not None

    def is_silent(self, node: int) -> bool:
        """Whether a launcher leaves a ping unanswered. Sends one if need be, and never blocks.

        No agreement waits for a node while it does.
        """
        if node != self.index and (node not in self._pings or self._pings[node].done()):
            self._pings[node] = in_background(lambda: self._ping(node))
        return node in self._silent

    def end_round(self) -> bool:
        """Ends the round for all, and returns whether this node was the first to."""
        self._ended.set()
        return self.call_with_retries(self._claim_end)

    def call_with_retries(self, call: Callable[[], _Agreed]) -> _Agreed:
        """Makes a call to the rendezvous, and again if an outage breaks it."""
        return self._wait_for(lambda: self._retry(call))

    def agree(
        self,
        topic: str,
        mine: _Mine,
        decide: Callable[[list[_Mine | None]], _Agreed],
        kind: type[_Agreed],
    ) -> _Agreed:
        """Every node gets the same answer: that of whichever node first posts one.

        `decide` gets each node's message, or None for one that the round has ended without.
        """
        self._last_topic = topic
        messages: dict[int, _Mine] = {self.index: mine}

        waited: Stopwatch | None = None

        def exchange() -> _Agreed:
            self._retry(lambda: self._post(topic, mine))
            while (agreed := self._retry(attempt)) is None:
                self._pause()
            with contextlib.suppress(Exception):
                self._store.set(f"launcher/{topic}/read/{self.index}", "1")
            return decode(kind, agreed)

        def attempt() -> bytes | None:
            nonlocal waited
            key = f"launcher/{topic}/agreed"
            if self._store.check([key]):
                return bytes(self._store.get(key))
            # The first nodes decide, so that traffic is linear. The others step in if need be.
            is_reserve = self.index >= _DECIDERS
            # Read only when the store has answered, so an outage makes nobody late.
            waited = waited or (Stopwatch() if self._since_over else None)
            is_late = waited is not None and waited.read() > ANSWER_SECONDS + is_reserve
            if is_reserve and not is_late:
                return None
            for node in range(self.size):
                if node not in messages and self._store.check([f"launcher/{topic}/{node}"]):
                    messages[node] = decode(type(mine), self._store.get(f"launcher/{topic}/{node}"))
                if node not in messages and node not in self._silent and not is_late:
                    return None
            decision = decide([messages.get(node) for node in range(self.size)])
            return bytes(self._store.compare_set(key, "", encode(decision)))

        return self._wait_for(exchange)

    def announce_leaving(
        self, topic: str, message: Callable[[bool], object], must_hurry: Callable[[], bool]
    ) -> None:
        """Ends the round and posts a last message, made from whether it was first, if it can."""
        self._last_topic = topic

        def post() -> None:
            self._post(topic, message(self._claim_end()))
            self._store.set(f"launcher/{topic}/read/{self.index}", "1")

        try_for(_LEAVING_SECONDS, post, must_hurry)

    def await_readers(self) -> None:
        """Lets the others read the last decision, since the store may end with this node."""

        def wait() -> None:
            keys = [f"launcher/{self._last_topic}/read/{node}" for node in range(self.size)]
            while not self._store.check(keys):
                self._pause()

        if self._last_topic:
            try_for(_LEAVING_SECONDS, wait)

    def _claim_end(self) -> bool:
        return bool(self._store.compare_set(_ENDED_BY, "", str(self.index)) == b"%d" % self.index)

    def _post(self, topic: str, message: object) -> None:
        self._store.set(f"launcher/{topic}/{self.index}", encode(message))

    def _listen(self) -> None:
        def look() -> None:
            if not self._ended.is_set() and self._store.check([_ENDED_BY]):
                self._ended.set()
            if self._store.check([f"launcher/ping/{self.index}"]):
                self._store.delete_key(f"launcher/ping/{self.index}")
                self._store.set(f"launcher/pong/{self.index}", uuid.uuid4().hex)

        while True:
            self._retry(look)
            self._pause(4)

    def _ping(self, node: int) -> None:
        def pong() -> bytes:
            key = f"launcher/pong/{node}"
            return self._store.get(key) if self._store.check([key]) else b""

        before = self._retry(pong)
        self._retry(lambda: self._store.set(f"launcher/ping/{node}", "1"))
        waited = Stopwatch()  # Read only when the store has answered.
        while self._retry(pong) == before:
            if waited.read() > _PING_SECONDS + 8 * self._interval:
                self._silent.add(node)
            self._pause(4)
        self._silent.discard(node)

    def _wait_for(self, call: Callable[[], _Agreed]) -> _Agreed:
        def tick() -> None:
            if self.is_over() and self._seconds_over > self._limit:
                raise RendezvousConnectionError("the store of this round does not answer")

        return result_of(call, tick)

    def _retry(self, call: Callable[[], _Agreed]) -> _Agreed:
        """An outage ends nothing here. The rendezvous says when it has lasted too long."""
        while True:
            try:
                return call()
            except MalformedError:
                raise
            except Exception:
                self._pause(10)

    def _pause(self, intervals: int = 1) -> None:
        if self._closed.wait(intervals * self._interval):
            raise RendezvousConnectionError("the round has ended")
