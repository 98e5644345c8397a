"""Finds, creates and removes boards, and the verdicts that outlast them."""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from torch_npu_watchdog import files
from torch_npu_watchdog.board import layout
from torch_npu_watchdog.board.records import BoardInfo, Incident, KeptVerdict
from torch_npu_watchdog.text import encodable

_MAX_JSON_BYTES = 1 << 30
_LEAST_SHARED_MEMORY = 32 << 20
_SETUP_SECONDS = 10  # A younger board may have no lock only because it is still being made.
_VERDICT_KEPT_SECONDS = 24 * 3600

_T = TypeVar("_T")
_Warn = Callable[[str], None]


def create_board(job: str, node: int, temporary: str) -> Path:
    """Creates the board of one node of a job, unless another of its ranks has."""
    # The choice must not depend on the moment, or a node's ranks could choose differently.
    has_room = os.access("/dev/shm", os.W_OK) and (
        shutil.disk_usage("/dev/shm").total >= _LEAST_SHARED_MEMORY
    )
    board = files.create_private_folder("/dev/shm" if has_room else temporary, "boards")
    board /= f"{job}-node{node}"
    board.mkdir(0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(board / "wake", 0o600)
    return board


def write_info(board: Path, job: str, run_id: str, size: int, ranks: list[int]) -> None:
    """Writes what `status` and the metrics need to know of the job."""
    info = BoardInfo(job, encodable(run_id or job), size, ranks)
    files.write_whole(board / "job.json", msgspec.json.encode(info))


def notify(fifo: Path, reason: bytes) -> None:
    """Wakes whoever reads a FIFO. Does nothing if nobody listens."""
    with contextlib.suppress(OSError), files.opened(fifo, os.O_RDWR) as file:
        os.write(file, reason)


def running_boards(warn: _Warn, own: Path | None = None) -> list[Path]:
    """This user's boards that are in use, oldest first. Removes those of killed jobs.

    A monitor leaves its `own` out, as it would lose its lock by looking at it.
    """
    running = []
    for root in dict.fromkeys((files.private_root("/dev/shm"), files.private_root())):
        for folder, status in _entries(root, "boards", warn):
            if folder == own or not stat.S_ISDIR(status.st_mode):
                continue
            if is_in_use(folder):
                running.append((_creation_time(folder), folder))
            elif time.time() - status.st_mtime > _SETUP_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
    return [folder for _, folder in sorted(running)]


def rank_files(board: Path) -> dict[int, list[Path]]:
    """The paths of a board's rank files, by rank."""
    found: dict[int, list[Path]] = {}
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(board)):
            publisher, _, rank = name.partition("-")
            if publisher in layout.PUBLISHERS and rank.isascii() and rank.isdecimal():
                found.setdefault(int(rank), []).append(board / name)
    return found


def is_in_use(board: Path) -> bool:
    """Whether a rank or a monitor still holds a lock on the board."""
    ranks = rank_files(board)
    paths = [path for paths in ranks.values() for path in paths]
    # A rank that has left may still wait for a monitor, and start one.
    processes = [board / f"process-{rank}" for rank in ranks]
    return any(lock_holder(path) is not None for path in (*paths, board / "monitor", *processes))


def lock_holder(path: Path) -> int | None:
    """The pid that holds a lock on a file, or None.

    Not for a file that this process has locked with `lockf`, which would lose its lock.
    """
    with contextlib.suppress(OSError), files.opened(path) as file:
        return layout.lock_holder(file)
    return None


def read_record(kind: type[_T], path: Path) -> _T | None:
    """A JSON file's record, or None if it is absent or malformed."""
    with contextlib.suppress(OSError, ValueError, RecursionError), files.opened(path) as file:
        size = min(os.fstat(file).st_size, _MAX_JSON_BYTES)
        return msgspec.json.decode(os.pread(file, size, 0), type=kind)
    return None


def current_incident(board: Path) -> Incident | None:
    """The fatal verdict, or else a warning that still holds."""
    for name in ("verdict.json", "warning.json"):
        incident = read_record(Incident, board / name)
        if incident and incident.kind and not incident.resolved:
            return incident
    return None


def keep_verdict(verdict: KeptVerdict, name: str, temporary: str) -> None:
    """Stores a fatal verdict beyond the board's life.

    For the exporter and the launcher, which do not know the job's incident folder.
    """
    folder = files.create_private_folder(temporary, "verdicts")
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _VERDICT_KEPT_SECONDS:
                path.unlink()
    files.write_whole(folder / f"{name}.json", msgspec.json.encode(verdict))


def kept_verdicts(max_age: float, warn: _Warn) -> list[KeptVerdict]:
    """The fatal verdicts of the last `max_age` seconds, newest first."""
    entries = sorted(_entries(files.private_root(), "verdicts", warn), key=lambda e: -e[1].st_mtime)
    recent = (
        read_record(KeptVerdict, path)
        for path, status in entries
        if path.suffix == ".json" and time.time() - status.st_mtime < max_age
    )
    return [verdict for verdict in recent if verdict and verdict.kind]


def _entries(root: Path, name: str, warn: _Warn) -> list[tuple[Path, os.stat_result]]:
    entries = []
    try:
        for folder in (root, root / name):
            if not files.is_private_folder(folder):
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


def _creation_time(board: Path) -> float:
    try:
        return (board / "job.json").lstat().st_mtime
    except OSError:
        return time.time()
