"""What the ranks of a job say about themselves, and what is concluded from it.

These are JSON on the board, between monitors and in incident files, so a field may be added but
never changed. csrc/distributed/progress/rank_state.h mirrors those that a rank writes.

Ranks are global. Times are durations in seconds, each measured on one node's clock, and they leave
out any time in which the observer was stopped.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

MAX_RANKS = 1 << 20
INCIDENT_SCHEMA = 1
KINDS = (
    *("dead", "mismatch", "device_error", "nonfinite", "frozen", "unreachable"),
    *("deadlock", "stalled", "hung", "straggler"),
)
# The upper bounds of `Totals.buckets`. One more bucket holds the rest.
DURATION_BOUNDS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# A number of calls, and the rolling signature of that many.
Mark = tuple[int, int]


class Record(Struct, gc=False):
    """None refers to itself, and a large job's are too many for the cycle collector to visit."""


class Call(Record):
    op: str = ""  # "all_reduce", "send", ...; "new_group" while a group is being made.
    sequence: int = 0  # From 1, within its queue.
    count: int = 0  # Elements for each peer; -1 if they differ.
    dtype: str = ""
    reduction: str = ""
    root: int = -1
    tag: int = 0
    site: str = ""  # "train.py:12 in step"
    label: str = ""  # What it is for: "layers.7 in backward".
    age: float = 0  # Since it was made.
    # If `count` is -1: elements by rank of the group, or one number for all.
    sends: list[int] = []
    expects: list[int] = []
    waited: float = 0  # How long it has been waited for, or was until it ended.


class Queue(Record):
    """Calls in one order: a group's collectives, or its transfers of one peer and direction."""

    kind: str = "collective"  # Or "send" or "recv".
    peer: int = -1
    tag: int = 0  # If the backend matches transfers by their tags.
    enqueued: int = 0
    started: int = 0
    completed: int = 0  # A failed operation never counts as completed.
    # The next three are of operation `completed + 1`, if there is one.
    awaited: bool = False
    waited: float = 0
    timeout: float = 0
    calls: list[Call] = []  # The last completed one, the first few unfinished and the newest.
    # Whether its unfinished operations, or else its latest, are those of a background thread; and
    # whether that thread only waits to be sent something.
    background: bool = False
    listens: bool = False
    # At the latest multiple of each power of two, so ranks share one while their counts differ.
    marks: list[Mark] = []
    history: list[Call] = []  # From the flight recorder, if the rank was asked.

    @property
    def current(self) -> Call:
        """The oldest unfinished call, or else the last one."""
        sequence = min(self.completed + 1, self.enqueued)
        return self.call(sequence) or Call(sequence=sequence)

    def call(self, sequence: int) -> Call | None:
        """The call with this sequence number, if it is among those shown."""
        for call in self.calls:
            if call.sequence == sequence:
                return call
        return None


class Totals(Record):
    """The completed operations of one kind."""

    op: str = ""
    count: Count = 0
    bytes: Count = 0  # Of the inputs.
    seconds: float = 0
    buckets: list[Count] = []  # Not cumulative.


class Timings(Record):
    """Sums over the latest blocks of completed collectives, oldest first, in microseconds."""

    block: int = 1  # Collectives in each.
    blocks: Count = 0  # Since the group was made.
    work_us: list[Count] = []  # How long the rank had worked, not blocked, since the one before.
    wait_us: list[Count] = []  # How long the collective then took.


class Membership(Record):
    """One rank's view of one group."""

    id: str = ""  # Equal on all members, and never used again in the job.
    name: str = ""  # PyTorch's name: "0" for the default group.
    number: int = 0  # In this rank's flight recorder.
    members: list[int] = []  # In the group's order, as `pack_ranks` gives them.
    state: str = "open"  # Or "joining" or "left".
    failure: str = ""  # Or "timeout" or "error".
    failed_for: float = 0
    unchecked: bool = False  # Whether its transport can complete calls that disagree.
    queues: list[Queue] = []  # The first is that of the collectives.
    timings: list[Timings] = []
    totals: list[Totals] = []  # Only on the board.
    lacks_transfers: bool = False  # Whether it has made some that `queues` does not show.


class RankState(Record):
    rank: int = 0
    node: int = 0
    host: str = ""
    pid: int = 0
    device: int = 0
    state: str = "running"  # Or "exited", or "unknown" if there is no word from it.
    # How it is ending, if it has said: "finished", "exception" or "signal". One that has exited
    # without saying was killed.
    ending: str = ""
    fault: str = ""  # What it reports about itself: "device_error" or "nonfinite".
    detail: str = ""  # The text of its exception or fault.
    silent: float = 0  # Since its last sign of life.
    stale: bool = False  # Whether it lives and cannot report, as when it holds the GIL.
    node_silent: float = 0  # Since its node last answered.
    blocked: bool = False  # Whether its foreground waits for the device or for a group.
    waits_elsewhere: bool = False  # Whether that may be in another job of the process.
    paused: bool = False  # Whether it has asked not to be judged, as during a recovery.
    memory: Count = 0  # Allocated bytes.
    stack: str = ""  # Of its Python threads, if it was asked.
    groups: list[Membership] = []

    @property
    def has_failed_group(self) -> bool:
        """Whether one of its groups has failed. Then its exit is a consequence."""
        return any(group.failure for group in self.groups)

    @property
    def may_end_well(self) -> bool:
        """Whether it is leaving, after calls that the transport may have completed in disagreement.

        An exception may yet be handled."""
        has_marks = any(queue.marks for group in self.groups for queue in group.queues)
        return has_marks and self.ending in ("finished", "exception")

    @property
    def has_crashed(self) -> bool:
        """Whether it was killed or raised an exception, with no failed group to explain that."""
        is_over = self.ending == "exception" or (not self.ending and self.state == "exited")
        return is_over and not self.has_failed_group


class Snapshot(Record):
    ranks: list[RankState] = []  # A member of a group that is missing here has never registered.
    stall_limit: float = 30
    heartbeat_limit: float = 60  # 0 for none.
    # No more evidence will come, as for dumps read afterwards: judge whatever is unfinished.
    is_final: bool = False
    age: float = 0  # Since the monitors began to look into it.
    mismatch_age: float = 0  # Since they first saw ranks disagree.
    # Whether all monitors have been in touch. Otherwise a node's silence may be a firewall's doing.
    is_connected: bool = True


class Incident(Record):
    """The content of an incident file."""

    schema: int = INCIDENT_SCHEMA
    kind: str = ""
    fatal: bool = False
    culprit_ranks: list[int] = []
    suspect_ranks: list[int] = []
    summary: str = ""  # One line, with the kind and the culprits.
    report: str = ""  # The summary, the evidence and what to do next.
    run_id: str = ""
    job: str = ""  # With `number`, equal in all nodes' files of one incident.
    number: Count = 0
    time: float = 0  # Unix time, for people.
    resolved: bool = False  # A warning whose cause has gone.
    evidence: Snapshot = msgspec.field(default_factory=Snapshot)

    @property
    def named_ranks(self) -> list[int]:
        """The culprits, or else the suspects."""
        return self.culprit_ranks or self.suspect_ranks

    def without_evidence(self) -> "Incident":
        """A copy without the ranks' states, which are nearly all of its size."""
        return msgspec.structs.replace(self, evidence=Snapshot())


class KeptVerdict(Incident):
    """A fatal verdict as a node keeps it for its ranks, its launcher and its exporter."""

    message: str = ""  # The report, and where its file is.
    processes: list[int] = []  # The node's ranks, and those that they descend from.


class BoardInfo(Record):
    job: str = ""  # A token that no other attempt of any job has.
    run_id: str = ""
    size: int = 0  # Of the job.
    ranks: list[int] = []  # On this node.


class Node(Record):
    host: str
    address: str  # With `port`, where its monitor listens.
    port: int
    ranks: list[int]
    pids: list[int]


class Roster(Record):
    """Who is in a job, and where."""

    job: str
    salt: str  # Of the key with which its monitors sign.
    node: int  # The reader's own.
    nodes: list[Node]


class Launch(Record):
    """A call as it is made. A transport may abort the process before its next heartbeat."""

    group: str
    kind: str
    peer: int
    tag: int
    call: Call
    sequence: int


class TraceEntry(Record):
    group: int  # Its `Membership.number`.
    kind: str  # With `peer` and `tag`, its queue.
    peer: int
    call: Call
    state: str  # "scheduled", "started" or "completed".
    collectives: int  # The group's so far, with this one.
    transfers: int
    input_sizes: list[int] | None
    output_sizes: list[int] | None
    scalar_type: str  # "Float"
    created_ns: int  # Unix time. The next two are 0 until they happen.
    started_ns: int
    ended_ns: int
    timeout: float
    awaited: bool
    background: bool
    listens: bool
    tag: int = 0


class TracedGroup(Record):
    number: int
    name: str
    members: list[int]
    backend: str = "hccl"


class Trace(Record):
    """A rank's flight recorder."""

    rank: int = 0
    first: int = 0  # How many entries came before these.
    groups: list[TracedGroup] = []
    entries: list[TraceEntry] = []


def pack_ranks(ranks: Iterable[int]) -> list[int]:
    """Shortens a list of ranks to runs of three numbers: first, step, count."""
    runs: list[int] = []
    for rank in ranks:
        if runs and runs[-1] == 1:
            runs[-2:] = rank - runs[-3], 2
        elif runs and rank == runs[-3] + runs[-2] * runs[-1]:
            runs[-1] += 1
        else:
            runs += rank, 1, 1
    return runs


def unpack_ranks(runs: list[int]) -> list[int]:
    """The inverse of `pack_ranks`. Raises ValueError for an absurd rank or count."""
    ranks: list[int] = []
    for first, step, count in zip(runs[::3], runs[1::3], runs[2::3], strict=False):
        ends = first, first + step * (count - 1)
        if not (min(ends) >= 0 and max(ends) < MAX_RANKS and len(ranks) + count <= MAX_RANKS):
            raise ValueError(f"ranks go from 0 to {MAX_RANKS - 1}")
        ranks += range(first, first + step * count, step or 1)
    return ranks


def as_dict(record: Record) -> dict[str, Any]:
    """A record as plain data, as users would read it from a file."""
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(record))
    return plain
