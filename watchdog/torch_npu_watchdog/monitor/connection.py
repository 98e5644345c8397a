"""A connection between two monitors, on which only those who have the job's key are heard.

Each end sends a random nonce. Frames follow: a length, its signature, a message and its signature.
A signature covers both nonces, the direction and the frame's number, so nothing can be played back.
The length is checked first, so a stranger cannot have anything buffered.
"""

import contextlib
import hmac
import os
import selectors
import socket
from collections.abc import Callable

from torch_npu_watchdog.monitor import messages
from torch_npu_watchdog.monitor.messages import Message

LARGEST_MESSAGE = 256 << 20
_NONCE_BYTES = _SIGNATURE_BYTES = 16
_HEADER_BYTES = 4 + _SIGNATURE_BYTES


class Connection:
    """It never blocks. The selector's data is the function to call when the socket is ready."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        sock: socket.socket,
        key: bytes,
        is_caller: bool,
        receive: Callable[["Connection", Message], None],
        on_close: Callable[[], None],
    ) -> None:
        self.is_open = True
        self.is_trusted = False  # Whether a signed message has come.
        self.bytes_in = self.bytes_out = 0
        self._selector, self._socket, self._key, self._is_caller = selector, sock, key, is_caller
        self._receive, self._on_close = receive, on_close
        self._nonce = os.urandom(_NONCE_BYTES)
        self._session = b""
        self._unsent: list[bytes] = []  # Until there is a session.
        self._incoming, self._outgoing = bytearray(), bytearray(self._nonce)
        self._frames_in = self._frames_out = 0
        self._length: int | None = None  # Of the message whose header has been read.
        self._events = selectors.EVENT_READ | selectors.EVENT_WRITE
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        selector.register(sock, self._events, self._on_ready)

    @property
    def is_flushed(self) -> bool:
        """Whether nothing is left to send."""
        return not (self.is_open and (self._outgoing or self._unsent))

    def send(self, encoded: bytes) -> None:
        """Queues an encoded message, and sends what the socket takes now."""
        if not self._session:
            self._unsent.append(encoded)
        elif self.is_open:
            self._frames_out += 1
            length = len(encoded).to_bytes(4, "big")
            for part in length, encoded:
                self._outgoing += part + self._sign(self._is_caller, self._frames_out, part)
            self._write()

    def close(self) -> None:
        """Closes the socket and tells the owner, once."""
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self._socket)
            self._socket.close()
            self._on_close()

    def _sign(self, by_caller: bool, frame: int, part: bytes) -> bytes:
        signed = b"%d %d %d " % (by_caller, frame, len(part)) + part
        return hmac.digest(self._session, signed, "sha256")[:_SIGNATURE_BYTES]

    def _on_ready(self, events: int) -> None:
        if self.is_open and events & selectors.EVENT_READ:
            try:
                self._read()
            except (OSError, ValueError, RecursionError):
                self.close()
        if self.is_open and events & selectors.EVENT_WRITE:
            self._write()

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                sent = self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)
                self.bytes_out += sent
                del self._outgoing[:sent]
        except OSError:
            self._outgoing.clear()  # What the peer said before it went is still to be read.
        events = selectors.EVENT_READ | selectors.EVENT_WRITE * bool(self._outgoing)
        if events != self._events:
            self._selector.modify(self._socket, events, self._on_ready)
            self._events = events

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 20 if self._length else 1 << 14)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionError
        self.bytes_in += len(data)
        self._incoming += data
        if not self._session and len(self._incoming) >= _NONCE_BYTES:
            nonces = [self._nonce, self._take(_NONCE_BYTES)][:: 1 if self._is_caller else -1]
            self._session = hmac.digest(self._key, b"".join(nonces), "sha256")
            while self._unsent:
                self.send(self._unsent.pop(0))
        while self._session and self.is_open:
            if self._length is None:
                if len(self._incoming) < _HEADER_BYTES:
                    return
                self._frames_in += 1
                self._length = int.from_bytes(self._take_signed(4), "big")
                if self._length > LARGEST_MESSAGE:
                    raise ValueError("the message is too large")
            if len(self._incoming) < self._length + _SIGNATURE_BYTES:
                return
            message = messages.decode(self._take_signed(self._length))
            self._length, self.is_trusted = None, True
            self._receive(self, message)

    def _take(self, count: int) -> bytes:
        part = bytes(self._incoming[:count])
        del self._incoming[:count]
        return part

    def _take_signed(self, count: int) -> bytes:
        part, signature = self._take(count), self._take(_SIGNATURE_BYTES)
        if not hmac.compare_digest(
            signature, self._sign(not self._is_caller, self._frames_in, part)
        ):
            raise ValueError("the signature is wrong")
        return part
