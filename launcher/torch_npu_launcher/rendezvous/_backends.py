"""Chooses the rendezvous that `--rdzv-backend` names."""

import os
from typing import Any, Protocol, cast

from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    registry,
)

from torch_npu_launcher.rendezvous._c10d import C10dRendezvous
from torch_npu_launcher.rendezvous._heartbeats import HeartbeatRendezvous
from torch_npu_launcher.rendezvous._static import StaticRendezvous
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_launcher.util._waiting import result_of


class Rendezvous(Protocol):
    """What the agent needs of a rendezvous."""

    secret: str  # For the workers of the latest round.
    run_store: Any  # One whose keys outlast the rounds and their nodes, or None.
    is_protected: bool  # Whether only the run's own nodes can write to `run_store`.

    @property
    def outcome(self) -> Outcome | None:
        """How the run has finished, if it has."""

    def next_rendezvous(self) -> RendezvousInfo:
        """A store with fresh keys. It ends the last round for all, and a spare waits in it."""

    def num_nodes_waiting(self) -> int:
        """Never blocks. Positive if the round is over; raises if this node is cut off."""

    def has_spare(self) -> bool:
        """Whether a node is known to be waiting that `evict` would let in. Never blocks."""

    def evict(self, index: int, reason: str) -> None:
        """Takes another node of this round out, without waiting for its lease. It may block."""

    def leave(self, reason: str) -> object:
        """Takes this node out. The run goes on."""

    def finish(self, succeeded: bool, reason: str) -> object:
        """Ends the run for every node, spares included."""

    def get_backend(self) -> str:
        """The value of `--rdzv-backend`."""

    def get_run_id(self) -> str:
        """The value of `--rdzv-id`."""


def create(parameters: RendezvousParameters) -> Rendezvous:
    """The rendezvous that `parameters` name. It may block until its store answers."""
    if parameters.backend == "etcd-v3":
        from torch_npu_launcher.etcd._handler import EtcdHandler

        return cast(Rendezvous, EtcdHandler(parameters))
    if parameters.backend == "static":
        return HeartbeatRendezvous(StaticRendezvous(parameters), parameters)
    # Or a node that joins later would wait for an address that the others never post again.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    make: Any = C10dRendezvous if parameters.backend == "c10d" else registry.get_rendezvous_handler
    return result_of(lambda: HeartbeatRendezvous(make(parameters), parameters))
