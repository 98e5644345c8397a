"""The watchdog's work that needs the interpreter: stacks, callbacks, and starting the metrics.

Threads: one per job, which reads the watchdog's socket and ends when the watchdog closes it.
"""

import atexit
import contextlib
import faulthandler
import functools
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
# For callbacks to finish, when a verdict ends the process.
_EXIT_SECONDS = 2

_delivering = threading.Lock()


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
    with link, contextlib.suppress(ConnectionError):
        while message := link.recv(_LONGEST_MESSAGE):
            if message == b"stacks":
                link.send(_stacks().encode(errors="backslashreplace")[: 16 << 10])
            else:
                _deliver(message)


def _deliver(message: bytes) -> None:
    with _delivering:
        for callback in list(watchdog._callbacks):
            try:
                callback(json.loads(message))
            except Exception:
                print("An on_incident callback failed:", traceback.format_exc(), file=sys.stderr)


@atexit.register
def _let_callbacks_finish() -> None:
    if _delivering.acquire(timeout=_EXIT_SECONDS):
        _delivering.release()


def _stacks() -> str:
    frames = sys._current_frames()
    # The main thread comes first.
    return "".join(
        f"Thread {thread.name} (most recent call last):\n"
        + "".join(traceback.format_stack(frames[thread.ident], _FRAMES_PER_THREAD))
        for thread in threading.enumerate()
        if thread.ident in frames and thread.name != _THREAD_NAME
    )
