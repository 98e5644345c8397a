"""Reads the status boards that csrc/distributed/watchdog/board.h describes.

It takes no lock and maps no memory, so it cannot hold up a rank or be hurt by a damaged file.
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch_npu.distributed.watchdog._board_records import (
    BoardInfo,
    Incident,
    Membership,
    Queue,
    RankState,
    parse,
)

DOWN_AFTER_SECONDS = 5

_MAGIC = b"NPBOARD1"
_HEADER = struct.Struct("<8sQQII")
_TEXTS_OFFSET = 64
_TEXT_BYTES = 256 << 10
_FLOCK = struct.Struct("hhqqi4x")
_RANK_FILE = re.compile(r"rank-(0|[1-9][0-9]{0,8})")
_MAX_JSON_BYTES = 64 << 20
_READ_ATTEMPTS = 8
_OVERDUE_SECONDS = 1  # Ten heartbeats. Nobody waits for a rank that has missed so many.
_SETUP_SECONDS = 10  # A younger board may have no lock only because it is still being made.

_T = TypeVar("_T")


class _Header(NamedTuple):
    heartbeat: float
    serial: int
    length: int


@dataclass
class Seat:
    """What one rank's file says."""

    rank: int
    alive: bool = False
    silent: float | None = None  # Seconds since its last heartbeat, if it has had one.
    state: RankState | None = None

    @property
    def up(self) -> bool:
        return self.alive and self.silent is not None and self.silent < DOWN_AFTER_SECONDS

    @property
    def finished(self) -> bool:
        return not self.alive and self.state is not None and self.state.ending == "finished"

    def pending(self, group: Membership, queue: Queue) -> float | None:
        """For how long the rank has had an unfinished call in this queue, if it has one."""
        if not self.alive or group.state == "left" or queue.enqueued <= queue.completed:
            return None
        since_written = self.silent or 0.0  # So that the time keeps growing for a frozen rank.
        if queue.kind == "collective":
            return max(queue.current.age, queue.waited) + since_written
        # A receive may be posted long before anybody wants its data.
        return queue.waited + since_written if queue.awaited else None


@dataclass
class Job:
    """A job's ranks on this machine."""

    info: BoardInfo
    seats: list[Seat]
    incident: Incident | None  # The fatal verdict, or else a warning that still holds.


def running_boards(warn: Callable[[str], None]) -> list[Path]:
    """This user's boards that have a live rank, oldest first. Removes those of killed jobs."""
    running = []
    for root in dict.fromkeys((private_folder("/dev/shm"), private_folder())):
        for folder, status in _entries(root, "boards", warn):
            if not stat.S_ISDIR(status.st_mode):
                continue
            if is_occupied(folder):
                running.append((_creation_time(folder), folder))
            elif time.time() - status.st_mtime > _SETUP_SECONDS or _all_have_come(folder):
                shutil.rmtree(folder, ignore_errors=True)
    return [folder for _, folder in sorted(running)]


def kept_verdicts(max_age: float, warn: Callable[[str], None]) -> list[Incident]:
    """The fatal verdicts of the last ``max_age`` seconds, newest first."""
    files = sorted(_entries(private_folder(), "verdicts", warn), key=lambda e: -e[1].st_mtime)
    recent = (
        _read_json(Incident, path)
        for path, status in files
        if path.suffix == ".json" and time.time() - status.st_mtime < max_age
    )
    return [verdict for verdict in recent if verdict and verdict.kind]


def is_occupied(folder: Path) -> bool:
    """Whether any rank is still on this board."""
    return any(_probe(path)[0] for path in _rank_files(folder).values())


def read_jobs(folders: list[Path], as_of: float) -> list[Job]:
    """Read boards, with all that their ranks had done at ``as_of`` on the monotonic clock.

    That takes up to one heartbeat, and a second at most. The boards of one job are joined.
    """
    jobs: dict[str, Job] = {}
    for folder in folders:
        info = _read_json(BoardInfo, folder / "job.json")
        if info is None:
            continue
        seats = {rank: Seat(rank) for rank in info.ranks}
        for rank, path in _rank_files(folder).items():
            _await_heartbeat(path, as_of)
            seats[rank] = _read_seat(rank, path)
        job = jobs.setdefault(info.job, Job(info, [], None))
        seats.update((seat.rank, seat) for seat in job.seats)
        job.seats = [seats[rank] for rank in sorted(seats)]
        if not (job.incident and job.incident.fatal):
            job.incident = _current_incident(folder) or job.incident
    return list(jobs.values())


def private_folder(parent: str | None = None) -> Path:
    return Path(parent or os.environ.get("TMPDIR") or "/tmp", f"torch_npu-{os.geteuid()}")


def _entries(
    root: Path, name: str, warn: Callable[[str], None]
) -> list[tuple[Path, os.stat_result]]:
    entries = []
    try:
        for folder in (root, root / name):
            status = folder.lstat()
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
            if not (is_private and stat.S_ISDIR(status.st_mode)):
                warn(f"ignoring {folder}: it is a link, belongs to someone else or is not private")
                return []
        for path in (root / name).iterdir():
            with contextlib.suppress(FileNotFoundError):
                entries.append((path, path.lstat()))
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"ignoring {root / name}: {error.strerror}")
    return entries


def _creation_time(folder: Path) -> float:
    try:
        return (folder / "job.json").lstat().st_mtime
    except OSError:
        return time.time()


def _all_have_come(folder: Path) -> bool:
    """Whether every rank of the node has been on this board and has left it."""
    info = _read_json(BoardInfo, folder / "job.json")
    if info is None or not info.ranks:
        return False
    probes = (_probe(folder / f"rank-{rank}") for rank in info.ranks)
    return all(header and not alive for alive, header in probes)


def _rank_files(folder: Path) -> dict[int, Path]:
    try:
        matches = map(_RANK_FILE.fullmatch, os.listdir(folder))
    except OSError:
        return {}
    return {int(match[1]): folder / match[0] for match in matches if match}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    # A link could lead anywhere, and opening a FIFO would block.
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield file
    finally:
        os.close(file)


def _read_json(record: type[_T], path: Path) -> _T | None:
    with contextlib.suppress(OSError, ValueError), _opened(path) as file:
        return parse(record, os.pread(file, min(os.fstat(file).st_size, _MAX_JSON_BYTES), 0))
    return None


def _current_incident(folder: Path) -> Incident | None:
    for name in ("verdict.json", "warning.json"):
        incident = _read_json(Incident, folder / name)
        if incident and incident.kind and not incident.resolved:
            return incident
    return None


def _is_locked(file: int) -> bool:
    question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    answer: int = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, question))[0]
    return answer != fcntl.F_UNLCK


def _read_header(file: int) -> _Header | None:
    data = os.pread(file, _HEADER.size, 0)
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    _, heartbeat, serial, *lengths = _HEADER.unpack(data)
    if serial == 0:  # Nothing is published yet.
        return None
    return _Header(heartbeat / 1e9, serial, min(lengths[serial % 2], _TEXT_BYTES))


def _probe(path: Path) -> tuple[bool, _Header | None]:
    """Whether a rank is alive, and its header."""
    with contextlib.suppress(OSError), _opened(path) as file:
        header = _read_header(file)  # First: a rank locks its file before it writes the header.
        return _is_locked(file), header
    return False, None


def _await_heartbeat(path: Path, after: float) -> None:
    while True:
        alive, header = _probe(path)
        if not alive or header is None or header.heartbeat > after:
            return
        if time.monotonic() - header.heartbeat > _OVERDUE_SECONDS:
            return
        time.sleep(0.01)


def _read_seat(rank: int, path: Path) -> Seat:
    seat = Seat(rank)
    with contextlib.suppress(OSError, ValueError), _opened(path) as file:
        seat.alive = _is_locked(file)
        for _ in range(_READ_ATTEMPTS):
            header = _read_header(file)
            if header is None:
                break
            seat.silent = max(0.0, time.monotonic() - header.heartbeat)
            text = os.pread(file, header.length, _TEXTS_OFFSET + header.serial % 2 * _TEXT_BYTES)
            if _read_header(file) == header:
                seat.state = parse(RankState, text)
                break
    return seat
