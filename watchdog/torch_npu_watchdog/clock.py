"""Time for deadlines."""

import time

_LONGEST_GAP = 0.5


class RunningClock:
    """Seconds since it was made, for an owner that reads it a few times a second.

    A longer gap means that this process was stopped, and so probably were its peers, so it counts
    as a short one.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        """Reads the clock."""
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, _LONGEST_GAP)
        return self._now
