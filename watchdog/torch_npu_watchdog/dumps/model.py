"""What a rank's dump or status file says, and the snapshot that a job's files make together."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_npu_watchdog.board.records import pack_ranks
from torch_npu_watchdog.dumps.loading import Rank, convert

_UNFINISHED_CALLS = 8
_CALL_FIELDS = (
    *("op", "sequence", "count", "dtype", "site", "age"),
    *("reduction", "root", "tag", "sends", "expects"),
)


@dataclass
class Call:
    op: str
    sequence: int = 0  # Of a collective. Transfers are numbered later.
    count: int = -1  # Of elements, if it is known and must be equal on all ranks.
    dtype: str = ""
    site: str = ""
    age: float = 0  # Before the rank's latest call.
    timeout: float = 0
    state: str = "scheduled"  # Or "started", "completed", or "ended" if it may have failed.
    # Only this package's dumps have the rest, which is as in a snapshot.
    reduction: str = ""
    root: int = -1
    tag: int = 0
    sends: list[int] = field(default_factory=list)
    expects: list[int] = field(default_factory=list)
    awaited: bool = True
    background: bool = False
    listens: bool = False


@dataclass
class Group:
    name: str
    members: tuple[int, ...]  # Empty if the file does not say.
    collectives: list[Call] = field(default_factory=list)
    # By "send" or "recv" and the peer's rank in the group.
    transfers: dict[tuple[str, int], list[Call]] = field(default_factory=dict)


@dataclass
class Dump:
    path: Path
    rank: int
    groups: list[Group]
    world_size: int = 0  # At least.
    pid: int = 0
    is_whole: bool = False  # Whether it has every operation since the start.
    waits_elsewhere: bool = False  # In a transfer whose peer the file does not name.
    has_arguments: bool = False  # Whether it has roots, reductions and splits.
    exception: str = ""


@functools.lru_cache(maxsize=256)  # Every member's file repeats the list.
def parse_members(text: str, name: str) -> tuple[int, ...]:
    """Read a list of ranks such as "[0, 1]" or "0 1". ``name`` is its field, for errors."""
    words = text.strip("[] ").replace(",", " ").split()
    return tuple(dict.fromkeys(convert(words, list[Rank], name)))


def to_snapshot(dumps: Sequence[Dump]) -> dict[str, Any]:
    """Make the snapshot of one job from a dump per rank. Members without one are "unknown"."""
    states = {
        dump.rank: {
            "rank": dump.rank,
            "pid": dump.pid,
            "detail": dump.exception,
            "blocked": dump.waits_elsewhere,
            "waits_elsewhere": dump.waits_elsewhere,
            "groups": [],
        }
        for dump in dumps
    }
    ranks: dict[int, dict[str, Any]] = dict(states)
    are_whole = all(dump.is_whole for dump in dumps)
    for index, ((name, members), views) in enumerate(_gather_groups(dumps).items()):
        collectives = {rank: view.collectives for rank, view in views.items()}
        if are_whole:
            collectives |= {rank: [] for rank in members if rank in states and rank not in views}
        collectives = _settle(collectives, lacks_dump=not states.keys() >= set(members))
        # A member whose dump has nothing of the group is level with the slowest of the others.
        level = min(
            (_queue(calls)["completed"] for calls in collectives.values() if calls), default=0
        )
        shared = {"id": str(index), "name": name, "members": pack_ranks(members)}
        for rank in members:
            if rank not in states:
                ranks[rank] = {"rank": rank, "state": "unknown"}
                continue
            queues = [_queue(collectives.get(rank, []), level)]
            for (kind, peer), calls in views[rank].transfers.items() if rank in views else ():
                if peer < len(members):
                    place = {"kind": kind, "peer": members[peer]}
                    queues.append(_queue(_number(calls, are_whole)) | place)
            ranks[rank]["groups"].append(shared | {"queues": queues})
            ranks[rank]["blocked"] |= any(
                each["awaited"] and not each["background"] for each in queues
            )
    return {"ranks": [ranks[rank] for rank in sorted(ranks)], "is_final": True}


def _gather_groups(dumps: Sequence[Dump]) -> dict[tuple[str, tuple[int, ...]], dict[int, Group]]:
    """Each member's view of each group. Split groups share a name, so members tell them apart."""
    views: dict[tuple[str, tuple[int, ...]], dict[int, Group]] = defaultdict(dict)
    for dump in dumps:
        for group in dump.groups:
            views[group.name, group.members][dump.rank] = group
    world_size = max(
        *(max(dump.rank + 1, dump.world_size) for dump in dumps),
        *(max(members, default=0) + 1 for _, members in views),
        0,
    )
    for name in [name for name, members in views if not members]:
        seen = views.pop((name, ()))
        views[name, tuple(range(world_size) if name == "0" else sorted(seen))] |= seen
    return views


def _settle(collectives: dict[int, list[Call]], lacks_dump: bool) -> dict[int, list[Call]]:
    """Decide the calls that merely ended: they succeeded if every member made the same one."""
    if not any(call.state == "ended" for calls in collectives.values() for call in calls):
        return collectives
    signatures = defaultdict(set)
    for calls in collectives.values():
        for call in calls:
            signatures[call.sequence].add((call.op, call.count, call.dtype))
    reached = min(calls[-1].sequence if calls else 0 for calls in collectives.values())
    if lacks_dump:  # That member may have missed the last one.
        reached -= 1
    first_bad = min(
        [reached + 1, *(number for number in signatures if len(signatures[number]) > 1)]
    )

    def settled(call: Call) -> Call:
        if call.state != "ended":
            return call
        state = "completed" if call.sequence < first_bad else "started"
        return dataclasses.replace(call, state=state)

    return {rank: list(map(settled, calls)) for rank, calls in collectives.items()}


def _number(transfers: list[Call], from_start: bool) -> list[Call]:
    """Dumps do not count transfers by pair. Unless all are there, the unfinished ones pair up."""
    first = 0 if from_start else _count_completed(transfers)
    return [
        dataclasses.replace(call, sequence=sequence)
        for sequence, call in enumerate(transfers[first:], 1)
    ]


def _count_completed(calls: list[Call]) -> int:
    # They run in order, so those before a completed one are complete whatever they say.
    return max(
        (index for index, call in enumerate(calls, 1) if call.state == "completed"), default=0
    )


def _queue(calls: list[Call], level: int = 0) -> dict[str, Any]:
    done = _count_completed(calls)
    unfinished = calls[done:]
    enqueued = calls[-1].sequence if calls else level
    completed = unfinished[0].sequence - 1 if unfinished else enqueued
    return {
        "enqueued": enqueued,
        # Most recorders see a start only if timing is on, so "scheduled" proves nothing.
        "started": completed + bool(unfinished),
        "completed": completed,
        "awaited": any(call.awaited for call in unfinished),
        "background": bool(calls) and all(call.background for call in unfinished or calls[-1:]),
        "listens": bool(unfinished) and all(call.listens for call in unfinished),
        "timeout": unfinished[0].timeout if unfinished else 0,
        "calls": [
            {name: getattr(call, name) for name in _CALL_FIELDS}
            for call in calls[max(done - 1, 0) : done + _UNFINISHED_CALLS]
        ],
    }
