"""The ``status`` command: what the ranks of running jobs are doing."""

from __future__ import annotations

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from torch_npu_watchdog.board import folders, reading
from torch_npu_watchdog.board.reading import Job, RankSlot
from torch_npu_watchdog.board.records import Incident, Membership, Queue
from torch_npu_watchdog.cli import options
from torch_npu_watchdog.cli.output import aligned, show, warn
from torch_npu_watchdog.text import printable

_HEADINGS = (
    *("rank", "pid", "state", "group", "operation", "sequence"),
    *("lag", "pending", "memory", "suspect", "call site"),
)
_MAX_CELL_LENGTH = 120
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@dataclass
class _Row:
    rank: int
    state: str
    suspect: str | None
    silent_seconds: float | None
    host: str | None = None
    pid: int | None = None
    group: str | None = None
    operation: str | None = None
    sequence: int | None = None
    site: str | None = None
    lag: int | None = None
    pending_seconds: float | None = None
    memory_bytes: int | None = None


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add ``status`` to a command's subcommands."""
    parser = commands.add_parser(
        "status",
        help="show what the ranks of running jobs are doing",
        description="Show the ranks of every job that this user runs on this machine, frozen"
        " ones too. Removes the status boards that killed jobs have left.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--watch",
        type=options.seconds(0.001),
        nargs="?",
        const=1.0,
        metavar="SECONDS",
        help="repeat until interrupted, every second by default; with --json, a line each time",
    )


def _run(args: argparse.Namespace) -> int:
    while True:
        jobs = reading.read_jobs(folders.running_boards(_warn), time.monotonic())
        if args.json:
            text = json.dumps({"jobs": list(map(_as_json, jobs))}, indent=None if args.watch else 2)
        else:
            text = (
                "\n\n".join(map(_as_table, jobs)) or "No job of yours is running on this machine."
            )
            if args.watch:
                text = _CLEAR_SCREEN + text if sys.stdout.isatty() else text + "\n"
        if not show(text) or not args.watch:
            return 0
        time.sleep(args.watch)


@functools.cache
def _warn(message: str) -> None:
    warn("status", message)


def _rows(job: Job) -> Iterator[_Row]:
    furthest: dict[str, int] = {}
    for slot in job.slots:
        for group, queue in _queues(slot):
            if queue.kind == "collective":
                furthest[group.id] = max(furthest.get(group.id, 0), queue.enqueued)

    for slot in job.slots:
        named = job.incident if job.incident and slot.rank in job.incident.named_ranks else None
        row = _Row(slot.rank, _state(slot), named.kind if named else None, slot.silent)
        if slot.state:
            row.host, row.pid = slot.state.host, slot.state.pid
            row.memory_bytes = slot.state.memory if slot.alive else 0
            lags = (furthest[g.id] - q.enqueued for g, q in _queues(slot) if q.kind == "collective")
            row.lag = max(lags, default=0)
        if shown := _most_telling_queue(slot):
            group, queue = shown
            row.group, row.pending_seconds = group.name, slot.pending(group, queue)
            call = queue.current
            row.operation, row.sequence, row.site = call.op, call.sequence, call.site
        yield row


def _queues(slot: RankSlot) -> list[tuple[Membership, Queue]]:
    groups = slot.state.groups if slot.state else []
    return [(group, queue) for group in groups for queue in group.queues]


def _most_telling_queue(slot: RankSlot) -> tuple[Membership, Queue] | None:
    """The one with the oldest unfinished call, or else the one with the latest call."""

    def interest(place: tuple[Membership, Queue]) -> tuple[bool, float]:
        pending = slot.pending(*place)
        return (False, -place[1].current.age) if pending is None else (True, pending)

    return max(
        (place for place in _queues(slot) if place[1].current.op), key=interest, default=None
    )


def _state(slot: RankSlot) -> str:
    if slot.silent is None:
        return "absent"
    if not slot.alive:
        return "finished" if slot.finished else "exited"
    if not slot.up:
        return "frozen"
    return "waiting" if slot.state and slot.state.blocked else "running"


def _as_json(job: Job) -> dict[str, object]:
    return {
        "run_id": job.info.run_id,
        "job": job.info.job,
        "size": job.info.size,
        "incident": _incident_as_json(job.incident) if job.incident else None,
        "ranks": list(map(asdict, _rows(job))),
    }


def _incident_as_json(incident: Incident) -> dict[str, object]:
    names = (
        "kind",
        "fatal",
        "culprit_ranks",
        "suspect_ranks",
        "summary",
        "run_id",
        "job",
        "resolved",
    )
    return {name: getattr(incident, name) for name in names}


def _as_table(job: Job) -> str:
    lines = [f"job {_cell(job.info.run_id)}: {len(job.slots)} of {job.info.size} ranks are here"]
    lines += aligned([_HEADINGS, *map(_cells, _rows(job))])
    if job.incident:
        severity = "fatal" if job.incident.fatal else "warning"
        lines.append(f"{severity}: {printable(job.incident.summary)}")
    return "\n".join(lines)


def _cells(row: _Row) -> tuple[str, ...]:
    pending = None if row.pending_seconds is None else f"{row.pending_seconds:.1f} s"
    memory = None if row.memory_bytes is None else _size(row.memory_bytes)
    values = row.rank, row.pid, row.state, row.group, row.operation, row.sequence, row.lag
    return tuple(map(_cell, (*values, pending, memory, row.suspect, row.site)))


def _cell(value: object) -> str:
    return "-" if value in (None, "") else printable(str(value)[:_MAX_CELL_LENGTH])


def _size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
