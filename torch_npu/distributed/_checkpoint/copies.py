"""Carries slots from one worker to another over TCP, while training goes on.

A sender gives the receiver's token, the version that must be kept, a header and the content. The
receiver answers with one byte. Tokens travel through the process group, so only ranks have them.
"""

import contextlib
import hmac
import os
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import NamedTuple

from torch_npu.distributed._checkpoint.slots import (
    CONTENT_AT,
    HEADER,
    Header,
    Slot,
    Slots,
    Version,
)
from torch_npu.distributed._own_address import family_of
from torch_npu_watchdog import threads

_REQUEST = struct.Struct(f"<16sQQ{HEADER.size}s")
_REQUEST_SECONDS = 30
_MOST_CONNECTIONS = 256
_THREAD = "npu-checkpoint-copy"


class Receiver(NamedTuple):
    """Where a worker takes copies, and from whom."""

    host: str
    port: int
    token: bytes


class Copies:
    """Threads: one accepts, and each transfer has one at either end. `close` ends them all.

    A transfer has no deadline of its own, so that it is one call without the GIL.
    """

    def __init__(self, slots: Slots, host: str) -> None:
        self._slots = slots
        self._sending: dict[futures.Future[None], Receiver] = {}
        self._sockets: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._is_closed = False
        listener = socket.create_server((host, 0), family=family_of(host))
        self.receiver = Receiver(host, listener.getsockname()[1], os.urandom(16))
        threads.start(_THREAD, self._accept, listener)

    def send(self, slot: Slot, to: Receiver, kept: Version | None) -> None:
        """Begins to copy a slot, which must not change until `unfinished` is empty."""
        done: futures.Future[None] = futures.Future()
        self._sending[done] = to
        header = slot.header
        request = _REQUEST.pack(to.token, *(kept or (0, 0)), HEADER.pack(*header))

        def run() -> None:
            try:
                with self._using(socket.socket(family_of(to.host))) as connection:
                    connection.connect((to.host, to.port))
                    connection.sendall(request)
                    with open(slot.file, "rb", buffering=0, closefd=False) as file:
                        connection.sendfile(file, CONTENT_AT, header.size)
                    if not connection.recv(1):
                        raise ConnectionError("the receiver has not kept it")
                done.set_result(None)
            except OSError as error:
                done.set_exception(OSError(f"{to.host}, port {to.port}: {error}"))

        threads.start(_THREAD, run)

    def unfinished(self, seconds: float) -> list[Receiver]:
        """Waits so long for the transfers that were begun. Raises OSError if one has failed."""
        for done in futures.wait(self._sending, seconds).done:
            del self._sending[done]
            done.result()
        return list(self._sending.values())

    def close(self) -> None:
        """Returns when no thread touches a slot any more."""
        with self._changed:
            self._is_closed = True
            while self._sockets:
                for each in self._sockets:
                    with contextlib.suppress(OSError):
                        each.shutdown(socket.SHUT_RDWR)
                self._changed.wait(0.05)

    @contextlib.contextmanager
    def _using(self, connection: socket.socket) -> Iterator[socket.socket]:
        with connection:
            with self._changed:
                if self._is_closed or len(self._sockets) > _MOST_CONNECTIONS:
                    raise ConnectionAbortedError("no more connections are taken")
                self._sockets.add(connection)
            try:
                connection.settimeout(None)  # Whatever the script has made the default.
                yield connection
            finally:
                with self._changed:
                    self._sockets.remove(connection)
                    self._changed.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), self._using(listener):
            while True:
                threads.start(_THREAD, self._receive, listener.accept()[0])

    def _receive(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), self._using(connection):
            connection.settimeout(_REQUEST_SECONDS)
            _fill(memoryview(request := bytearray(_REQUEST.size)), connection)
            token, step, origin, packed = _REQUEST.unpack(request)
            if not hmac.compare_digest(token, self.receiver.token):
                return
            connection.settimeout(None)
            header = Header(*HEADER.unpack(packed))
            slot = self._slots.claim(header, Version(step, origin))
            _fill(slot.content(), connection)
            slot.header = header
            connection.sendall(b"!")


def _fill(rest: memoryview, connection: socket.socket) -> None:
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the sender has gone")
        rest = rest[count:]
