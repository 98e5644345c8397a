"""The launcher's end of its connections to workers that are in a `restartable` function."""

import contextlib
import json
import os
import socket
import uuid
from typing import Any

from torch_npu.distributed._launcher_link import FAILED, LONGEST_MESSAGE, READY, STOP
from torch_npu_watchdog import local_sockets


class WorkerLink:
    """No call blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self.is_open = True
        self.failure = ""  # What its function has raised in this generation.
        self.is_ready = False  # To be given the next.

    def read(self) -> None:
        """Takes in what the worker has said."""
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while message := self._socket.recv(LONGEST_MESSAGE):
                    self.is_ready = message == READY
                    if message.startswith(FAILED):
                        self.failure = message.removeprefix(FAILED).decode(errors="replace")
            self.close()

    def stop(self) -> None:
        """Asks the worker to unwind."""
        self._send(STOP)

    def assign(self, assignment: dict[str, Any]) -> None:
        """Has a worker that is ready call its function again."""
        self.failure, self.is_ready = "", False
        self._send(json.dumps(assignment).encode())

    def close(self) -> None:
        """A worker that has failed then raises its error."""
        self.is_open = self.is_ready = False
        self._socket.close()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # It has gone, which `read` finds.
            self._socket.send(message, socket.MSG_NOSIGNAL)


class WorkerLinks:
    """For the main thread alone."""

    def __init__(self) -> None:
        self.address = f"torch_npu-launcher-{uuid.uuid4().hex}"
        self._listener = local_sockets.listen(self.address)
        self._listener.setblocking(False)
        self._by_worker: dict[int, WorkerLink] = {}

    def current(self) -> dict[int, WorkerLink]:
        """The open links by their workers' pids, with all that has been said so far."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._admit(self._listener.accept()[0])
        for link in self._by_worker.values():
            if link.is_open:
                link.read()
        self._by_worker = {pid: link for pid, link in self._by_worker.items() if link.is_open}
        return self._by_worker

    def _admit(self, connection: socket.socket) -> None:
        try:
            # Each worker leads a session. It may be a shell, and the script its child.
            worker = os.getsid(local_sockets.own_peer(connection))
        except OSError:
            return connection.close()
        if earlier := self._by_worker.get(worker):
            earlier.close()
        self._by_worker[worker] = WorkerLink(connection)
