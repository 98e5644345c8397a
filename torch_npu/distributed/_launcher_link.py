"""A restartable worker's connection to `torch_npu_run`. Each packet is one message.

The worker says FAILED with its error, and READY once it has unwound. The launcher says STOP if it
wants to keep the worker, and later sends an assignment as JSON. Otherwise it hangs up.
"""

import contextlib
import json
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator

from torch_npu_watchdog import local_sockets, threads

VARIABLE = "TORCH_NPU_LAUNCHER_SOCKET"
FAILED, READY, STOP = b"failed ", b"ready", b"stop"
LONGEST_MESSAGE = 1 << 16
_CONNECT_SECONDS = 60


class LauncherLink:
    """Threads: one listens until `close`, and calls `interrupt` when the launcher says STOP."""

    def __init__(self, address: str, interrupt: Callable[[], None]) -> None:
        self._socket = local_sockets.connect(address, _CONNECT_SECONDS)
        self._socket.settimeout(None)  # The launcher's waits have deadlines, and it kills.
        self._interrupt = interrupt
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()  # So that no interruption comes after `working` has ended.
        self._is_working = False
        self.is_stopped = False
        self._listener = threads.start("npu-launcher-link", self._listen)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The time in which the worker may be interrupted."""
        self._is_working = True
        try:
            yield
        finally:
            with self._lock:
                self._is_working = False

    def asks_to_unwind(self, failure: str) -> bool:
        """Ends the generation, unless something else has, and waits for the launcher's decision."""
        self._send(FAILED + failure.partition("\n")[0][:2000].encode(errors="replace"))
        return self._messages.get() == STOP

    def say_ready(self) -> None:
        """The worker has unwound."""
        self._send(READY)

    def await_next_generation(self) -> None:
        """Takes on its variables and log files."""
        if not (message := self._messages.get()):
            raise SystemExit("error: this worker has lost its launcher")
        assignment = json.loads(message)
        os.environ.update(assignment["env"])
        os.environ.pop(VARIABLE, None)  # A child that connected would take this link's place.
        for number, name in enumerate(("stdout", "stderr"), start=1):
            if assignment[name]:
                getattr(sys, name).flush()
                with open(assignment[name], "w") as file:
                    os.dup2(file.fileno(), number)

    def close(self) -> None:
        """From now on this is a worker like any other."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # The listener hears of it too.
            self._socket.send(message, socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while message := self._socket.recv(LONGEST_MESSAGE):
                    self.is_stopped = message == STOP
                    if self.is_stopped:
                        self._on_stop()
                    self._messages.put(message)
        finally:
            self._messages.put(b"")

    def _on_stop(self) -> None:
        with self._lock:
            if self._is_working:
                self._interrupt()
