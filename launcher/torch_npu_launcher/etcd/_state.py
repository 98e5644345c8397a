"""The records of a run, and the rules that every node derives from them alike.

    PREFIX/ID/run                           which run has the id now
    PREFIX/ID/RUN/state/left/NODE           why a node left
    PREFIX/ID/RUN/state/nodes/NODE          a living node
    PREFIX/ID/RUN/state/outcome             present once the run has finished
    PREFIX/ID/RUN/state/round               the latest round
    PREFIX/ID/RUN/state/seats/NUMBER        a node that is an observer
    PREFIX/ID/RUN/state/shared/GENERATION/  what all nodes of a round must hear
    PREFIX/ID/RUN/state/summary             what the observers make of left/ and nodes/
    PREFIX/ID/RUN/stores/GENERATION/        a round's store
    PREFIX/ID/RUN/store/                    the store that lasts as long as the run

RUN and NODE are the numbers of their leases. A node's key and its seat are on the node's lease, and
all else is on the run's.

If every node heard of every other, etcd's work would grow with the square of their number. So only
the few observers watch the whole state, and they propose the rounds. The others watch their own key
and the public keys, which are those that sort from `outcome` on and change a few times in a round.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
from torch.distributed.elastic.rendezvous import RendezvousStateError

from torch_npu_launcher.etcd._messages import Entry
from torch_npu_launcher.etcd._watch import Snapshot
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_watchdog.text import printable

FIRST_PUBLIC_KEY = "outcome"
SEATS = 3
_FORMAT = 1
_PACKED = b"\0zlib\0"
_PACKED_FROM, _LONGEST_VALUE = 2048, 32 << 20  # Bytes.
_LONGEST_TEXT = 2000
_GAVE_UP = "has begun a new round"
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


@dataclass(frozen=True)
class Run:
    """The run that has an id now."""

    lease: _Number
    terms: str  # The settings that all nodes must share.


@dataclass(frozen=True)
class Node:
    """A living node."""

    name: str
    done_with: _Number = 0  # The last round that it has given up, with its workers stopped.


@dataclass(frozen=True)
class Departure:
    """Why a node has left."""

    name: str
    reason: str
    succeeded_in: _Number = 0  # The round whose work it completed, if any.


@dataclass(frozen=True)
class Round:
    """The nodes of one generation, by rank."""

    generation: _Number = 0
    members: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not len(set(self.members)) == len(self.members) == len(self.names):
            raise ValueError("it does not list each member once")


@dataclass(frozen=True)
class Observer:
    """The node that has a seat."""

    node: str


@dataclass(frozen=True)
class Summary:
    """All that a node needs to know of the others during a round."""

    generation: _Number = 0
    broken: str = ""  # Why, if the round is.
    newcomer: str = ""  # The name of a node that waits, if one does.


@dataclass(frozen=True)
class Opening:
    """What the first node of a round tells the others, once all have answered."""

    host: str
    port: _Number
    secret: str  # Empty if the user has given one.


Record = TypeVar("Record", Run, Node, Departure, Round, Observer, Summary, Opening, Outcome)


def pack(value: bytes) -> bytes:
    """A value that lists all nodes goes to each of them, so it is worth compressing."""
    return value if len(value) < _PACKED_FROM else _PACKED + zlib.compress(value)


def unpack(value: bytes) -> bytes:
    """What was packed. A damaged value stays as it is, for its reader to refuse."""
    if value.startswith(_PACKED):
        with contextlib.suppress(zlib.error):
            return zlib.decompressobj().decompress(value[len(_PACKED) :], _LONGEST_VALUE)
    return value


def encode(record: Record) -> str:
    """The record as etcd holds it."""
    return json.dumps({"format": _FORMAT, **asdict(record)})


def decode(kind: type[Record], entry: Entry) -> Record:
    """Takes the fields that `kind` declares, with the types that it declares, and nothing else."""
    try:
        content = json.loads(unpack(entry.value))
        if not isinstance(content, dict) or content.pop("format", None) != _FORMAT:
            raise ValueError(f"it is not in format {_FORMAT}")
        names = [declared.name for declared in fields(kind)]
        if content.keys() != set(names):
            raise ValueError(f"its fields are not {', '.join(names)}")
        return msgspec.convert({name: _sanitized(content[name]) for name in names}, kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise RendezvousStateError(
            f"etcd's key {entry.key!r} was not written by this version of etcd-v3: {error}"
        ) from None


def bounded_text(text: str) -> str:
    """A name or a reason, fit for a record and for the other nodes' logs."""
    return printable(text[:_LONGEST_TEXT].strip())


def _sanitized(value: Any) -> Any:
    if isinstance(value, list):
        return value if _is_plain(value) else [_sanitized(each) for each in value]
    return bounded_text(value) if isinstance(value, str) else value


def _is_plain(texts: list[Any]) -> bool:
    """Spares every node of a large round the work of going through each name."""
    if set(map(type, texts)) != {str}:
        return False
    return max(map(len, texts)) <= _LONGEST_TEXT and "".join(texts).isprintable()


@dataclass
class State:
    """A run as one node sees it. Unless it is whole, `nodes` has only that node."""

    changes: int = 0  # Of the mirror that it comes from.
    is_whole: bool = False
    round: Round = field(default_factory=Round)
    nodes: dict[str, Node] = field(default_factory=dict)  # In the order of their arrival.
    departures: dict[str, Departure] = field(default_factory=dict)
    seats: dict[str, str] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)  # Of this round.
    shared: dict[str, bytes] = field(default_factory=dict)
    outcome: Outcome | None = None
    modified: dict[str, int] = field(default_factory=dict)
    _records: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, folder: str, snapshot: Snapshot, is_whole: bool, before: "State") -> "State":
        """Makes one from keys under `folder`. What `before` has is not decoded again."""
        state = cls(snapshot.changes, is_whole)

        def record(kind: type[Record], key: str, entry: Entry) -> Record:
            is_known = before.modified.get(key) == entry.modified
            found: Record = before._records[key] if is_known else decode(kind, entry)
            state._records[key] = found
            return found

        for entry in sorted(snapshot.entries.values(), key=lambda entry: entry.created):
            key = entry.key.removeprefix(folder)
            state.modified[key] = entry.modified
            match key.split("/"):
                case ["nodes", node]:
                    state.nodes[node] = record(Node, key, entry)
                case ["left", node]:
                    state.departures[node] = record(Departure, key, entry)
                case ["round"]:
                    state.round = record(Round, key, entry)
                case ["outcome"]:
                    state.outcome = record(Outcome, key, entry)
                case ["seats", seat]:
                    state.seats[seat] = record(Observer, key, entry).node
                case ["summary"]:
                    state.summary = record(Summary, key, entry)
                case ["shared", *_]:
                    state.shared[key] = entry.value
        if state.summary.generation != state.round.generation:
            state.summary = Summary(state.round.generation)
        return state

    @cached_property
    def newcomers(self) -> list[str]:
        """The living nodes that are not in the round, by arrival."""
        outside = self.nodes.keys() - self.round.members
        return [node for node in self.nodes if node in outside]

    @property
    def newcomer(self) -> str:
        """The name of a node that waits for a place, or nothing."""
        if self.newcomers:
            return self.nodes[self.newcomers[0]].name
        return "" if self.is_whole else self.summary.newcomer

    @cached_property
    def why_broken(self) -> str | None:
        """Why the members of the round can no longer count on each other. It never mends."""
        if self.outcome:
            return str(self.outcome)
        if not self.is_whole:
            return self.summary.broken or None
        generation = self.round.generation
        for member, name in zip(self.round.members, self.round.names, strict=True):
            if member not in self.nodes:
                if (departure := self.departures.get(member)) is None:
                    return f"{name} has lost its lease"
                if departure.succeeded_in != generation:
                    return f"{name} has left: {departure.reason}"
        for member in self.round.members:
            if (node := self.nodes.get(member)) and node.done_with >= generation:
                return f"{node.name} {_GAVE_UP}"
        return None

    def why_over(self, max_nodes: int) -> str | None:
        """Why a new round is needed, if one is: this one is broken, or can grow."""
        if self.why_broken:
            return self.why_broken
        if len(self.round.members) < max_nodes and self.newcomer:
            return f"{self.newcomer} is waiting to join"
        return None

    def needs_nobody(self, max_nodes: int) -> bool:
        """For a node that is no member: whether the round is full and at work."""
        # Without a newcomer in it, the summary is from before the observers have seen this node.
        is_at_work = self.still_working() if self.is_whole else self.summary.newcomer
        return bool(is_at_work) and self.why_over(max_nodes) is None

    def summary_to_publish(self) -> Summary | None:
        """A new summary, if this view is whole and has news for a node that is no observer."""
        if not self.is_whole or self.outcome or self.nodes.keys() <= set(self.seats.values()):
            return None
        old = self.summary
        new = Summary(old.generation, old.broken or self.why_broken or "", self.newcomer)
        is_news = new.broken != old.broken or bool(new.newcomer) != bool(old.newcomer)
        return new if is_news and old.generation else None

    def news_since(self, before: "State") -> Iterator[str]:
        """Who has gone, for the log. A view that is not whole knows only of the first."""
        if not before.is_whole:
            reason = self.summary.broken
            if reason != before.summary.broken and reason and not reason.endswith(_GAVE_UP):
                yield f"Node {reason}"
            return
        for gone in before.nodes.keys() - self.nodes.keys():
            departure = self.departures.get(gone)
            how = f"has left: {departure.reason}" if departure else "has lost its lease"
            yield f"Node {before.nodes[gone].name} {how}"

    def is_working(self, node: str) -> bool:
        """Whether the node is a member that may have workers."""
        is_done = node not in self.nodes or self.nodes[node].done_with >= self.round.generation
        return not is_done and node not in self.newcomers

    def still_working(self) -> list[str]:
        """The members that may have workers. No round begins while there is one."""
        return [
            member
            for member in self.round.members
            if member in self.nodes and self.nodes[member].done_with < self.round.generation
        ]

    def next_round(self, max_nodes: int) -> Round:
        """A newcomer fills a gap first, so that the others keep their ranks."""
        newcomers = iter(self.newcomers)
        slots = [m if m in self.nodes else next(newcomers, None) for m in self.round.members]
        members = [member for member in (*slots, *newcomers) if member is not None][:max_nodes]
        names = [self.nodes[member].name for member in members]
        return Round(self.round.generation + 1, members, names)
