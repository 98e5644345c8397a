"""Reads the files that the checked processes write. csrc/core/check/findings.cpp is the writer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

Kind = Literal["refused", "race", "memory", "fallback", "synchronization", "float64"]


class Frame(msgspec.Struct, array_like=True, frozen=True):
    """Line 0 stands for the backward pass, and the function is then autograd's node."""

    file: str
    function: str
    line: int
    is_users: bool


Stack = tuple[Frame, ...]


class _Record(msgspec.Struct, tag=lambda name: name.lstrip("_").lower()):
    pass


class _Process(_Record):
    pid: int


class _Rank(_Record):
    rank: int


class _Stack(_Record):
    frames: Stack


class _Finding(_Record):
    kind: Kind
    subject: str
    text: str
    remedy: str
    stack: int
    earlier: int | None = None


class _Seen(_Record):
    finding: int


class _Step(_Record):
    pass


class _Peak(_Record):
    device: int
    bytes: int
    stack: int


_decoder = msgspec.json.Decoder(_Process | _Rank | _Stack | _Finding | _Seen | _Step | _Peak)


@dataclass
class Occurrences:
    """One finding of one process, from one stack."""

    kind: Kind
    subject: str
    text: str
    remedy: str
    stack: Stack
    earlier: Stack | None
    count: int = 0
    steps: set[int] = field(default_factory=set)


@dataclass
class ProcessLog:
    """What one process has written so far."""

    pid: int = 0
    rank: int | None = None
    steps: int = 0
    findings: list[Occurrences] = field(default_factory=list)
    peaks: dict[int, tuple[int, Stack]] = field(default_factory=dict)
    _stacks: list[Stack] = field(default_factory=list)
    _bytes_read: int = 0

    def read_on(self, path: Path) -> Iterator[Occurrences]:
        """Takes in the lines that are new, and yields the finding of each that names one."""
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._bytes_read += len(line)
                if seen := self._add(_decoder.decode(line)):
                    yield seen

    def _add(self, record: _Record) -> Occurrences | None:
        match record:
            case _Process(pid):
                self.pid = pid
            case _Rank(rank):
                self.rank = rank
            case _Stack(frames):
                self._stacks.append(frames)
            case _Finding(kind, subject, text, remedy, stack, earlier):
                other = None if earlier is None else self._stacks[earlier]
                self.findings.append(
                    Occurrences(kind, subject, text, remedy, self._stacks[stack], other)
                )
            case _Step():
                self.steps += 1
            case _Peak(device, size, stack):
                self.peaks[device] = size, self._stacks[stack]
            case _Seen(number):
                seen = self.findings[number]
                seen.count += 1
                seen.steps.add(self.steps)
                return seen
        return None


class LogFolder:
    """A private folder for the logs of one job."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._logs: dict[Path, ProcessLog] = {}

    def environment(self) -> dict[str, str]:
        """The variables under which a process is checked."""
        return {
            "TORCH_NPU_DRIVER": "host",
            "TORCH_NPU_HOST_STRICT": "1",
            "TORCH_NPU_CHECK_DIR": str(self.path),
        }

    def read_on(self) -> list[Occurrences]:
        """Gives the findings that have been seen since the last call."""
        seen: dict[int, Occurrences] = {}
        for path in self.path.rglob("*.jsonl"):
            log = self._logs.setdefault(path, ProcessLog())
            seen |= {id(each): each for each in log.read_on(path)}
        return list(seen.values())

    def logs(self) -> list[ProcessLog]:
        """Of all processes that have used a device, by rank."""
        self.read_on()
        return sorted(self._logs.values(), key=lambda log: (log.rank is None, log.rank, log.pid))
