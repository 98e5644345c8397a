"""Whether a check for silent corruption has put this rank's state in doubt."""

import contextlib
import time
from collections.abc import Callable

# Each judges the readings that its check has yet to, and may wait for the device.
pending_checks: list[Callable[[], None]] = []
_until = 0.0
_is_new = False


def note(seconds: float = 300) -> None:
    """The doubt lasts until the checks have been quiet for so long, and for one save at least."""
    global _until, _is_new
    _until, _is_new = max(_until, time.monotonic() + seconds), True


def is_raised() -> bool:
    """For a save. Takes in all backward passes so far."""
    global _is_new
    for check in pending_checks:
        check()
    is_new, _is_new = _is_new, False
    return is_new or time.monotonic() < _until


def clear() -> None:
    """The state has been replaced by an earlier one."""
    global _until, _is_new
    with contextlib.suppress(RuntimeError):  # What is still to be judged is about the old one.
        is_raised()
    _until, _is_new = 0.0, False
