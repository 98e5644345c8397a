"""How the nodes of one round come to the same decision, through that round's store.

What takes many requests is done by a few nodes, and the rest only read the result. So the
requests of a round grow with the number of its nodes, and not with the square.
"""

import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousInfo

from torch_npu_launcher.rendezvous._channel import Channel, PolledChannel
from torch_npu_launcher.state._codec import MalformedError, decode, encode
from torch_npu_launcher.util._errors import StoreFullError
from torch_npu_launcher.util._waiting import (
    POLL_SECONDS,
    Stopwatch,
    in_background,
    poll_seconds,
    result_of,
    try_for,
)

# How long a node has to answer once the round is over, before it counts as lost.
ANSWER_SECONDS = 8
_QUIET_SECONDS = 2  # Nor does it while other answers are still coming in.
_PING_SECONDS = 4  # For a node whose ranks the watchdog has lost too.
_LEAVING_SECONDS = 5
_DECIDERS = 2  # So that one may leave without delaying the rest.
_RESERVE_SECONDS = 0.75  # After which one more node joins them.
_ENDED_BY = "alarm"
_Mine = TypeVar("_Mine")
_Agreed = TypeVar("_Agreed")


class RoundConsensus:
    """Agreements among the nodes of one round, and the signal that ends it.

    Threads: one listens for the round's end and for pings, and each use of the store gets one. All
    end with `close`. `is_over` asks the rendezvous. It runs on the main thread in every wait, and
    may raise. An outage of the store that is shorter than `lease` ends no wait.
    """

    def __init__(self, info: RendezvousInfo, is_over: Callable[[], bool], lease: float = 0) -> None:
        self.index, self.size = info.rank, info.world_size
        # Whether this node does for all what only a few need to do, such as keeping the history.
        self.is_decider = self.index < _DECIDERS
        watched = getattr(info.store, "channel", None)
        self._channel: Channel = watched or PolledChannel(info.store, self.size)
        self._is_over = is_over
        self._limit = lease + 3 * ANSWER_SECONDS
        # Where any one node will do, each waits this long for a lower one to have done it.
        self._deference = math.log2(max(self.index, 1)) / 4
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
        if self._silent:  # All nodes learn that at once.
            self._ended.wait(self._deference)
        self._ended.set()
        return self.call_with_retries(lambda: self._claim(_ENDED_BY))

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

        def exchange() -> _Agreed:
            self._retry(lambda: self._channel.post(topic, self.index, encode(mine)))
            agreed = self._await_decision(topic) or self._decide(topic, mine, decide)
            with contextlib.suppress(Exception):
                self._mark_as_read(topic)
            return decode(kind, agreed)

        return self._wait_for(exchange)

    def announce_leaving(
        self, topic: str, message: Callable[[bool], object], must_hurry: Callable[[], bool]
    ) -> None:
        """Ends the round and posts a last message, made from whether it was first, if it can."""
        self._last_topic = topic

        def post() -> None:
            self._channel.post(topic, self.index, encode(message(self._claim(_ENDED_BY))))
            self._mark_as_read(topic)

        try_for(_LEAVING_SECONDS, post, must_hurry)

    def await_readers(self) -> None:
        """Lets the others read the last decision, if the store may end with this node."""

        def wait() -> None:
            for node in range(self.size):
                while not self._channel.read(f"{self._last_topic}/read/{node}"):
                    self._pause()

        if self._last_topic and not self._channel.is_watched:
            try_for(_LEAVING_SECONDS, wait)

    def _mark_as_read(self, topic: str) -> None:
        if not self._channel.is_watched:
            self._channel.post(f"{topic}/read", self.index, "1")

    def _claim(self, key: str) -> bool:
        """Whether this node is the first to ask."""
        own = b"%d" % self.index
        return (self._channel.read(key) or self._channel.swap(key, b"", own)) == own

    def _await_decision(self, topic: str) -> bytes:
        """Empty if this node must decide. The deciders may be lost, so others join one by one."""

        def agreed() -> bytes:
            return self._channel.read(f"{topic}/agreed")

        waited, turn = None, 0
        while not self.is_decider:
            if decision := self._retry(agreed):
                return decision
            waited = waited or (Stopwatch() if self._since_over else None)
            due = _RESERVE_SECONDS + self._deference + turn * ANSWER_SECONDS
            if waited and waited.read() > due:
                turn += 1
                self.is_decider = self._retry(
                    functools.partial(self._claim, f"{topic}/reserve/{turn}")
                )
            else:
                self._await_news(agreed)
        return b""

    def _decide(
        self, topic: str, mine: _Mine, decide: Callable[[list[_Mine | None]], object]
    ) -> bytes:
        key, messages = f"{topic}/agreed", {self.index: mine}
        waited: Stopwatch | None = None
        heard_at = 0.0

        def attempt() -> bytes:
            nonlocal waited, heard_at
            if agreed := self._channel.read(key):
                return agreed
            posts = self._channel.collect(topic, [n for n in range(self.size) if n not in messages])
            # Read only when the store has answered, so an outage makes nobody late.
            waited = waited or (Stopwatch() if self._since_over else None)
            seconds = waited.read() if waited else 0
            for node, post in posts:
                if post is not None:
                    messages[node], heard_at = decode(type(mine), post), seconds
                elif node not in self._silent and seconds < ANSWER_SECONDS - _QUIET_SECONDS:
                    return b""
            is_late = seconds > max(ANSWER_SECONDS, heard_at + _QUIET_SECONDS)
            if len(self._silent.union(messages)) < self.size and not is_late:
                return b""
            decision = decide([messages.get(node) for node in range(self.size)])
            return self._channel.swap(key, b"", encode(decision).encode())

        while not (agreed := self._retry(attempt)):
            self._pause()
        return agreed

    def _listen(self) -> None:
        read, ping, pong = self._channel.read, f"ping/{self.index}", f"pong/{self.index}"

        def has_ended() -> bool:
            return not self._ended.is_set() and bool(read(_ENDED_BY))

        def look() -> None:
            if has_ended():
                self._ended.set()
            if (asked := read(ping)) and asked != (answered := read(pong)):
                self._channel.swap(pong, answered, asked)
                self._pause(4)

        while True:
            try:
                self._retry(look)
            except StoreFullError:  # That is no reason to end a round that works.
                self._pause(10)
            self._await_news(lambda: has_ended() or read(ping) != read(pong), 4, seconds=5)

    def _ping(self, node: int) -> None:
        """One node sends the ping and times it. All others take its word."""
        channel, token = self._channel, uuid.uuid4().hex.encode()
        ping, pong, silent = (f"{name}/{node}" for name in ("ping", "pong", "silent"))
        before, waited = self._retry(lambda: channel.read(pong)), Stopwatch()
        is_timing, timed, since = False, b"", 0.0
        lag = 8 * (POLL_SECONDS if channel.is_watched else channel.interval)  # Of a listener.

        def has_news() -> bool:
            is_silent = channel.read(silent) == channel.read(ping) != before
            return channel.read(pong) != before or (is_silent and node not in self._silent)

        def is_answered() -> bool:
            nonlocal waited, is_timing, timed, since
            if (channel.fetch if is_timing else channel.read)(pong) != before:
                return True
            if is_timing:
                # Read only when the store has answered.
                if waited.read() > _PING_SECONDS + lag:
                    channel.swap(silent, channel.read(silent), token)
                    self._silent.add(node)
                    is_timing = False
            elif (asked := channel.read(ping)) in (b"", before):
                if waited.read() >= self._deference:
                    is_timing, waited = channel.swap(ping, asked, token) == token, Stopwatch()
                    self._pause()
            elif channel.read(silent) == asked:
                self._silent.add(node)
            elif asked == token:  # The reply to that swap was lost.
                is_timing, waited = True, Stopwatch()
            elif asked != timed:
                timed, since = asked, time.monotonic()
            elif time.monotonic() > since + 2 * (_PING_SECONDS + lag) + self._deference:
                # The node that was timing it has gone too.
                is_timing, waited = channel.swap(ping, asked, token) == token, Stopwatch()
            return False

        with contextlib.suppress(StoreFullError):
            while not self._retry(is_answered):
                if is_timing:
                    self._pause(1 if channel.is_watched else 4)
                else:
                    is_sent = channel.is_watched and channel.read(ping) not in (b"", before)
                    self._await_news(has_news, 4, seconds=5 if is_sent else 0)
        self._silent.discard(node)
        self._pause(10)

    def _wait_for(self, call: Callable[[], _Agreed]) -> _Agreed:
        def tick() -> None:
            if self.is_over() and self._seconds_over > self._limit:
                raise RendezvousConnectionError("the store of this round does not answer")

        return result_of(call, tick, poll_seconds(self.size))

    def _retry(self, call: Callable[[], _Agreed]) -> _Agreed:
        """An outage ends nothing here. The rendezvous says when it has lasted too long."""
        while True:
            try:
                return call()
            except (MalformedError, StoreFullError):
                raise
            except Exception:
                self._pause(10)

    def _await_news(
        self, has_come: Callable[[], object], intervals: int = 1, seconds: float = 0
    ) -> None:
        """Pauses for `intervals`. On a watched channel it waits up to `seconds` for news."""
        self._channel.wait_until(has_come, seconds or poll_seconds(self.size))
        self._pause(0 if self._channel.is_watched else intervals)

    def _pause(self, intervals: int = 1) -> None:
        if self._closed.wait(intervals * self._channel.interval):
            raise RendezvousConnectionError("the round has ended")
