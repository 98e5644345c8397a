"""The records of a run, and the rules that every node derives from them alike.

    PREFIX/ID/run                     which run has the id now
    PREFIX/ID/RUN/state/nodes/NODE    a living node; the only key that is on the node's own lease
    PREFIX/ID/RUN/state/left/NODE     why a node left
    PREFIX/ID/RUN/state/round         the latest round
    PREFIX/ID/RUN/state/outcome       present once the run has finished
    PREFIX/ID/RUN/stores/GENERATION/  a round's store
    PREFIX/ID/RUN/store/              the store that lasts as long as the run

RUN and NODE are the numbers of their leases.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, TypeVar

import msgspec
from torch.distributed.elastic.rendezvous import RendezvousStateError

from torch_npu_launcher.etcd._messages import Entry, Reply
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_watchdog.text import printable

_FORMAT = 1
_LONGEST_TEXT = 2000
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


Record = TypeVar("Record", Run, Node, Departure, Round, Outcome)


def encode(record: Record) -> str:
    """The record as etcd holds it."""
    return json.dumps({"format": _FORMAT, **asdict(record)})


def decode(kind: type[Record], entry: Entry) -> Record:
    """Takes the fields that `kind` declares, with the types that it declares, and nothing else."""
    try:
        content = json.loads(entry.value)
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
        return [_sanitized(each) for each in value]
    return bounded_text(value) if isinstance(value, str) else value


@dataclass
class State:
    """A run at one revision of etcd."""

    revision: int = 0
    round: Round = field(default_factory=Round)
    nodes: dict[str, Node] = field(default_factory=dict)  # In the order of their arrival.
    departures: dict[str, Departure] = field(default_factory=dict)
    outcome: Outcome | None = None
    modified: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, folder: str, reply: Reply) -> "State":
        """Makes one from a read of all keys under `folder`."""
        state = cls(reply.revision)
        for entry in sorted(reply.entries.values(), key=lambda entry: entry.created):
            key = entry.key.removeprefix(folder)
            state.modified[key] = entry.modified
            match key.split("/"):
                case ["round"]:
                    state.round = decode(Round, entry)
                case ["outcome"]:
                    state.outcome = decode(Outcome, entry)
                case ["nodes", node]:
                    state.nodes[node] = decode(Node, entry)
                case ["left", node]:
                    state.departures[node] = decode(Departure, entry)
        return state

    @property
    def newcomers(self) -> list[str]:
        """The living nodes that are not in the round, by arrival."""
        members = set(self.round.members)
        return [node for node in self.nodes if node not in members]

    def why_broken(self) -> str | None:
        """Why the members of the round can no longer count on each other. It never mends."""
        if self.outcome:
            return str(self.outcome)
        generation = self.round.generation
        for member, name in zip(self.round.members, self.round.names, strict=True):
            if member not in self.nodes:
                if (departure := self.departures.get(member)) is None:
                    return f"{name} has lost its lease"
                if departure.succeeded_in != generation:
                    return f"{name} has left: {departure.reason}"
        for member in self.round.members:
            if (node := self.nodes.get(member)) and node.done_with >= generation:
                return f"{node.name} has begun a new round"
        return None

    def why_over(self, max_nodes: int) -> str | None:
        """Why a new round is needed, if one is: this one is broken, or can grow."""
        if broken := self.why_broken():
            return broken
        if len(self.round.members) < max_nodes and (newcomers := self.newcomers):
            return f"{self.nodes[newcomers[0]].name} is waiting to join"
        return None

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
