"""Reads and writes rank files. A reader maps no memory, so a damaged file cannot hurt it."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from torch_npu_watchdog.board import layout
from torch_npu_watchdog.board.records import Launch, Queue, RankState, Trace
from torch_npu_watchdog.files import open_own, write_whole

_READ_ATTEMPTS = 8
_decode_state = msgspec.json.Decoder(RankState).decode


def read_state(file: int) -> RankState | None:
    """A rank file's state. None if the rank has published nothing, or nothing readable."""
    return read(file)[1]


def read(file: int) -> tuple[layout.Header | None, RankState | None]:
    """A rank file's header, and the state that it announces. Either may be None."""
    header = layout.read_header(file)
    for _ in range(_READ_ATTEMPTS):
        if header is None:
            break
        side = header.serial % 2
        length = min(header.odd_length if side else header.even_length, layout.TEXT_BYTES)
        text = os.pread(file, length, layout.TEXTS_OFFSET + side * layout.TEXT_BYTES)
        serial, header = header.serial, layout.read_header(file)
        if header and header.serial == serial:
            with contextlib.suppress(ValueError, RecursionError):
                return header, _decode_state(text)
    return header, None


def add_late_launches(file: int, state: RankState) -> None:
    """Add the calls that a recorder's rank has made since its last heartbeat."""
    groups = {group.id: group for group in state.groups}
    for launch in sorted(_launches(file), key=lambda launch: launch.sequence):
        if (group := groups.get(launch.group)) is None:
            continue
        place = launch.kind, launch.peer, launch.tag
        queue = next((q for q in group.queues if (q.kind, q.peer, q.tag) == place), None)
        if queue is None:
            group.queues.append(queue := Queue(*place))
        if launch.sequence > queue.enqueued:
            launch.call.sequence = queue.enqueued = queue.started = launch.sequence
            queue.calls.append(launch.call)


def _launches(file: int) -> Iterator[Launch]:
    ring = os.pread(file, layout.LAUNCHES * layout.LAUNCH_BYTES, layout.LAUNCHES_OFFSET)
    for start in range(0, len(ring), layout.LAUNCH_BYTES):
        with contextlib.suppress(ValueError, RecursionError):  # Unused, or half written.
            text = ring[start : start + layout.LAUNCH_BYTES].partition(b"\0")[0]
            yield msgspec.json.decode(text, type=Launch)


def merged(states: Sequence[RankState]) -> RankState:
    """One rank's state, from those of its publishers."""
    first, *others = states
    for other in others:
        first.groups += other.groups
        if other.state == "running":
            first.ending = other.ending if first.ending == "finished" else first.ending
            first.state = "running"
        elif first.ending in ("", "finished") and other.ending not in ("", "finished"):
            first.ending = other.ending
        first.fault, first.detail = first.fault or other.fault, first.detail or other.detail
        first.silent, first.memory = min(first.silent, other.silent), first.memory or other.memory
        first.blocked |= other.blocked
        first.stale |= other.stale
    return first


class RankFileWriter:
    """A recorder's file. One thread at a time may publish, and any may note a launch."""

    def __init__(self, board: Path, rank: int) -> None:
        self._path = board / f"recorder-{rank}"
        self._lock = open_own(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        layout.lock(self._lock)
        # Not the lock's descriptor, whose lock a mapping and a forked child would keep.
        self.file = open_own(self._path, os.O_RDWR)
        # All room is taken now: a full file system would later crash the writer.
        os.posix_fallocate(self.file, 0, layout.RECORDER_FILE_BYTES)
        os.lseek(self.file, 0, os.SEEK_END)
        self._memory = mmap.mmap(self.file, layout.RECORDER_FILE_BYTES)
        self._serial = self._launches = 0
        layout.write_field(self.file, "magic", layout.MAGIC)

    def publish(self, state: RankState) -> None:
        """Makes this the rank's current state, and renews its heartbeat."""
        now = time.monotonic_ns()
        # The oldest groups matter most, and the first is the default group.
        while len(text := msgspec.json.encode(state)) > layout.TEXT_BYTES:
            state = msgspec.structs.replace(state, groups=state.groups[: len(state.groups) // 2])
        self._serial += 1
        side = self._serial % 2
        # Through the mapping, since a system call would hand the GIL to a busy thread each time.
        start = layout.TEXTS_OFFSET + side * layout.TEXT_BYTES
        self._memory[start : start + len(text)] = text
        layout.set_field(self._memory, "odd_length" if side else "even_length", len(text))
        layout.set_field(self._memory, "serial", self._serial)
        layout.set_field(self._memory, "heartbeat", now)

    def header(self) -> layout.Header:
        """The header as it is now, with what the monitor has written."""
        return layout.Header._make(layout.HEADER.unpack_from(self._memory))

    def verdict(self) -> str:
        """The message that the monitor has left, or an empty one."""
        length = min(self.header().verdict_length, layout.VERDICT_BYTES)
        return os.pread(self.file, length, layout.VERDICT_OFFSET).decode(errors="replace")

    def note_raised(self) -> None:
        """Tells the monitor that the script has been given the verdict."""
        layout.set_field(self._memory, "has_raised", 1)

    def note_launch(self, text: bytes) -> int:
        """Records a call ahead of the next heartbeat.

        `text` is a Launch, and a zero byte. Returns what `forget_launch` takes.
        """
        self._launches = slot = (self._launches + 1) % layout.LAUNCHES
        start = layout.LAUNCHES_OFFSET + slot * layout.LAUNCH_BYTES
        if len(text) <= layout.LAUNCH_BYTES:
            self._memory[start : start + len(text)] = text
        return start

    def forget_launch(self, start: int) -> None:
        """Takes back a call that the backend has refused."""
        self._memory[start] = 0

    def publish_trace(self, trace: Trace) -> None:
        """Writes the flight recorder beside the rank file."""
        write_whole(self._path.with_suffix(".trace"), msgspec.json.encode(trace))

    def unlock(self) -> None:
        """Shows the rank as gone."""
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1
