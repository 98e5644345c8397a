"""A store in memory that counts its requests, and the longest chain of them that cannot overlap.

A request follows its rank's last one, and the one that wrote what it finds.
"""

import collections
import threading
from collections.abc import Sequence
from datetime import timedelta

from torch_npu._torch_private import Store


class Trace:
    """The keys that all ranks share, and the counts."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.values: dict[str, tuple[bytes, int]] = {}  # With the chain that wrote each.
        self.awaited = collections.defaultdict[str, threading.Event](threading.Event)
        self.requests = self.bytes = self.longest_chain = 0


class TracedStore(Store):
    """One rank's connection, with what a rendezvous needs."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace, self._chain = trace, 0

    def clone(self) -> "TracedStore":
        """Any thread may use this one."""
        return self

    def set(self, key: str, value: str | bytes) -> None:
        with self._trace.lock:
            self._count(len(key) + len(value))
            self._write(key, value)

    def check(self, keys: Sequence[str]) -> bool:
        with self._trace.lock:
            self._count(sum(map(len, keys)))
            return all(key in self._trace.values for key in keys)

    def append(self, key: str, value: str | bytes) -> None:
        with self._trace.lock:
            self._count(len(key) + len(value))
            self._write(key, self._trace.values.get(key, (b"", 0))[0] + _bytes(value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        with self._trace.lock:
            value, chain = self._trace.values.get(key, (b"", 0))
            self._count(len(key) + len(expected) + len(desired) + len(value), after=chain)
            if value == _bytes(expected):
                return self._write(key, desired)
            self._wake(key)  # As a TCPStore does.
            return value or _bytes(expected)

    def delete_key(self, key: str) -> bool:
        with self._trace.lock:
            self._count(len(key))
            return self._trace.values.pop(key, None) is not None

    deleteKey = delete_key  # As C++ looks for it.

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        trace = self._trace
        with trace.lock:
            self._count(sum(map(len, keys)))
            events = [trace.awaited[key] for key in keys if key not in trace.values]
        for event in events:
            event.wait()

    def _count(self, size: int, after: int = 0) -> None:
        self._chain = max(self._chain, after) + 1
        self._trace.requests += 1
        self._trace.bytes += size
        self._trace.longest_chain = max(self._trace.longest_chain, self._chain)

    def _write(self, key: str, value: str | bytes) -> bytes:
        self._trace.values[key] = _bytes(value), self._chain
        self._wake(key)
        return _bytes(value)

    def _wake(self, key: str) -> None:
        if event := self._trace.awaited.pop(key, None):
            event.set()


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
