"""What /proc says about a process."""

from collections.abc import Iterable
from pathlib import Path

_MOST_ANCESTORS = 4  # A launcher may start a rank through a shell or two.


def is_running(pid: int) -> bool:
    """Whether a process is neither stopped, traced nor gone."""
    return _status(pid)[:1] not in ([], [b"T"], [b"t"], [b"Z"], [b"X"])


def exists(pid: int) -> bool:
    """Whether a process is there, and no zombie."""
    return _status(pid)[:1] not in ([], [b"Z"], [b"X"])


def with_ancestors(pids: Iterable[int]) -> list[int]:
    """These processes and their nearest ancestors, without init."""
    found = generation = set(pids)
    for _ in range(_MOST_ANCESTORS):
        generation = {int(status[1]) for status in map(_status, generation) if status}
        found = found | generation
    return sorted(found - {0, 1})


def _status(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return []
