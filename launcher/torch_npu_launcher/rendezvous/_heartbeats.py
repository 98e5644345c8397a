"""Makes the `static` and `c10d` rendezvous behave as `etcd-v3` does, as far as they can."""

import contextlib
import socket
import threading
import time
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from torch_npu._C._distributed_c10d import AuthenticatedStore
from torch_npu_launcher.rendezvous._key_exchange import exchange_key
from torch_npu_launcher.state._codec import MalformedError, decode, encode
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._console import LaunchError, first_line, say
from torch_npu_launcher.util._waiting import Stopwatch, in_background, result_of, try_for

_OUTCOME = "launcher/outcome"
_OVER = "launcher/over"
_BEAT_SECONDS = 0.5
_SPARE_POLL_SECONDS = 2  # PyTorch's spares look once a second whether the run is closed.


class _Heartbeat:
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
        heard, heard_at = 0, 0
        while not self._stopped.is_set():
            self._store.set(f"launcher/beat/{self._index}", str(self.beats + 1))
            self.beats += 1
            count = self._store.add(f"launcher/beat/{(self._index + 1) % self._size}", 0)
            if count > heard:  # An old beat may be played back.
                heard, heard_at = count, self.beats
            is_silent = (self.beats - heard_at) * _BEAT_SECONDS > self._limit
            if is_silent or (self._handler and self._handler.num_nodes_waiting()):
                self._store.set(_OVER, "1")
            self.is_over = self._store.check([_OVER])
            self._stopped.wait(_BEAT_SECONDS)


class HeartbeatRendezvous:
    """Each round gets a key of its own, which signs all that the nodes say in it."""

    def __init__(self, handler: Any, parameters: RendezvousParameters) -> None:
        self._handler, self._parameters = handler, parameters
        self._given_secret = _secret.given()
        self.secret = ""
        self.run_store: Any = getattr(handler, "run_store", None)
        self.is_protected = bool(self._given_secret)
        self.outcome: Outcome | None = None
        if self.run_store and (earlier := self._read_outcome()):
            raise LaunchError(f"this --rdzv-id is used up in this store, where {earlier}")
        interval = parameters.get_as_int("keep_alive_interval") or 5
        self._limit = interval * (parameters.get_as_int("keep_alive_max_attempt") or 3)
        self._heartbeat: _Heartbeat | None = None
        self._beats, self._since_beat = 0, Stopwatch()

    def get_backend(self) -> str:
        return self._parameters.backend

    def get_run_id(self) -> str:
        return self._parameters.run_id

    def next_rendezvous(self) -> RendezvousInfo:
        """Ends the last round, waits for the next, and starts its heartbeats."""
        self.leave("")
        info = result_of(self._enter_round)
        # c10d can leave a spare on its waiting list although the round is full.
        may_grow = info.world_size < self._parameters.max_nodes
        self._heartbeat = _Heartbeat(info, self._handler, may_grow, self._limit)
        self._beats, self._since_beat = 0, Stopwatch()
        return info

    def num_nodes_waiting(self) -> int:
        """1 if the round is over. Raises if the store has gone or is silent."""
        if (heartbeat := self._heartbeat) is None:
            return 0
        if heartbeat.ended.done() and (error := heartbeat.ended.exception()):
            raise RendezvousConnectionError(f"the store has gone: {first_line(error)}")
        if heartbeat.beats != self._beats:
            self._beats, self._since_beat = heartbeat.beats, Stopwatch()
        if self._since_beat.read() > self._limit:
            raise RendezvousConnectionError(f"the store has not answered for {self._limit} s")
        return int(heartbeat.is_over)

    def has_spare(self) -> bool:
        """Never, since only the heartbeats can give a node up."""
        return False

    def evict(self, index: int, reason: str) -> None:
        """Leaves that to the heartbeats."""

    def leave(self, reason: str) -> None:
        """Stops the heartbeats, which ends the round for all."""
        if self._heartbeat:
            self._heartbeat.stop()

    def finish(self, succeeded: bool, reason: str) -> None:
        """Records the outcome and closes the rendezvous, so that spares exit."""
        self.leave(reason)
        if self.run_store:
            try_for(5, lambda: self.run_store.set(_OUTCOME, encode(Outcome(succeeded, reason))))
        try_for(5, self._handler.shutdown)
        if self.get_backend() != "static":
            time.sleep(_SPARE_POLL_SECONDS)  # The store may be ours.

    def _enter_round(self) -> RendezvousInfo:
        key = None
        while key is None:
            try:
                info = self._handler.next_rendezvous()
                key = exchange_key(info.store, info.rank, info.world_size, self._limit)
            except (RendezvousClosedError, RendezvousGracefulExitError):
                self._note_outcome()
                raise RendezvousGracefulExitError(self.outcome or "the run has finished") from None
            except dist.DistError as error:
                # The first node has gone. Only c10d cannot go on without its store.
                if not isinstance(error, dist.DistStoreError) and self.get_backend() != "static":
                    raise
            if key is None:
                say("the first node of this round does not answer")
        self.secret = self._given_secret or key
        address = info.bootstrap_store_info
        if self.get_backend() != "static":  # Not the name that came through the open store.
            address = RendezvousStoreInfo(self._parameters.local_addr or socket.getfqdn(), 0)
        return RendezvousInfo(
            AuthenticatedStore(info.store, key), info.rank, info.world_size, address
        )

    def _note_outcome(self) -> None:
        if self.run_store:
            # A node that has had workers would have heard of a success from the others.
            is_credible = self.is_protected or not self.secret
            recorded = self._read_outcome() if is_credible else None
            self.outcome = recorded or Outcome(False, "it was closed without this node")

    def _read_outcome(self) -> Outcome | None:
        with contextlib.suppress(MalformedError):
            if self.run_store.check([_OUTCOME]):
                return decode(Outcome, self.run_store.get(_OUTCOME))
        return None
