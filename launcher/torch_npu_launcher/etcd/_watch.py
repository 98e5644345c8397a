"""etcd's watches, and a copy of some keys that a watch keeps up to date."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from urllib3.exceptions import HTTPError

from torch_npu_launcher.etcd._client import Client, EtcdError
from torch_npu_launcher.etcd._messages import Entry, Message, Reply, first_key

# So that the kernel ends a watch whose member's host has gone without a word.
_PROBES = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 3}


class Watch:
    """The changes to `ranges` after `revision`. One thread iterates, and any may `close` it.

    It may end at any time, or fall silent with its connection, so its user must read the keys too.
    """

    def __init__(self, client: Client, ranges: Sequence[Message], revision: int) -> None:
        self._client = client
        self._requests = [
            {"create_request": {**keys, "start_revision": str(revision + 1)}} for keys in ranges
        ]
        self._socket: socket.socket | None = None
        self.endpoint = client.endpoint
        self.is_closed = False

    def __iter__(self) -> Iterator[list[Entry]]:
        """An entry with version 0 stands for a deletion."""
        with (
            contextlib.suppress(
                OSError, HTTPError, ValueError, KeyError, AttributeError, TypeError
            ),
            self._client.stream("watch", self._requests) as response,
        ):
            if connected := getattr(response.connection, "sock", None):
                connected.settimeout(None)
                connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _PROBES.items():
                    connected.setsockopt(socket.IPPROTO_TCP, option, value)
                self._socket = connected
            if self.is_closed:
                return
            for line in filter(bytes.strip, response):
                result = json.loads(line)["result"]
                if result.get("canceled"):
                    return
                if events := result.get("events"):
                    yield [Entry.parse(event["kv"]) for event in events]

    def close(self) -> None:
        """Ends the iteration."""
        self.is_closed = True
        if self._socket:
            with contextlib.suppress(OSError):
                # SSLSocket's own method would take the TLS state away from the thread that reads.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class Snapshot(NamedTuple):
    """What a mirror holds at one moment."""

    changes: int  # How often the mirror had changed by then.
    revision: int
    ranges: Sequence[Message]
    entries: dict[str, Entry]


class Listing(NamedTuple):
    """The keys from `first` on, as etcd had them while `watch` was in use."""

    first: str
    reply: Reply
    watch: Watch


class Mirror:
    """A copy of the keys in `ranges`, beginning with `first`. It costs etcd nothing when calm.

    The changes within one range arrive in their order. Threads: one, which ends with `close`.
    `changed` guards all fields, and is notified of each change. Then `on_change` gets the keys
    that may have changed.
    """

    def __init__(
        self,
        client: Client,
        ranges: Sequence[Message],
        first: Reply,
        on_change: Callable[[list[str]], None],
    ) -> None:
        self._client, self._on_change = client, on_change
        self._ranges = self._wanted = ranges
        self._entries, self._revision = dict(first.entries), first.revision
        self._watch = Watch(client, ranges, first.revision)
        self._closed = threading.Event()
        self.changed = threading.Condition()
        self.changes = 0
        self.error: Exception | None = None  # What has ended the thread.
        threading.Thread(target=self._follow, name="etcd-watch", daemon=True).start()

    def snapshot(self) -> Snapshot:
        """Never blocks on etcd."""
        with self.changed:
            return Snapshot(self.changes, self._revision, self._ranges, dict(self._entries))

    def switch_to(self, ranges: Sequence[Message]) -> None:
        """Has the copy hold other keys, as soon as they can be read."""
        with self.changed:
            if ranges != self._wanted:
                self._wanted = ranges
                self._watch.close()

    def list_keys(self, deadline: float, patience: float) -> Listing:
        """Asks a quorum of etcd what the first range should hold."""
        with self.changed:
            keys, watch = self._ranges[0], self._watch
        reply = self._client.read(keys, deadline, patience, keys_only=True)
        return Listing(first_key(keys), reply, watch)

    def verify(self, listing: Listing) -> None:
        """Starts anew if the copy stays behind, or if the client has left the watch's member."""
        first, reply, watch = listing
        expected = {key: entry.modified for key, entry in reply.entries.items()}

        def has_caught_up() -> bool:
            held = {key: entry.modified for key, entry in self._entries.items() if key >= first}
            return held == expected or self._revision > reply.revision or watch.is_closed

        grace = 5 * self._client.settings.retry_pause
        with self.changed:
            has_moved = watch.endpoint != self._client.endpoint
            if has_moved or not self.changed.wait_for(has_caught_up, grace):
                watch.close()

    def restart(self) -> None:
        """Reads the keys again, and watches them anew."""
        with self.changed:
            self._watch.close()

    def close(self) -> None:
        """Stops following etcd."""
        with self.changed:
            self._closed.set()
            self._watch.close()
            self.changed.notify_all()

    def _follow(self) -> None:
        try:
            self._keep_up()
        except Exception as error:
            self.error = error

    def _keep_up(self) -> None:
        while not self._closed.is_set():
            for entries in self._watch:
                self._apply(entries)
            if not self._watch.is_closed:
                self._closed.wait(self._client.settings.retry_pause)
            while not self._closed.is_set() and not self._reload():
                self._closed.wait(self._client.settings.retry_pause)

    def _apply(self, entries: list[Entry]) -> None:
        with self.changed:
            for entry in entries:
                if entry.version:
                    self._entries[entry.key] = entry
                else:
                    self._entries.pop(entry.key, None)
                self._revision = max(self._revision, entry.modified)
            self.changes += 1
            self.changed.notify_all()
        self._on_change([entry.key for entry in entries])

    def _reload(self) -> bool:
        ranges, deadline = self._wanted, time.monotonic() + self._client.settings.cut_off_after
        try:
            reply, *more = [self._client.read(keys, deadline) for keys in ranges]
        except EtcdError:  # The renewals of the lease report it.
            return False
        for other in more:
            reply.entries.update(other.entries)
        keys = [*self._entries, *reply.entries]
        with self.changed:
            self._ranges, self._entries, self._revision = ranges, reply.entries, reply.revision
            self._watch = Watch(self._client, ranges, reply.revision)
            self.changes += 1
            self.changed.notify_all()
            is_wanted = ranges == self._wanted
        self._on_change(keys)
        return is_wanted
