"""The traces of all ranks, with each collective's parts matched up."""

import collections
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torch_npu.profiler.analysis.chrome import TraceError
from torch_npu.profiler.analysis.intervals import Intervals
from torch_npu.profiler.analysis.trace import CollectiveCall, Group, Step, Trace, is_communication

_RANKS_SHOWN = 8
_MAX_WORLD_SIZE = 1 << 20


@dataclass
class Rank:
    """One process's traces, one after another. Times are microseconds after `base`."""

    number: int
    base: int
    host: str
    process: int | None
    files: dict[Path, int] = field(default_factory=dict)  # What to add to each file's times.
    groups: dict[int, Group] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    calls: list[CollectiveCall] = field(default_factory=list)
    compute: Intervals = field(default_factory=lambda: Intervals(()))


Collective = dict[int, CollectiveCall]  # The parts of one collective or transfer, by rank.


class MixedRunsError(TraceError):
    """Two traces of one rank are of different runs."""


@dataclass
class Job:
    """The ranks of one run, and what is wrong with their traces."""

    ranks: dict[int, Rank] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    _seen: set[Hashable] = field(default_factory=set)
    _world_size: int = 0

    def add(self, trace: Trace) -> None:
        """Adds a rank's trace. Keeps little of its kernels, so that many fit in memory."""
        number = trace.rank or 0
        identity = number, trace.base, tuple(trace.steps)
        if identity in self._seen:
            return  # A copy.
        self._seen.add(identity)
        host = str(trace.header.get("host_name", ""))
        rank = self.ranks.setdefault(number, Rank(number, trace.base, host, trace.process))
        known = {(call.group, *_call_key(call)) for call in rank.calls}
        if len({rank.process, trace.process} - {None}) > 1 or any(
            (call.group, *_call_key(call)) in known for call in trace.calls
        ):
            raise MixedRunsError(
                f"and {next(iter(rank.files))} are both of rank {number}, but of different runs; "
                "name the traces of one run"
            )
        shift = rank.files[trace.path] = trace.base - rank.base
        rank.groups |= trace.groups
        rank.steps += [
            Step(n, start + shift, end + shift) for n, start, end in trace.device_steps()
        ]
        rank.steps.sort(key=lambda step: step.start)
        for call in trace.calls:
            call.start, call.end = call.start + shift, call.end + shift
        rank.calls += trace.calls
        rank.compute |= Intervals(
            (work.start + shift, work.end + shift)
            for work in trace.work
            if not is_communication(work)
        )
        self.problems += [f"{trace.path} {problem}" for problem in trace.problems]
        if trace.world_size <= _MAX_WORLD_SIZE:
            self._world_size = max(self._world_size, trace.world_size)

    def match(self) -> list[Collective]:
        """Joins the ranks' calls to collectives: by group and sequence number, never by time."""
        collectives: dict[Hashable, Collective] = collections.defaultdict(dict)
        numbers: dict[tuple[Group, int], int] = {}
        expected: dict[Hashable, int] = {}
        for rank in self.ranks.values():
            names, sizes = {}, {}
            incarnations: collections.Counter[Group] = collections.Counter()
            for number, group in sorted(rank.groups.items()):
                # A name comes back when the default group is made anew.
                incarnations[group] += 1
                names[number] = numbers.setdefault((group, incarnations[group]), len(numbers))
                sizes[number] = len(self.ranks.keys() & group.ranks)
            for call in rank.calls:
                ends = {"send": (rank.number, call.peer), "recv": (call.peer, rank.number)}
                pair = ends.get(call.kind)
                key = names[call.group], pair, call.sequence
                collectives[key][rank.number] = call
                expected[key] = len(self.ranks.keys() & pair) if pair else sizes[call.group]
        self._note_gaps(sum(len(parts) < expected[key] for key, parts in collectives.items()))
        agreed = [parts for parts in collectives.values() if _is_one_operation(parts)]
        if differing := len(collectives) - len(agreed):
            self.problems.append(
                f"the ranks disagree about {differing} collectives; are the traces of one run?"
            )
        return [parts for parts in agreed if len(parts) > 1]

    def _note_gaps(self, incomplete: int) -> None:
        everyone = set(range(self._world_size))
        for group in {group for rank in self.ranks.values() for group in rank.groups.values()}:
            everyone.update(group.ranks)
        if missing := everyone - self.ranks.keys():
            self.problems.append(
                f"there is no trace of {name_ranks(missing)}; time spent waiting for a rank "
                "without a trace counts as transfer"
            )
        if incomplete:
            self.problems.append(
                f"{incomplete} collectives are missing from some ranks' traces; waiting for those "
                "ranks counts as transfer. Record the same steps on every rank"
            )
        if failed := [
            n for n, rank in self.ranks.items() if any(not c.succeeded for c in rank.calls)
        ]:
            self.problems.append(f"collectives failed or had not ended on {name_ranks(failed)}")


def _call_key(call: CollectiveCall) -> tuple[Hashable, ...]:
    return call.kind, call.peer, call.sequence


def _is_one_operation(parts: Collective) -> bool:
    kinds = {call.kind for call in parts.values()}
    return len(kinds) == 1 or kinds == {"send", "recv"}


def is_sender(rank: int, call: CollectiveCall) -> bool:
    """Whether no part that `is_receiver` can end before this one has started."""
    if call.kind in ("broadcast", "scatter"):
        return rank == call.peer
    # With uneven parts, two ranks may have nothing for each other.
    return call.kind != "recv" and 0 not in call.split_bytes


def is_receiver(rank: int, call: CollectiveCall) -> bool:
    """Whether this part needs the data of those that are `is_sender`."""
    if call.kind in ("reduce", "gather"):
        return rank == call.peer
    return call.kind != "send" and 0 not in call.split_bytes


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `ranks 0, 1`, with a count in place of a long list's end."""
    ordered = sorted(ranks)
    shown = ", ".join(map(str, ordered[:_RANKS_SHOWN]))
    more = f" and {len(ordered) - _RANKS_SHOWN} more" if len(ordered) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(ordered) > 1)} {shown}{more}"
