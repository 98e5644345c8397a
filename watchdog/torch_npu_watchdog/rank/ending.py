"""How the process ends: what it ends with, and whether it may end well."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch_npu_watchdog.text import say

_Handler = Callable[[BaseException | None], None]

_handler: _Handler | None = None
_unheard: str | None = None
_finalizer_pid = 0
_skips_teardown = False


@functools.cache
def install() -> None:
    """Registers the exit handlers.

    Early, so that the script's own exit handlers run first and may still use its groups.
    """
    atexit.register(_repeat_verdict)
    atexit.register(_at_exit)


def run_before_other_handlers() -> None:
    """Makes the exit handler the first to run.

    For a backend whose own exit handler waits for the device, and then shuts it down.
    """
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def skip_teardown() -> None:
    """Has the process exit with status 1 before Python's teardown.

    The process has failed, and its backend would wait for a call that never ends.
    """
    global _skips_teardown
    _skips_teardown = True


def call_at_exit(handler: _Handler) -> None:
    """Sets what is called at exit, with the exception that the script ended with."""
    global _handler, _finalizer_pid
    _handler = handler
    # Forked children of multiprocessing run its finalizers, and not atexit's handlers.
    if _is_multiprocessing_child() and _finalizer_pid != os.getpid():
        from multiprocessing import util

        _finalizer_pid = os.getpid()
        util.Finalize(None, _at_end_of_child, exitpriority=-1000)


def note_unheard_verdict(summary: str) -> None:
    """Has the process end with status 1, since the script was never given this verdict."""
    global _unheard
    _unheard = summary


def forget_unheard_verdict() -> None:
    """Lets the process end well again.

    A script that begins a new job, or has been told since, has dealt with it.
    """
    global _unheard, _skips_teardown
    _unheard, _skips_teardown = None, False


def passing_error() -> BaseException | None:
    """The exception that is being handled. A failing exit counts as the one that led to it."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.__context__ if error.code else None
    return error


def set_failing_status() -> None:
    """Makes the exit status 1. For an exit handler, since Python ignores what that raises."""
    if _is_multiprocessing_child():
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)  # As multiprocessing is about to, with its own status.
    import ctypes

    # C's handlers run after Python's, so the script's own still run and its files are flushed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _at_exit() -> None:
    _end(getattr(sys, "last_value", None))


def _repeat_verdict() -> None:
    error: Any = getattr(sys, "last_value", None)
    if type(error).__name__ == "ChildFailedError":
        from torch_npu_watchdog.rank import torchrun

        torchrun.repeat_verdict([failure.pid for failure in error.failures.values()])


def _at_end_of_child() -> None:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    if all(thread.daemon for thread in others):  # Otherwise the child's work goes on.
        _end(passing_error())


def _end(error: BaseException | None) -> None:
    global _unheard
    if _handler:
        _handler(error)
    summary, _unheard = _unheard, None
    if summary and error is None:
        say(f"this process ends with status 1, because of this verdict: {summary}")
        set_failing_status()
    if _skips_teardown:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


os.register_at_fork(after_in_child=forget_unheard_verdict)
