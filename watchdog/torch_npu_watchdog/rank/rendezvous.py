"""How a job's ranks find each other through its store, and learn who is on which node.

A store outlives groups and restarts, so any key may be left over from before, or be put back by a
stranger. Only signed keys under a random token count, and a rank learns the token in answer to a
random greeting of its own. Rank 0 gathers, and only one rank of each node fetches the roster, so
traffic does not grow with the square of the ranks.
"""

import contextlib
import hmac
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from torch_npu_watchdog.board.records import Node, Roster, pack_ranks, unpack_ranks
from torch_npu_watchdog.clock import RunningClock
from torch_npu_watchdog.rank import address, identity

_ABSENT = b"(absent)"
_SIGNATURE_BYTES = 32
_REPOST_PERIOD = 0.25

_T = TypeVar("_T")


class MissingRanks(NamedTuple):
    """The ranks that the rendezvous still waits for, by their numbers in the group."""

    missing: list[int]
    with_other_secret: list[int]  # Of the missing.
    token: str  # The same for all who are present.


class NodeAssignment(msgspec.Struct):
    """What rank 0 tells each rank."""

    job: str
    node: int
    local_index: int
    roster: Roster | None = None  # For the node's first rank.


class _Reply(msgspec.Struct):
    token: str
    machine: str


class _RankInfo(msgspec.Struct):
    node: str
    host: str
    pid: int
    port: int
    address: str  # Empty on rank 0's machine.


class _MissingRanksRecord(msgspec.Struct):
    token: str
    missing: list[int]
    with_other_secret: list[int]


class Rendezvous:
    """`observe` is told again and again how long this rank has waited, and may raise."""

    def __init__(
        self,
        store: Any,
        secret: bytes,
        name: str,
        ranks: list[int],
        rank: int,
        observe: Callable[[float, Callable[[], MissingRanks]], None],
    ) -> None:
        self._store, self._ranks, self._rank, self._observe = store, ranks, rank, observe
        self._key = hmac.digest(secret, f"{name} {pack_ranks(ranks)}".encode(), "sha256")
        self._token = os.urandom(8).hex()
        self._has_reply = rank == 0
        self._missing = list(range(1, len(ranks)))  # As far as rank 0 knows.
        self._posted: dict[str, bytes] = {}
        self._clock = RunningClock()

    def run(self, port: int) -> NodeAssignment:
        """Gives this rank its node.

        Blocks until all have called it. `port` is free for the monitor of this rank's node.
        """
        info = _RankInfo(identity.node(), identity.host(), os.getpid(), port, "")
        # The keys of a rank that gives up stay, so that the others do not miss it too.
        if len(self._ranks) > 1:
            self._post(f"greeting/{self._rank}", self._token)
        return self._register(info) if self._rank else self._gather(info)

    def _register(self, info: _RankInfo) -> NodeAssignment:
        reply = self._await_key(f"reply/{self._token}", _Reply)
        self._token, self._has_reply = reply.token, True
        if reply.machine != identity.machine():
            info.address = address.for_monitor(address.store_host(self._store))
        self._post(f"{self._token}/card/{self._rank}", info)
        assignment = self._await_key(f"{self._token}/place/{self._rank}", NodeAssignment)
        if not assignment.job.isalnum():  # It goes into paths, and a job may have no secret.
            raise ValueError(f"The store holds a job token that no rank made: {assignment.job!r}")
        self._withdraw_all()
        self._post(f"{self._token}/done/{self._rank}", True)
        return assignment

    def _gather(self, own: _RankInfo) -> NodeAssignment:
        infos, greetings = {0: own}, dict[int, str]()

        def has_info(rank: int) -> bool:
            if rank in greetings and (info := self._read(f"{self._token}/card/{rank}", _RankInfo)):
                infos[rank] = info
                self._withdraw(f"reply/{greetings[rank]}")
                return True
            # A greeting that changes was a leftover.
            if (greeting := self._read(f"greeting/{rank}", str)) and greeting != greetings.get(
                rank
            ):
                greetings[rank] = greeting
                self._post(f"reply/{greeting}", _Reply(self._token, identity.machine()))
            return False

        def is_done(rank: int) -> bool:
            if done := bool(self._read(f"{self._token}/done/{rank}", bool)):
                self._store.delete_key(f"watchdog/{self._token}/done/{rank}")
            return done

        self._await_each(has_info)
        assignments = self._assign([infos[rank] for rank in sorted(infos)])
        for rank, assignment in enumerate(assignments[1:], 1):
            self._post(f"{self._token}/place/{rank}", assignment)
        self._missing = list(range(1, len(self._ranks)))
        self._await_each(is_done)  # Rank 0 may host the store, so it stays until they have read.
        self._withdraw_all()
        return assignments[0]

    def _assign(self, infos: list[_RankInfo]) -> list[NodeAssignment]:
        remote = next((info.address for info in infos if info.address), None)
        here = address.for_monitor(remote) if remote else "127.0.0.1"
        numbers: dict[str, int] = {}
        nodes: list[Node] = []
        salt, assignments = os.urandom(16).hex(), []
        for rank, info in zip(self._ranks, infos, strict=True):
            number, roster = numbers.setdefault(info.node, len(nodes)), None
            if number == len(nodes):
                nodes.append(Node(info.host, info.address or here, info.port, [], []))
                roster = Roster(self._token, salt, number, nodes)
            assignments.append(
                NodeAssignment(self._token, number, len(nodes[number].ranks), roster)
            )
            nodes[number].ranks.append(rank)
            nodes[number].pids.append(info.pid)
        return assignments

    def _await_each(self, has_come: Callable[[int], bool]) -> None:
        def all_have() -> bool:
            self._missing = [rank for rank in self._missing if not has_come(rank)]
            return not self._missing

        self._await(all_have)

    def _await_key(self, key: str, kind: type[_T]) -> _T:
        return self._await(lambda: self._read(key, kind))

    def _await(self, attempt: Callable[[], _T | None]) -> _T:
        # The more ranks poll, the more seldom each does.
        size, pause = len(self._ranks), 0.0005
        longest_pause = min(0.02 + size / 20_000, _REPOST_PERIOD)
        repost_at = self._clock.now() + _REPOST_PERIOD
        while not (result := attempt()):
            if (now := self._clock.now()) >= repost_at:
                repost_at = now + _REPOST_PERIOD + size / 2000
                self._restore()
                self._post_missing_ranks()
            self._observe(now, self._find_missing_ranks)
            time.sleep(pause := min(1.3 * pause, longest_pause))
        return result

    def _restore(self) -> None:
        for key, value in self._posted.items():
            if self._raw(key) != value:
                self._store.set(f"watchdog/{key}", value)

    def _post_missing_ranks(self) -> None:
        """Only the lowest rank that has come looks for all the others."""
        if self._rank == 0:
            missing = self._missing
        elif self._has_reply or any(map(self._has_arrived, reversed(range(self._rank)))):
            self._posted.pop("roll", None)
            return
        else:
            missing = [rank for rank in range(len(self._ranks)) if not self._has_arrived(rank)]
        # The first few say enough.
        with_other_secret = [
            rank for rank in missing[:16] if self._has_other_secret(f"greeting/{rank}")
        ]
        self._post("roll", _MissingRanksRecord(self._token, pack_ranks(missing), with_other_secret))

    def _find_missing_ranks(self) -> MissingRanks:
        if self._rank == 0:
            self._post_missing_ranks()
        listed = self._read("roll", _MissingRanksRecord)
        if not self._has_reply and self._has_other_secret("greeting/0"):
            return MissingRanks([0], [0], self._token)
        if listed is None or (self._has_reply and listed.token != self._token):
            return MissingRanks([] if self._has_reply else [0], [], self._token)
        missing = {*unpack_ranks(listed.missing), *([] if self._has_reply else [0])} - {self._rank}
        return MissingRanks(sorted(missing), listed.with_other_secret, listed.token)

    def _has_arrived(self, rank: int) -> bool:
        return self._read(f"greeting/{rank}", str) is not None

    def _has_other_secret(self, key: str) -> bool:
        return bool(raw := self._raw(key)) and self._verified(key, raw) is None

    def _post(self, key: str, value: object) -> None:
        text = msgspec.msgpack.encode(value)
        self._posted[key] = self._signature(key, text) + text
        self._store.set(f"watchdog/{key}", self._posted[key])

    def _withdraw(self, key: str) -> None:
        del self._posted[key]
        self._store.delete_key(f"watchdog/{key}")

    def _withdraw_all(self) -> None:
        for key in list(self._posted):
            self._withdraw(key)

    def _read(self, key: str, kind: type[_T]) -> _T | None:
        with contextlib.suppress(ValueError):
            return msgspec.msgpack.decode(self._verified(key, self._raw(key)) or b"", type=kind)
        return None

    def _raw(self, key: str) -> bytes:
        """For an absent key, a compare-and-set returns what was expected. `get` would wait."""
        raw: bytes = self._store.compare_set(f"watchdog/{key}", _ABSENT, _ABSENT)
        return b"" if raw == _ABSENT else raw

    def _verified(self, key: str, raw: bytes) -> bytes | None:
        signature, text = raw[:_SIGNATURE_BYTES], raw[_SIGNATURE_BYTES:]
        return text if hmac.compare_digest(signature, self._signature(key, text)) else None

    def _signature(self, key: str, text: bytes) -> bytes:
        return hmac.digest(self._key, f"{key}\0".encode() + text, "sha256")
