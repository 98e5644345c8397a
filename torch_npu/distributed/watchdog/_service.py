"""The watchdog's work that needs the interpreter: stacks, callbacks, and starting the metrics.

Threads: one per job, which reads the watchdog's socket and ends when the watchdog closes it; and
one per incident, for the callbacks.
"""

import atexit
import contextlib
import faulthandler
import functools
import itertools
import json
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

from torch_npu.distributed import watchdog

_LONGEST_MESSAGE = 256 << 10
_FRAMES_PER_THREAD = 24
_THREAD_NAME = "hccl-watchdog-service"
# For callbacks to finish, before the next incident's or the end of the process.
_CALLBACK_SECONDS = 2

_deliveries: list[threading.Thread] = []  # The latest.


def start(descriptor: int, board: bytes) -> tuple[int, int]:
    """Returns the signal that dumps all stacks without the GIL, and the file they go to."""
    link = socket.socket(fileno=descriptor)
    link.settimeout(None)  # Whatever default the script has set.
    threading.Thread(target=_serve, args=(link,), name=_THREAD_NAME, daemon=True).start()
    if board and os.environ.get("TORCH_NPU_METRICS_PORT", "").strip():
        from torch_npu.distributed.watchdog import _metrics_server

        _metrics_server.start_for_job(Path(os.fsdecode(board)))
    return _register_stack_signal()


@functools.cache
def _register_stack_signal() -> tuple[int, int]:
    for number in range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1):
        if signal.getsignal(number) == signal.SIG_DFL:
            file = os.memfd_create("python-stacks")
            faulthandler.register(number, file, all_threads=True)
            return number, file
    return -1, -1


def _serve(link: socket.socket) -> None:
    """A slow answer is taken for a held GIL, so nothing here may block or read a file."""
    with link, contextlib.suppress(ConnectionError):
        while message := link.recv(_LONGEST_MESSAGE):
            if message == b"stacks":
                link.send(_stacks().encode(errors="backslashreplace")[: 16 << 10])
            elif watchdog._callbacks:
                arguments = message, _deliveries[-1:]
                _deliveries[:] = [threading.Thread(target=_deliver, args=arguments, daemon=True)]
                with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                    _deliveries[0].start()


def _deliver(message: bytes, earlier: list[threading.Thread]) -> None:
    _await(earlier, _CALLBACK_SECONDS)
    for callback in list(watchdog._callbacks):
        try:
            callback(json.loads(message))
        except Exception:
            print("An on_incident callback failed:", traceback.format_exc(), file=sys.stderr)


def _await(threads: list[threading.Thread], seconds: float) -> None:
    for thread in threads[:]:
        if thread.is_alive():
            thread.join(seconds)


atexit.register(_await, _deliveries, _CALLBACK_SECONDS)


def _stacks() -> str:
    """In faulthandler's form, with the main thread first."""
    frames = sys._current_frames()
    lines = []
    for thread in threading.enumerate():
        if thread.ident in frames and thread.name != _THREAD_NAME:
            lines.append(f"Thread {thread.name} (most recent call first):\n")
            stack = traceback.walk_stack(frames[thread.ident])
            for frame, line in itertools.islice(stack, _FRAMES_PER_THREAD):
                code = frame.f_code
                lines.append(f'  File "{code.co_filename}", line {line} in {code.co_name}\n')
    return "".join(lines)
