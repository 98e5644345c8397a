"""Carries slots from one worker to another over TCP, while training goes on.

Each end sends a random challenge. The receiver signs both. The sender signs them together with its
request: the version that must be kept, a header, and a hash of what will be unpickled. The receiver
answers with one byte, takes the content, and answers with another. The key comes from the job's
secret and from the receiver's token, which travels through the process group.
"""

import contextlib
import hashlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from typing import NamedTuple

from torch_npu.distributed._checkpoint.slots import HEADER, Header, Slot, Slots, Version
from torch_npu.distributed._checkpoint.snapshot import pickled_part
from torch_npu.distributed._own_address import family_of
from torch_npu_watchdog import settings, threads

_REQUEST = struct.Struct(f"<QQ{HEADER.size}s32s")
_CHALLENGE_BYTES, _SIGNATURE_BYTES = 16, 32
_REQUEST_SECONDS = 30
_MOST_STRANGERS = 64  # Connections that have yet to prove themselves. The oldest makes room.
_ATTEMPTS = 10  # Since a sender is a stranger at first.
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
        self._strangers: list[socket.socket] = []
        self._changed = threading.Condition()
        self._is_closed = False
        listener = socket.create_server((host, 0), family=family_of(host))
        self.receiver = Receiver(host, listener.getsockname()[1], os.urandom(16))
        threads.start(_THREAD, self._accept, listener)

    def send(self, slot: Slot, to: Receiver, kept: Version | None) -> None:
        """Begins to copy a slot, which must not change until `unfinished` is empty."""
        done: futures.Future[None] = futures.Future()
        self._sending[done] = to
        header, content = slot.header, slot.content()
        request = _REQUEST.pack(*(kept or (0, 0)), HEADER.pack(*header), _digest(slot))

        def attempt() -> bool:
            with self._using(socket.socket(family_of(to.host))) as connection:
                connection.connect((to.host, to.port))
                try:
                    _introduce(connection, to, request)
                except ConnectionError:
                    return False
                connection.sendall(content)  # sendfile, which goes page by page, is slower.
                _read(connection, 1)
                return True

        def run() -> None:
            try:
                if not any(attempt() for _ in range(_ATTEMPTS)):
                    raise ConnectionError("the receiver does not take it")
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
                if self._is_closed:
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
            while not self._is_closed:
                try:
                    connection = listener.accept()[0]
                except OSError:  # Such as a lack of descriptors, which passes.
                    time.sleep(0.01)
                    continue
                with self._changed, contextlib.suppress(OSError):
                    self._strangers.append(connection)
                    if len(self._strangers) > _MOST_STRANGERS:
                        self._strangers.pop(0).shutdown(socket.SHUT_RDWR)
                threads.start(_THREAD, self._receive, connection)

    def _receive(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), self._using(connection):
            try:
                step, origin, packed, digest = _REQUEST.unpack(_admit(connection, self.receiver))
            finally:
                with self._changed, contextlib.suppress(ValueError):
                    self._strangers.remove(connection)
            connection.sendall(b"!")
            header = Header(*HEADER.unpack(packed))
            slot = self._slots.claim(header, Version(step, origin))
            _fill(slot.content(), connection)
            if _digest(slot) == digest:
                slot.header = header
                connection.sendall(b"!")


def _introduce(connection: socket.socket, to: Receiver, request: bytes) -> None:
    connection.sendall(challenges := os.urandom(_CHALLENGE_BYTES))
    challenges += _read(connection, _CHALLENGE_BYTES)
    _check_signature(connection, to, b"receiver" + challenges)
    connection.sendall(request + _sign(to, b"sender" + challenges + request))
    _read(connection, 1)


def _admit(connection: socket.socket, own: Receiver) -> bytes:
    connection.settimeout(_REQUEST_SECONDS)
    challenges = _read(connection, _CHALLENGE_BYTES) + os.urandom(_CHALLENGE_BYTES)
    connection.sendall(challenges[_CHALLENGE_BYTES:] + _sign(own, b"receiver" + challenges))
    request = _read(connection, _REQUEST.size)
    _check_signature(connection, own, b"sender" + challenges + request)
    connection.settimeout(None)
    return request


def _sign(receiver: Receiver, message: bytes) -> bytes:
    secret = os.fsencode(settings.text("TORCH_NPU_JOB_SECRET"))
    return hmac.digest(receiver.token + secret, message, "sha256")


def _check_signature(connection: socket.socket, receiver: Receiver, message: bytes) -> None:
    if not hmac.compare_digest(_read(connection, _SIGNATURE_BYTES), _sign(receiver, message)):
        raise PermissionError("it is no rank of this job, or has another TORCH_NPU_JOB_SECRET")


def _digest(slot: Slot) -> bytes:
    return hashlib.sha256(pickled_part(slot)).digest()


def _read(connection: socket.socket, size: int) -> bytes:
    _fill(memoryview(data := bytearray(size)), connection)
    return bytes(data)


def _fill(rest: memoryview, connection: socket.socket) -> None:
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other end has hung up")
        rest = rest[count:]
