"""Starts the package's threads, so that none fails unnoticed."""

import threading
import traceback
from collections.abc import Callable

from torch_npu_watchdog.text import say


def start(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Runs `target` on a daemon thread. What it raises goes to the job's log.

    Not through `threading.excepthook`, which a script may replace, and which takes stderr's lock.
    """

    def run() -> None:
        try:
            target(*arguments)
        except BaseException:
            say(f"warning: its thread '{name}' has failed.\n{traceback.format_exc().rstrip()}")

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
