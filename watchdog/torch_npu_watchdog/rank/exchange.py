"""One rank's part in sending cards up the tree to rank 0, and its answers down again.

Each rank makes a bounded number of requests on average, and their longest chain grows with the
logarithm of the ranks. tree_exchange.h does the same for hccl.

A store outlives groups and restarts, so any key may be left over from before, or be put back by a
stranger. So a rank believes only signed keys under a random nonce of its own. The one exception is
its parent's greeting, which it keeps reading while it waits. Then it also restores those of its
keys that have changed. The keys of a rank that gives up stay, so that no other misses it.
"""

import os
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from torch_npu_watchdog.rank import tree
from torch_npu_watchdog.rank.key_waiter import KeyWaiter
from torch_npu_watchdog.rank.signed_store import SignedStore

GREETING = "greeting/{rank}"  # From when the rank comes until it answers its children.
REPORT = "{parent}/report/{rank}"
ANSWERS = "{nonce}/answers"
ROLL = "roll"
_COMMON = "{token}/common"
_DONE = "{nonce}/done"  # All that the rank speaks for are done with the store.

_T = TypeVar("_T")
_Steps = Generator[list[str] | None, None, _T]  # Yields the keys that it begins to wait for.


class Greeting(msgspec.Struct, array_like=True):
    nonce: str
    machine: str


class Report(msgspec.Struct, array_like=True):
    nonce: str
    cards: list[bytes]  # Of all that the rank speaks for.


class Answer(NamedTuple):
    text: bytes
    reads_common: bool


class Answers(msgspec.Struct, array_like=True):
    token: str
    answers: list[Answer]  # For all that the rank speaks for.


class Result(NamedTuple):
    token: str  # Random, and the same on all ranks.
    answer: bytes
    common: bytes | None


class Exchange:
    """For one thread at a time, which must close it.

    `make_card` is told whether the rank's parent is on another machine. Rank 0 calls `decide` with
    all cards, for each rank's answer and for a text that is stored once however many read it.
    """

    def __init__(
        self,
        store: SignedStore,
        rank: int,
        size: int,
        machine: str,
        make_card: Callable[[bool], bytes],
        decide: Callable[[list[bytes]], tuple[list[Answer], bytes]],
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._make_card, self._decide = make_card, decide
        self._own = Greeting(os.urandom(8).hex(), machine)
        self._parent: Greeting | None = None  # While this rank waits for its answer.
        self._cards: list[bytes] = []  # Of those below this rank.
        self._nonces: dict[int, str] = {}  # Of its children.
        self._posted: dict[str, bytes] = {}
        # The more ranks wait, the more seldom each asks, so that the store's load has a bound.
        self._repair_period = self._repair_at = 0.25 + size / 1000
        self._waiter = KeyWaiter(store, size)
        self._steps = self._run()

    def advance(self, waited: float, seconds: float) -> Result | None:
        """Does what can be done, and waits at most so many seconds for other ranks.

        `waited` is the caller's count of seconds since the first call.
        """
        if waited >= self._repair_at:
            self._repair_at = waited + self._repair_period
            self._repair()
        elif not self._waiter.wait(seconds):
            return None
        try:
            if keys := next(self._steps):
                self._waiter.expect(keys)
        except StopIteration as end:
            result: Result = end.value
            return result
        return None

    def close(self) -> None:
        """Ends the waiting."""
        self._steps.close()
        self._waiter.close()

    def _run(self) -> _Steps[Result]:
        levels, nonce = tree.levels(self._rank, self._size), self._own.nonce
        self._post(GREETING.format(rank=self._rank), self._own)
        for level in levels:
            keys = [REPORT.format(parent=nonce, rank=child) for child in level]
            for child, report in zip(level, (yield from self._await(keys, Report)), strict=True):
                self._nonces[child] = report.nonce
                self._cards += report.cards
        if self._rank:
            (parent,) = yield from self._await([self._parent_key()], Greeting)
            self._report_to(parent)
            yield (keys := [ANSWERS.format(nonce=nonce)])  # They cannot be there yet.
            (given,) = yield from self._await(keys, Answers, is_expected=True)
        else:
            answers, text = self._decide([self._make_card(False), *self._cards])
            given = Answers(nonce, answers)
            if any(each.reads_common for each in answers[1:]):
                self._post(_COMMON.format(token=nonce), text)
        self._pass_on(given)
        own, common = given.answers[0], None
        if own.reads_common and self._rank:
            (text,) = yield from self._await([_COMMON.format(token=given.token)], bytes)
        if own.reads_common:
            common = text
        # Rank 0 may host the store, so it stays until the others are done with it.
        for level in levels:
            nonces = [self._nonces[child] for child in level]
            yield from self._await([_DONE.format(nonce=each) for each in nonces], bool)
            for each in nonces:
                self._withdraw(ANSWERS.format(nonce=each))
                self._store.delete(_DONE.format(nonce=each))
        if self._rank:
            self._post(_DONE.format(nonce=nonce), True)
        elif levels:
            self._withdraw(_COMMON.format(token=nonce))
            self._store.delete(ROLL)
        return Result(given.token, own.text, common)

    def _await(
        self, keys: list[str], kind: type[_T], is_expected: bool = False
    ) -> _Steps[list[_T]]:
        values: list[_T] = []
        while True:
            if (is_expected and self._waiter.has_seen_keys) or self._store.has(*keys):
                values += self._read_until_unusable(keys[len(values) :], kind)
            if len(values) == len(keys):
                return values
            yield None if is_expected else keys
            is_expected = True

    def _read_until_unusable(self, keys: list[str], kind: type[_T]) -> Iterator[_T]:
        for key in keys:
            if (value := self._store.unsealed(key, self._store.raw(key), kind)) is None:
                return
            yield value

    def _report_to(self, parent: Greeting) -> None:
        self._withdraw_report()
        self._parent = parent
        cards = [self._make_card(parent.machine != self._own.machine), *self._cards]
        key = REPORT.format(parent=parent.nonce, rank=self._rank)
        self._post(key, Report(self._own.nonce, cards))

    def _withdraw_report(self) -> None:
        if self._parent:
            self._withdraw(REPORT.format(parent=self._parent.nonce, rank=self._rank))
        self._parent = None

    def _pass_on(self, given: Answers) -> None:
        # Before any child can come back for another exchange, and take it for that one's.
        self._withdraw(GREETING.format(rank=self._rank))
        for child, nonce in reversed(self._nonces.items()):  # The longest ways first.
            start = child - self._rank
            answers = given.answers[start : start + tree.span(child, self._size)]
            self._post(ANSWERS.format(nonce=nonce), Answers(given.token, answers))
        self._withdraw_report()

    def _repair(self) -> None:
        for key, raw in self._posted.items():
            if self._store.raw(key) != raw:
                self._store.set_raw(key, raw)
        # A greeting that changes was a leftover.
        parent = self._parent and self._store.read(self._parent_key(), Greeting)
        if parent and parent != self._parent:
            self._report_to(parent)

    def _parent_key(self) -> str:
        return GREETING.format(rank=tree.parent(self._rank))

    def _post(self, key: str, value: object) -> None:
        if self._size > 1:
            self._posted[key] = self._store.sealed(key, value)
            self._store.set_raw(key, self._posted[key])

    def _withdraw(self, key: str) -> None:
        if self._posted.pop(key, None):
            self._store.delete(key)
