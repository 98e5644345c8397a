"""PyTorch's c10d rendezvous, on a store that listens on one address and holds no pickle."""

import pickle
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    RendezvousBackend,
    create_handler,
)
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from torch_npu.distributed._own_address import is_loopback
from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher.rendezvous._key_exchange import GivenSecret
from torch_npu_launcher.state._codec import decode, encode
from torch_npu_launcher.util._console import first_line
from torch_npu_launcher.util._torch_private import (
    NodeDesc,
    PrefixStore,
    RendezvousState,
    create_file_store,
    matches_machine_hostname,
)

_STATE = "launcher/state"


class C10dRendezvous:
    """Making one may block until the store answers."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._secret = GivenSecret(parameters.run_id)
        self._open_store = PrefixStore(parameters.run_id, _connect(parameters))
        self.run_store = self._secret.protect(self._open_store)
        self._backend = JsonBackend(self.run_store)
        self._handler = create_handler(self.run_store, self._backend, parameters)
        self._has_joined = False
        self.num_nodes_waiting = self._handler.num_nodes_waiting
        self.shutdown = self._handler.shutdown

    def next_rendezvous(self) -> RendezvousInfo:
        """Waits for a round with this node. A spare waits for as long as the run is full."""
        settings = self._handler.settings
        seconds = settings.timeout.join.total_seconds()
        if self._has_joined:
            self._secret.announce(self._open_store)
        else:  # Nodes with different secrets would not see each other, and both might start.
            self._secret.await_agreement(self._open_store, seconds)
            self._has_joined = True
        while True:
            try:
                return self._handler.next_rendezvous()
            except RendezvousTimeoutError:
                # PyTorch no longer knows a spare that has missed heartbeats as one.
                if len(self._backend.state.participants) < settings.max_nodes:
                    raise RendezvousTimeoutError(
                        f"found no round of {settings.min_nodes} or more nodes in {seconds:.0f} s; "
                        "--rdzv-conf=join_timeout=SECONDS sets the limit."
                    ) from None


def _connect(parameters: RendezvousParameters) -> Any:
    kind = parameters.get("store_type", "tcp").strip().lower()
    if kind == "file":
        return create_file_store(parameters)
    if kind != "tcp":
        raise ValueError(f"c10d: store_type must be tcp or file, not {kind!r}")
    seconds = parameters.get_as_int("read_timeout", 60) or 0
    if seconds <= 0:
        raise ValueError(f"c10d: read_timeout must be positive, not {seconds}")
    host, port = parse_rendezvous_endpoint(parameters.endpoint, DEFAULT_PORT)
    if is_loopback(host):
        parameters.local_addr = parameters.local_addr or host
    is_host, timeout = parameters.get_as_bool("is_host"), timedelta(seconds=seconds)
    if is_host or (is_host is None and matches_machine_hostname(host)):
        try:
            return ParallelStore(host, port, is_server=True, timeout=timeout)
        except (OSError, dist.DistError) as error:
            if is_host:  # Otherwise another launcher of this machine serves it.
                raise RendezvousConnectionError(
                    f"cannot serve the store at {host}:{port}: {first_line(error)}"
                ) from None
    return ParallelStore(host, port, timeout=timeout)


@dataclass(frozen=True)
class _Node:
    addr: str
    pid: int
    local_id: int
    last_heartbeat: float
    rank: int | None
    is_waiting: bool
    is_redundant: bool


@dataclass(frozen=True)
class _State:
    round: int = 0
    complete: bool = False
    closed: bool = False
    deadline: float | None = None
    nodes: list[_Node] = field(default_factory=list)


class JsonBackend(RendezvousBackend):
    """PyTorch unpickles what a backend returns, so this one returns only pickles that it has made.

    A state that has been deleted or defaced is put back as this node last saw it.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self.state, self._seen = RendezvousState(), encode(_State()).encode()

    @property
    def name(self) -> str:
        return "c10d"

    def get_state(self) -> tuple[bytes, bytes]:
        return self._swap(b"", self._seen)

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, bytes, bool]:
        text = encode(_to_record(pickle.loads(state))).encode()  # This process has pickled it.
        state, token = self._swap(token or b"", text)
        return state, token, token == text

    def _swap(self, old: bytes, new: bytes) -> tuple[bytes, bytes]:
        try:
            text = self._store.compare_set(_STATE, old, new)
            if text == old:  # So a store answers if the key is absent.
                text = self._store.compare_set(_STATE, b"", new)
            try:
                self.state, self._seen = _from_record(decode(_State, text)), text
            except (ValueError, OverflowError, OSError):
                self._store.set(_STATE, self._seen)
        except RuntimeError as error:
            raise RendezvousConnectionError(f"the store has gone: {first_line(error)}") from None
        return pickle.dumps(self.state), self._seen


def _to_record(state: RendezvousState) -> _State:
    nodes = [
        _Node(
            node.addr,
            node.pid,
            node.local_id,
            heartbeat.timestamp(),
            state.participants.get(node),
            node in state.wait_list,
            node in state.redundancy_list,
        )
        for node, heartbeat in state.last_heartbeats.items()
    ]
    deadline = state.deadline.timestamp() if state.deadline else None
    return _State(state.round, state.complete, state.closed, deadline, nodes)


def _from_record(record: _State) -> RendezvousState:
    state = RendezvousState()
    state.round, state.complete, state.closed = record.round, record.complete, record.closed
    if record.deadline is not None:
        state.deadline = datetime.fromtimestamp(record.deadline, timezone.utc)
    for each in record.nodes:
        node = NodeDesc(each.addr, each.pid, each.local_id)
        state.last_heartbeats[node] = datetime.fromtimestamp(each.last_heartbeat, timezone.utc)
        if each.rank is not None:
            state.participants[node] = each.rank
        if each.is_waiting:
            state.wait_list.add(node)
        if each.is_redundant:
            state.redundancy_list.add(node)
    return state
