"""Chooses the rendezvous, and makes PyTorch's behave as `etcd-v3` does, as far as they can."""

import os
import threading
import time
from typing import Any, Protocol, cast

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    registry,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from torch_npu.distributed._parallel_store import ParallelStore, is_loopback
from torch_npu_launcher._console import first_line
from torch_npu_launcher._static import StaticRounds
from torch_npu_launcher._waiting import Stopwatch, in_background, result_of, try_for

_OVER = "launcher/over"
_BEAT_SECONDS = 0.5
_SPARE_POLL_SECONDS = 2  # PyTorch's spares look once a second whether the run is closed.


class Rounds(Protocol):
    """What the agent needs of a rendezvous."""

    def next_rendezvous(self) -> RendezvousInfo:
        """A store with fresh keys. It ends the last round for all, and a spare waits in it."""

    def num_nodes_waiting(self) -> int:
        """Never blocks. Positive if the round is over; raises if this node is cut off."""

    def leave(self, reason: str) -> object: ...

    def finish(self, succeeded: bool, reason: str) -> object: ...

    def get_backend(self) -> str: ...

    def get_run_id(self) -> str: ...


def create(parameters: RendezvousParameters) -> Rounds:
    if parameters.backend == "etcd-v3":
        return cast(Rounds, registry.get_rendezvous_handler(parameters))
    if parameters.backend == "static":
        return _WithHeartbeats(StaticRounds(parameters), parameters)
    # Or a node that joins later would wait for an address that the others never post again.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    server = _serve_on_loopback(parameters)
    handler = result_of(lambda: registry.get_rendezvous_handler(parameters))
    del server  # The handler is a tenant of it by now.
    return _WithHeartbeats(handler, parameters)


def _serve_on_loopback(parameters: RendezvousParameters) -> ParallelStore | None:
    """Left to itself, c10d listens on every interface, whatever its endpoint says."""
    if parameters.backend != "c10d" or parameters.get("store_type", "tcp").strip().lower() != "tcp":
        return None
    host, port = parse_rendezvous_endpoint(parameters.endpoint, DEFAULT_PORT)
    if not is_loopback(host):
        return None
    parameters.local_addr = parameters.local_addr or host
    if parameters.get_as_bool("is_host") is False:
        return None
    try:
        server = ParallelStore(host, port, is_server=True, multi_tenant=True)
    except (OSError, dist.DistError):  # Another launcher of this machine serves it.
        parameters.config.setdefault("is_host", False)
        return None
    parameters.endpoint = f"[{host}]:{server.port}" if ":" in host else f"{host}:{server.port}"
    return server


class _Pulse:
    """One round's heartbeats. Each node watches the next, so that traffic is linear.

    Threads: one, which writes the public fields and ends with `stop`.
    """

    def __init__(self, info: RendezvousInfo, handler: Any, may_grow: bool, limit: float) -> None:
        self._store: Any = info.store
        self._index, self._size = info.rank, info.world_size
        self._handler = handler if may_grow else None
        self._limit = limit
        self._stopped = threading.Event()
        self.beats = 0
        self.is_over = False
        self.ended = in_background(self._beat)

    def stop(self) -> None:
        def tell_the_others() -> None:
            self._store.set(_OVER, "1")
            self.ended.result()

        if not self._stopped.is_set():
            self._stopped.set()
            try_for(2, tell_the_others)

    def _beat(self) -> None:
        heard, heard_at = -1, 0
        while not self._stopped.is_set():
            self.beats = self._store.add(f"launcher/beat/{self._index}", 1)
            count = self._store.add(f"launcher/beat/{(self._index + 1) % self._size}", 0)
            if count != heard:
                heard, heard_at = count, self.beats
            is_silent = (self.beats - heard_at) * _BEAT_SECONDS > self._limit
            if is_silent or (self._handler and self._handler.num_nodes_waiting()):
                self._store.set(_OVER, "1")
            self.is_over = self._store.check([_OVER])
            self._stopped.wait(_BEAT_SECONDS)


class _WithHeartbeats:
    def __init__(self, handler: RendezvousHandler, parameters: RendezvousParameters) -> None:
        self._handler = handler
        self._max_nodes = parameters.max_nodes
        interval = parameters.get_as_int("keep_alive_interval") or 5
        self._limit = interval * (parameters.get_as_int("keep_alive_max_attempt") or 3)
        self._pulse: _Pulse | None = None
        self._beats, self._since_beat = 0, Stopwatch()

    def get_backend(self) -> str:
        return self._handler.get_backend()

    def get_run_id(self) -> str:
        return self._handler.get_run_id()

    def next_rendezvous(self) -> RendezvousInfo:
        self.leave("")
        try:
            info = result_of(self._handler.next_rendezvous)
        except RendezvousClosedError:
            raise RendezvousGracefulExitError("the run has finished") from None
        # c10d can leave a spare on its waiting list although the round is full.
        may_grow = self.get_backend() == "static" or info.world_size < self._max_nodes
        self._pulse = _Pulse(info, self._handler, may_grow, self._limit)
        self._beats, self._since_beat = 0, Stopwatch()
        return info

    def num_nodes_waiting(self) -> int:
        if (pulse := self._pulse) is None:
            return 0
        if pulse.ended.done() and (error := pulse.ended.exception()):
            raise RendezvousConnectionError(f"the store has gone: {first_line(error)}")
        if pulse.beats != self._beats:
            self._beats, self._since_beat = pulse.beats, Stopwatch()
        if self._since_beat.read() > self._limit:
            raise RendezvousConnectionError(f"the store has not answered for {self._limit} s")
        return int(pulse.is_over)

    def leave(self, reason: str) -> None:
        if self._pulse:
            self._pulse.stop()

    def finish(self, succeeded: bool, reason: str) -> None:
        self.leave(reason)
        try_for(5, self._handler.shutdown)
        if self.get_backend() != "static":
            time.sleep(_SPARE_POLL_SECONDS)  # The store may be ours.
