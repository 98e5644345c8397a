"""One round's messages on etcd, as `RoundConsensus` needs them."""

from collections.abc import Callable, Iterable, Iterator

from torch.distributed import DistStoreError

from torch_npu_launcher.etcd._client import Client
from torch_npu_launcher.etcd._membership import Membership
from torch_npu_launcher.etcd._messages import (
    Message,
    Reply,
    absent,
    has_value,
    modified_at,
    one,
    put,
    read,
    under,
)
from torch_npu_launcher.etcd._state import State, pack, unpack
from torch_npu_launcher.util._waiting import POLL_SECONDS


class RoundOverError(DistStoreError):
    """A key will not come, because a member has left the round."""


class WatchedChannel:
    """Shared keys reach every node through the watch that it has anyway. Posts reach nobody.

    Any thread may use it, but only one may collect a topic.
    """

    is_watched = True

    def __init__(self, client: Client, membership: Membership, began: State) -> None:
        self._client, self._membership = client, membership
        self._generation = generation = began.round.generation
        self._shared = f"shared/{generation}/"
        self._posts = membership.store_folder(generation) + "posts/"
        self._round = membership.folder + "round"
        self._began_at = began.modified["round"]
        self._collected: dict[str, tuple[int, dict[str, bytes]]] = {}
        self.interval = max(POLL_SECONDS, len(began.round.members) / 4000)

    def read(self, key: str) -> bytes:
        """A shared key as this node has last heard of it."""
        return unpack(self._membership.state.shared.get(self._shared + key, b""))

    def fetch(self, key: str) -> bytes:
        """A shared key as etcd has it now."""
        where = self._membership.folder + self._shared + key
        entry = self._transact([read(one(where))]).entries.get(where)
        return unpack(entry.value) if entry else b""

    def swap(self, key: str, old: bytes, new: bytes) -> bytes:
        """Replaces a shared key's value if it is `old`, and returns the value that it has then."""
        where = self._membership.folder + self._shared + key
        reply = self._transact(
            when=[has_value(where, pack(old)) if old else absent(one(where))],
            then=[put(where, pack(new), self._membership.run_lease)],
            otherwise=[read(one(where))],
        )
        entry = reply.entries.get(where)
        return new if reply.succeeded else unpack(entry.value) if entry else b""

    def wait_until(self, is_ready: Callable[[], object], seconds: float) -> None:
        """Returns when `is_ready` may have become true, or after `seconds`."""
        seen = self._membership.state
        if not is_ready():
            self._membership.await_change(seen, seconds)

    def post(self, topic: str, node: int, text: str) -> None:
        """Leaves a node's message for whoever collects the topic."""
        self._transact([put(f"{self._posts}{topic}/{node}", text, self._membership.run_lease)])

    def collect(self, topic: str, nodes: Iterable[int]) -> Iterator[tuple[int, bytes | None]]:
        """Each of the nodes with its message, from one request for those that are new."""
        folder = f"{self._posts}{topic}/"
        revision, posts = self._collected.get(topic, (0, {}))
        reply = self._transact([read(under(folder), min_mod_revision=revision + 1)])
        posts |= {key.removeprefix(folder): entry.value for key, entry in reply.entries.items()}
        self._collected[topic] = reply.revision, posts
        return ((node, posts.get(str(node))) for node in nodes)

    def _transact(
        self, then: list[Message], when: Iterable[Message] = (), otherwise: Iterable[Message] = ()
    ) -> Reply:
        """A node that has been left behind must not decide from keys that have been deleted."""
        reply = self._client.transact(
            self._membership.cut_off_at,
            then,
            when=[modified_at(one(self._round), self._began_at), *when],
            otherwise=[read(one(self._round), keys_only=True), *otherwise],
        )
        current = reply.entries.get(self._round)
        if not reply.succeeded and (not current or current.modified != self._began_at):
            raise RoundOverError(f"Round {self._generation} is over: a later one has begun")
        return reply
