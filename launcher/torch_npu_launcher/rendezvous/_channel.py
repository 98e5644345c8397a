"""What the nodes of a round need of their store in order to agree."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch_npu_launcher.util._waiting import POLL_SECONDS


class Channel(Protocol):
    """Shared keys, which are few and which all nodes read, and posts, which few nodes read.

    An absent shared key has the value `b""`.
    """

    is_watched: bool  # Then `read` costs no request, and the keys outlast every node.
    interval: float  # The seconds between two requests of a node that polls.

    def read(self, key: str) -> bytes:
        """A shared key's value, which may be a moment old."""

    def fetch(self, key: str) -> bytes:
        """A shared key's value from the store itself, which shows that the store answers."""

    def swap(self, key: str, old: bytes, new: bytes) -> bytes:
        """Replaces a shared key's value if it is `old`, and returns the value that it has then."""

    def wait_until(self, is_ready: Callable[[], object], seconds: float) -> None:
        """If the channel is watched, waits that long for news, unless `is_ready` already."""

    def post(self, topic: str, node: int, text: str) -> None:
        """Leaves a node's message for whoever collects the topic."""

    def collect(self, topic: str, nodes: Iterable[int]) -> Iterator[tuple[int, bytes | None]]:
        """Each of the nodes with its message, if it has posted one. It asks the store itself."""


class PolledChannel:
    """A channel on any `torch.distributed.Store`."""

    is_watched = False

    def __init__(self, store: Any, size: int) -> None:
        self._store = store
        self.interval = max(POLL_SECONDS, size / 1000)

    def read(self, key: str) -> bytes:
        key = f"launcher/{key}"
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    fetch = read

    def swap(self, key: str, old: bytes, new: bytes) -> bytes:
        return bytes(self._store.compare_set(f"launcher/{key}", old, new))

    def wait_until(self, is_ready: Callable[[], object], seconds: float) -> None:
        """Such a store sends no news."""

    def post(self, topic: str, node: int, text: str) -> None:
        self._store.set(f"launcher/{topic}/{node}", text)

    def collect(self, topic: str, nodes: Iterable[int]) -> Iterator[tuple[int, bytes | None]]:
        return ((node, self.read(f"{topic}/{node}") or None) for node in nodes)
