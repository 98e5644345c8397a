"""Finds out whom an exchange waits for, from what its ranks have left in the store."""

import time
from typing import NamedTuple

import msgspec

from torch_npu_watchdog.board.records import pack_ranks, unpack_ranks
from torch_npu_watchdog.rank import tree
from torch_npu_watchdog.rank.exchange import (
    ANSWERS,
    GREETING,
    REPORT,
    ROLL,
    Answers,
    Greeting,
    Report,
)
from torch_npu_watchdog.rank.signed_store import SignedStore

_MOST_SECRETS_CHECKED = 16
_MOST_LOOKS = 80
_SHORTEST_RENEWAL = 0.02
_SECONDS_TO_READ_AN_ANSWER = 0.5


class MissingRanks(NamedTuple):
    """The ranks that the rendezvous still waits for, by their numbers in the group."""

    missing: list[int]  # Or, if all have come, those that have stopped since.
    with_other_secret: list[int]  # Among the first few of those.
    token: str  # The same for all who are present.


class _SharedRoll(msgspec.Struct):
    time: float
    caller: int
    found: MissingRanks | None = None  # With packed ranks, once the call has ended.


class RollCall:
    """As one rank asks."""

    def __init__(self, store: SignedStore, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        # Long enough for a call that visits every rank, unless the store is slow.
        self.period = size / 2000
        self._claimed_at = 0.0

    def neighbours_with_other_secret(self) -> list[int]:
        """Those of its parent and children whose greeting is signed with another secret."""
        parent = [tree.parent(self._rank)] if self._rank else []
        return self._with_other_secret(parent + tree.children(self._rank, self._size))

    def find_missing(self) -> MissingRanks:
        """Ranks that ask at about the same time share one call.

        With many missing, each would cost as much as the whole exchange.
        """
        packed, with_other_secret, token = self._await_shared() or self._call_and_share()
        missing = [rank for rank in unpack_ranks(packed) if rank != self._rank]
        return MissingRanks(missing, with_other_secret, token)

    def _await_shared(self) -> MissingRanks | None:
        """None if this rank is to call. A node whose clock is off only calls by itself."""
        for look in range(1, _MOST_LOOKS):
            shared = self._store.unsealed(ROLL, raw := self._store.raw(ROLL), _SharedRoll)
            if shared is None or not abs(shared.time - time.time()) < self.period:
                if self._store.replace_raw(ROLL, raw, self._claim()):
                    break
            elif shared.found:
                return shared.found
            time.sleep(self.period * min(look, 5) / 10)
        return None

    def _claim(self) -> bytes:
        self._claimed_at = time.time()
        return self._store.sealed(ROLL, _SharedRoll(self._claimed_at, self._rank))

    def _call_and_share(self) -> MissingRanks:
        missing: list[int] = []
        answered: list[int] = []
        nonces: list[str] = []
        self._descend(0, missing, answered, nonces, has_parent_come=True)
        if answered:  # So all have come, and a rank without a greeting has passed the answers on.
            time.sleep(_SECONDS_TO_READ_AN_ANSWER)
            missing = [rank for rank in answered if self._greeting(rank)]
        with_other_secret = self._with_other_secret(missing[:_MOST_SECRETS_CHECKED])
        found = MissingRanks(pack_ranks(missing), with_other_secret, nonces[0] if nonces else "")
        shared = _SharedRoll(time.time(), self._rank, found)
        self._store.set_raw(ROLL, self._store.sealed(ROLL, shared))
        return found

    def _descend(
        self,
        rank: int,
        missing: list[int],
        answered: list[int],
        nonces: list[str],
        has_parent_come: bool,
    ) -> None:
        """Adds those that `rank` waits for, and those that have yet to read their answer."""
        if time.time() > self._claimed_at + max(self.period / 3, _SHORTEST_RENEWAL):
            self._store.set_raw(ROLL, self._claim())
        before, read = len(missing), self._store.read
        if greeting := self._greeting(rank):
            nonces.append(greeting.nonce)
            if read(ANSWERS.format(nonce=greeting.nonce), Answers):
                return answered.append(rank)
        else:
            missing.append(rank)
        for child in tree.children(rank, self._size):
            if not (greeting and read(REPORT.format(parent=greeting.nonce, rank=child), Report)):
                self._descend(child, missing, answered, nonces, greeting is not None)
        # Nothing keeps it from going on, so it has stopped or its greeting is a leftover.
        if len(missing) == before and has_parent_come:
            missing.append(rank)

    def _greeting(self, rank: int) -> Greeting | None:
        return self._store.read(GREETING.format(rank=rank), Greeting)

    def _with_other_secret(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if self._store.is_foreign(GREETING.format(rank=rank))]
