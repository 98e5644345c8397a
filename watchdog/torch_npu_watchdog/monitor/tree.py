"""Keeps a monitor connected to the others, in a tree whose root is the lowest node that lives.

A node's parent is a lower one, so there is no cycle. It is normally (node - 1) // FAN_IN. Failing
that it is the nearest ancestor, or else the lowest node that answers.
"""

import contextlib
import functools
import hmac
import itertools
import selectors
import socket
from collections.abc import Callable, Container, Iterator

from torch_npu_watchdog.board.records import Roster
from torch_npu_watchdog.monitor import messages
from torch_npu_watchdog.monitor.connection import Connection
from torch_npu_watchdog.monitor.messages import Digest, Message

FAN_IN = 16
_MOST_UNAUTHENTICATED = 64
_HANDSHAKE_SECONDS = 1
# Monitors start at different times. Until then each waits for its own parent.
_START_SECONDS = 3
_LONGEST_SEARCH_SECONDS = 2.5  # Then it judges what it has, and goes on searching.
_LONGEST_PAUSE_SECONDS = 2


class Tree:
    def __init__(
        self,
        roster: Roster,
        secret: bytes,
        selector: selectors.BaseSelector,
        receive: Callable[[Connection, Message], None],
        on_change: Callable[[], None],
        departed: Container[int],
    ) -> None:
        """`receive` gets the messages of the parent and of the children."""
        self.parent: Connection | None = None
        self.children: dict[Connection, Digest] = {}  # With the latest word from each.
        self.is_root = roster.node == 0
        self._roster, self._selector, self._departed = roster, selector, departed
        self._receive, self._on_change = receive, on_change
        self._key = hmac.digest(secret, f"{roster.job} {roster.salt}".encode(), "sha256")
        # A large job's root is busy for longer.
        self._silence = 1.5 + len(roster.nodes) / 512
        self._heard: dict[Connection, tuple[int, float]] = {}  # How many bytes, by when.
        self._now = 0.0
        self._listener: socket.socket | None = None
        self._parent_node = self._called_node = roster.node
        self._call: Connection | None = None
        self._candidates: Iterator[int] | None = None  # While a search is on.
        self._orphaned_at = self._next_search = self._pause = 0.0

    def listen(self) -> None:
        """Opens this node's port for its children."""
        node = self._roster.nodes[self._roster.node]
        self._listener = socket.create_server(
            (node.address, node.port), family=_family(node.address)
        )
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)

    @property
    def neighbours(self) -> list[Connection]:
        """The connections to the children and the parent."""
        return [*self.children, *filter(None, [self.parent])]

    def close(self) -> None:
        """Closes all connections, and the port."""
        for connection in list(self._heard):
            connection.close()
        if self._listener:
            self._selector.unregister(self._listener)
            self._listener.close()

    def tick(self, now: float, is_connected: bool, digest: Callable[[], Digest]) -> None:
        """Drops silent connections, and looks for a parent if a better one may be there."""
        self._now = now
        for connection, (count, heard_at) in list(self._heard.items()):
            if connection.is_trusted and connection.bytes_in != count:
                self._heard[connection] = connection.bytes_in, now
            elif now - heard_at > self._silence_limit(connection):
                connection.close()
            if not connection.is_open:
                del self._heard[connection]
                self.children.pop(connection, None)
        if self.parent and not self.parent.is_open:
            lost, self.parent, self._parent_node = self._parent_node, None, self._roster.node
            self._orphaned_at, self._pause = now, 0
            self._candidates = (node for node in self._better_parents() if node != lost)
        if self._roster.node > 0:
            self._search(now >= _START_SECONDS or is_connected, digest)

    def search_soon(self) -> None:
        """Brings the next search for a parent forward.

        An orphan that is about to judge must know whether a lower node has come back.
        """
        if self.parent is None:
            self._next_search = min(self._next_search, self._now + 0.1)

    def _silence_limit(self, connection: Connection) -> float:
        return self._silence if connection.is_trusted else self._silence - 1.5 + _HANDSHAKE_SECONDS

    def _search(self, has_started: bool, digest: Callable[[], Digest]) -> None:
        if self._candidates is None and self._now >= self._next_search:
            self._candidates = itertools.islice(self._better_parents(), None if has_started else 1)
        while self._candidates is not None and not (self._call and self._call.is_open):
            if (node := next(self._candidates, None)) is not None:
                self._connect(node, digest())
                continue
            self._candidates = None
            self._pause = min(1.5 * self._pause + 0.1, _LONGEST_PAUSE_SECONDS) * has_started
            self._next_search = self._now + max(self._pause, 0.05)
            self.is_root = has_started and self.parent is None
        if has_started and not self.parent:
            self.is_root |= self._now - self._orphaned_at > _LONGEST_SEARCH_SECONDS

    def _better_parents(self) -> Iterator[int]:
        ancestors = [self._roster.node]
        while ancestors[-1] > 0:
            ancestors.append((ancestors[-1] - 1) // FAN_IN)
        others = (node for node in range(self._roster.node) if node not in ancestors)
        for node in itertools.chain(ancestors[1:], others):
            if node == self._parent_node:
                return
            if node not in self._departed:
                yield node

    def _connect(self, node: int, digest: Digest) -> None:
        peer = self._roster.nodes[node]
        sock = socket.socket(_family(peer.address))
        sock.setblocking(False)
        try:
            with contextlib.suppress(BlockingIOError):
                sock.connect((peer.address, peer.port))
        except OSError:
            sock.close()
            return
        self._call, self._called_node = self._add_connection(sock, is_caller=True), node
        self._call.send(messages.encode(digest))

    def _accept(self, _: int) -> None:
        assert self._listener is not None
        with contextlib.suppress(OSError):
            self._add_connection(self._listener.accept()[0], is_caller=False)
        unauthenticated = [
            c for c in self._heard if c.is_open and not c.is_trusted and c is not self._call
        ]
        for connection in unauthenticated[:-_MOST_UNAUTHENTICATED]:
            connection.close()

    def _add_connection(self, sock: socket.socket, is_caller: bool) -> Connection:
        receive = functools.partial(self._on_message, is_caller)
        connection = Connection(
            self._selector, sock, self._key, is_caller, receive, self._on_change
        )
        self._heard[connection] = 0, self._now
        return connection

    def _on_message(self, is_caller: bool, connection: Connection, message: Message) -> None:
        if connection is self._call:
            if self.parent:
                self.parent.close()
            self.parent, self._parent_node, self.is_root = connection, self._called_node, False
            self._call = self._candidates = None
            self._next_search = self._now + max(self._pause, 0.25)
            self._on_change()
        elif not is_caller and connection not in self.children:
            is_from_higher_node = isinstance(message, Digest) and message.node > self._roster.node
            if not is_from_higher_node:
                raise ValueError("only a higher node can be a child")
        self._receive(connection, message)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
