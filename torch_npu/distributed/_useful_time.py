"""The time that a worker has spent on steps that were not done before, for the launcher."""

import os
import struct
import time

FILE = "useful-time"
_RECORD = struct.Struct("<Qd")  # The highest step so far, and the seconds.


def read(file: int) -> tuple[int, float] | None:
    """The record in a keeper's file, or None if no step has been saved."""
    content = os.pread(file, _RECORD.size, 0)
    return _RECORD.unpack(content) if len(content) == _RECORD.size else None


class UsefulTime:
    """Counts from one save to the next."""

    def __init__(self, file: int) -> None:
        self.file = file
        self.restart()

    def restart(self) -> None:
        """What has happened since the last save was no training."""
        self._since = time.monotonic()

    def count(self, step: int) -> None:
        """Adds the time up to this save, unless it repeats a step."""
        highest, seconds = read(self.file) or (0, 0.0)
        if step > highest:
            os.pwrite(self.file, _RECORD.pack(step, seconds + time.monotonic() - self._since), 0)
        self.restart()
