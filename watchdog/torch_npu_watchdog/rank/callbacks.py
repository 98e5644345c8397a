"""Calls the script's `on_incident` functions. Threads: one for each incident."""

import contextlib
import copy
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from torch_npu_watchdog import threads

# For them to finish, before the next incident's or the end of the process.
_JOIN_SECONDS = 2

registered: list[Callable[[dict[str, Any]], object]] = []
_latest: threading.Thread | None = None


def deliver(incident: dict[str, Any]) -> None:
    """Calls every registered function with the incident, on a new thread."""
    global _latest
    if registered:
        with contextlib.suppress(RuntimeError):  # The interpreter is ending.
            _latest = threads.start("on_incident", _call_all, incident, _latest)


def let_finish() -> None:
    """Waits briefly for the callbacks that are running."""
    if _latest:
        _latest.join(_JOIN_SECONDS)


def _call_all(incident: dict[str, Any], earlier: threading.Thread | None) -> None:
    if earlier:
        earlier.join(_JOIN_SECONDS)
    for callback in list(registered):
        try:
            callback(copy.deepcopy(incident))
        except BaseException:  # Also `sys.exit`, which would end only this thread.
            print("An on_incident callback failed:", traceback.format_exc(), file=sys.stderr)
