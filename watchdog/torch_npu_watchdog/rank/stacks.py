"""Gives the monitor this process's Python stacks, where it may not read them from outside."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import struct
import sys
import threading
import traceback
from pathlib import Path

from torch_npu_watchdog import files, tracebacks

_F_SETSIG, _F_SETOWN_EX, _F_OWNER_TID = 10, 15, 0
_signals_in_use: set[int] = set()


def as_text() -> bytes:
    """The stacks of all threads, with the main one first."""
    frames = sys._current_frames()
    texts = []
    for thread in threading.enumerate():
        if thread.ident in frames:
            stack = traceback.walk_stack(frames[thread.ident])
            places = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in stack]
            texts.append(tracebacks.format_thread(thread.name, places))
    return "".join(texts).encode(errors="backslashreplace")


class DumpWithoutGil:
    """A write to `fifo` has the kernel signal this thread, and faulthandler fill `file`."""

    def __init__(self, fifo: Path, file: int) -> None:
        self._fifo = files.open_pipe(fifo)
        numbers = range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1)
        free = (n for n in numbers if n not in _signals_in_use and not signal.getsignal(n))
        self._signal = next(free, 0)
        if not self._signal:
            return
        _signals_in_use.add(self._signal)
        faulthandler.register(self._signal, file, all_threads=True)
        with contextlib.suppress(OSError):
            owner = struct.pack("ii", _F_OWNER_TID, threading.get_native_id())
            fcntl.fcntl(self._fifo, _F_SETOWN_EX, owner)
            fcntl.fcntl(self._fifo, _F_SETSIG, self._signal)
            fcntl.fcntl(self._fifo, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def close(self) -> None:
        """Stops listening. Call it on the same thread, so that no signal is still on its way."""
        fcntl.fcntl(self._fifo, fcntl.F_SETFL, os.O_NONBLOCK)  # A forked child may keep it open.
        os.close(self._fifo)
        if self._signal:
            faulthandler.unregister(self._signal)
            _signals_in_use.discard(self._signal)
