"""A snapshot, indexed for the questions that diagnosis asks."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from torch_npu_watchdog.board.records import (
    Call,
    Membership,
    Queue,
    RankState,
    Snapshot,
    unpack_ranks,
)

# Heartbeats come ten times a second, so this much silence is more than a busy machine.
SILENCE = 1.5
_OTHER_END = {"send": "recv", "recv": "send"}


class OpState(IntEnum):
    """How far a rank has come with its part of an operation."""

    ABSENT = 0
    ENQUEUED = 1
    STARTED = 2
    COMPLETED = 3


@dataclass(eq=False)
class Group:
    name: str
    members: list[int]
    views: dict[int, Membership] = field(default_factory=dict)  # By rank.


class Waiter(NamedTuple):
    rank: RankState
    queue: Queue
    call: Call | None


@dataclass(eq=False)
class Wait:
    """An unfinished operation that some ranks wait for."""

    group: Group
    kind: str  # With `tag`, of the waiters' queue.
    tag: int
    owner: int  # For a transfer, the waiter; otherwise -1.
    sequence: int  # 0 for the group's creation.
    peers: list[int]  # Who else takes part. For a collective, all members.
    waiters: list[Waiter] = field(default_factory=list)
    waited: float = 0  # The longest.
    has_failed: bool = False
    has_timed_out: bool = False
    is_background: bool = True  # On all its waiters.

    @property
    def is_joining(self) -> bool:
        """Whether the operation is the group's creation."""
        return self.sequence == 0

    def queue_of(self, peer: int) -> Queue | None:
        """The queue in which a peer does its part."""
        if view := self.group.views.get(peer):
            kind = _OTHER_END.get(self.kind, "collective")
            for queue in view.queues:
                if queue.peer == self.owner and queue.kind == kind and queue.tag == self.tag:
                    return queue
        return None

    def call_of(self, peer: int) -> Call | None:
        """The call that a peer has made for this operation, if it shows one."""
        queue = self.queue_of(peer)
        return queue.call(self.sequence) if queue else None

    def state_of(self, peer: int) -> OpState:
        """How far a peer has come with this operation."""
        queue = self.queue_of(peer)
        if queue is None:
            return OpState.ABSENT
        if self.sequence == 0:
            return (
                OpState.STARTED if self.group.views[peer].state == "joining" else OpState.COMPLETED
            )
        if queue.completed >= self.sequence:
            return OpState.COMPLETED
        if queue.started >= self.sequence:
            return OpState.STARTED
        return OpState.ENQUEUED if queue.enqueued >= self.sequence else OpState.ABSENT


class JobIndex:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.ranks: dict[int, RankState] = {}
        self.groups: dict[str, Group] = {}
        self._waits: dict[tuple[Group, str, int, int, int, int], Wait] = {}
        for rank in snapshot.ranks:
            if self.ranks.setdefault(rank.rank, rank) is not rank:
                continue
            for view in rank.groups:
                group = self.groups.get(view.id)
                if group is None:
                    group = self.groups[view.id] = Group(view.name, unpack_ranks(view.members))
                group.views[rank.rank] = view
                if view.failure or (is_current(rank) and view.state != "left"):
                    self._add_waits(rank, view, group)
        self.waits = list(self._waits.values())
        self.spans_nodes = len({rank.node for rank in snapshot.ranks}) > 1
        # Then a verdict must end the job.
        self.has_timed_out = any(wait.has_timed_out for wait in self.waits)

    def _add_waits(self, rank: RankState, view: Membership, group: Group) -> None:
        queues = [queue for queue in view.queues if _is_waiting(view, queue)]
        if not queues and view.failure == "error":
            queues = view.queues[:1]  # A call that found its group failed has not been enqueued.
        for queue in queues:
            is_collective = queue.kind == "collective"
            sequence = 0 if view.state == "joining" else queue.completed + 1
            owner = -1 if is_collective else rank.rank
            key = group, queue.kind, queue.tag, owner, sequence, queue.peer
            wait = self._waits.get(key)
            if wait is None:
                peers = group.members if is_collective else [queue.peer]
                wait = self._waits[key] = Wait(*key[:5], peers)
            wait.waiters.append(Waiter(rank, queue, queue.call(sequence)))
            wait.waited = max(wait.waited, queue.waited)
            wait.is_background &= queue.background
            wait.has_failed |= bool(view.failure)
            wait.has_timed_out |= view.failure == "timeout" or self.snapshot.is_final

    def with_whole_nodes(self, ranks: set[int]) -> set[int]:
        """Adds the other ranks of their silent nodes.

        A node is silent as a whole, whichever of its ranks happen to be needed.
        """
        nodes = {self.ranks[rank].node for rank in ranks if self.ranks[rank].state == "unknown"}
        unknown = (rank for rank in self.ranks.values() if rank.state == "unknown")
        return ranks | {rank.rank for rank in unknown if rank.node in nodes and rank.node_silent}


def is_current(rank: RankState) -> bool:
    """Whether a rank's state is fresh.

    What a frozen or killed rank last said about waiting is out of date.
    """
    return rank.state == "running" and rank.silent < SILENCE and not rank.stale


def latest_call(rank: RankState) -> Call | None:
    """The call that a rank made last, in any group."""
    calls = [call for group in rank.groups for queue in group.queues for call in queue.calls]
    return min(reversed(calls), key=lambda call: call.age, default=None)


def _is_waiting(group: Membership, queue: Queue) -> bool:
    if queue.listens and not group.failure:
        return False
    is_open = queue.enqueued > queue.completed
    if queue.kind != "collective":
        return is_open and queue.awaited
    return is_open or group.state == "joining"
