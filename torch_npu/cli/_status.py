"""``torch-npu status``: what the ranks of running jobs are doing."""

from __future__ import annotations

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from torch_npu._text import printable
from torch_npu.cli import _options
from torch_npu.cli._output import aligned, show, warn
from torch_npu.distributed.watchdog import _board
from torch_npu.distributed.watchdog._board import Job, Seat
from torch_npu.distributed.watchdog._board_records import Membership, Queue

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
        type=_options.seconds(0.001),
        nargs="?",
        const=1.0,
        metavar="SECONDS",
        help="repeat until interrupted, every second by default; with --json, a line each time",
    )


def _run(args: argparse.Namespace) -> int:
    while True:
        jobs = _board.read_jobs(_board.running_boards(_warn), time.monotonic())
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
    for seat in job.seats:
        for group, queue in _queues(seat):
            if queue.kind == "collective":
                furthest[group.id] = max(furthest.get(group.id, 0), queue.enqueued)

    for seat in job.seats:
        named = job.incident if job.incident and seat.rank in job.incident.named_ranks else None
        row = _Row(seat.rank, _state(seat), named.kind if named else None, seat.silent)
        if seat.state:
            row.host, row.pid = seat.state.host, seat.state.pid
            row.memory_bytes = seat.state.memory if seat.alive else 0
            lags = (furthest[g.id] - q.enqueued for g, q in _queues(seat) if q.kind == "collective")
            row.lag = max(lags, default=0)
        if shown := _most_telling_queue(seat):
            group, queue = shown
            row.group, row.pending_seconds = group.name, seat.pending(group, queue)
            call = queue.current
            row.operation, row.sequence, row.site = call.op, call.sequence, call.site
        yield row


def _queues(seat: Seat) -> list[tuple[Membership, Queue]]:
    groups = seat.state.groups if seat.state else []
    return [(group, queue) for group in groups for queue in group.queues]


def _most_telling_queue(seat: Seat) -> tuple[Membership, Queue] | None:
    """The one with the oldest unfinished call, or else the one with the latest call."""

    def interest(place: tuple[Membership, Queue]) -> tuple[bool, float]:
        pending = seat.pending(*place)
        return (False, -place[1].current.age) if pending is None else (True, pending)

    return max(
        (place for place in _queues(seat) if place[1].current.op), key=interest, default=None
    )


def _state(seat: Seat) -> str:
    if seat.silent is None:
        return "absent"
    if not seat.alive:
        return "finished" if seat.finished else "exited"
    if not seat.up:
        return "frozen"
    return "waiting" if seat.state and seat.state.blocked else "running"


def _as_json(job: Job) -> dict[str, object]:
    return {
        "run_id": job.info.run_id,
        "job": job.info.job,
        "size": job.info.size,
        "incident": asdict(job.incident) if job.incident else None,
        "ranks": list(map(asdict, _rows(job))),
    }


def _as_table(job: Job) -> str:
    lines = [f"job {_cell(job.info.run_id)}: {len(job.seats)} of {job.info.size} ranks are here"]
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
