"""At the end of the process, waits for the saves under way, and fails if one was lost."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from torch_npu_watchdog.rank.ending import set_failing_status

# Waits for a save, and returns its error.
Join = Callable[[], BaseException | None]

# The saves whose outcome the script has not been told.
unreported_saves: dict[Join, Path] = {}
has_begun = False


def wait_through_exits(join: Join) -> BaseException | None:
    """A preempted job often gets a second SIGTERM, whose handler then exits again."""
    while True:
        with contextlib.suppress(SystemExit):
            return join()


def _finish_saves() -> None:
    global has_begun
    has_begun = True
    has_failed = False
    for join, path in list(unreported_saves.items()):
        try:
            error = wait_through_exits(join)
        except BaseException as interruption:
            error = interruption
        if error is not None:
            has_failed = True
            text = "".join(traceback.format_exception_only(error))
            with contextlib.suppress(OSError, ValueError):
                print(f"The checkpoint {path} was not saved: {text}", file=sys.stderr, flush=True)
    if has_failed:
        set_failing_status()


# Unlike atexit's handlers, these also run in the children of multiprocessing.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=unreported_saves.clear)
