"""Whether a check for silent corruption has put this rank's state in doubt."""

import contextlib
import time
from collections.abc import Callable

# Each judges the readings that its check has yet to, and may wait for the device.
pending_checks: list[Callable[[], None]] = []
_until = 0.0


def note(seconds: float = 300) -> None:
    """The doubt lasts until the checks have been quiet for so long."""
    global _until
    _until = max(_until, time.monotonic() + seconds)


def is_raised() -> bool:
    """Takes in all backward passes so far."""
    for check in pending_checks:
        check()
    return time.monotonic() < _until


def clear() -> None:
    """The state has been replaced by an earlier one."""
    global _until
    with contextlib.suppress(RuntimeError):  # What is still to be judged is about the old one.
        is_raised()
    _until = 0.0
