"""The static rendezvous, with rounds. PyTorch's has one set of keys for the whole run."""

import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from torch_npu.distributed._own_address import public_host
from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher.rendezvous._key_exchange import GivenSecret
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._console import LaunchError, first_line
from torch_npu_launcher.util._torch_private import PrefixStore
from torch_npu_launcher.util._waiting import POLL_SECONDS


class StaticRendezvous(StaticTCPRendezvous):
    """Each node posts a new ticket for each round, and node 0 publishes every full set of them.

    So no node counts rounds by itself, and a new process can take the place of any node.
    No ticket ends a round, since anybody may have posted it. The nodes' heartbeats do.
    """

    run_store = None  # It would end with node 0's launcher, which has the state anyway.

    def __init__(self, parameters: RendezvousParameters) -> None:
        host, port = parse_rendezvous_endpoint(parameters.endpoint, -1)
        rank, size = parameters.get_as_int("rank") or 0, parameters.max_nodes
        if port < 0:
            raise ValueError(f"--rdzv-endpoint={parameters.endpoint} has no port")
        if not 0 <= rank < size:
            raise ValueError(f"--node-rank must be from 0 to {size - 1}, not {rank}")
        timeout = parameters.get_as_int("timeout") or 600
        super().__init__(host, port, rank, size, parameters.run_id, timeout)
        self._secret = GivenSecret(self.run_id)
        self._connection: Any = None
        self._tickets = [""] * size  # Of the last round. Only node 0 knows them.

    def next_rendezvous(self) -> RendezvousInfo:
        """Waits until every node has posted a new ticket."""
        deadline = time.monotonic() + self.timeout.total_seconds()
        problem = "it did not answer"
        while (remaining := deadline - time.monotonic()) > 0:
            try:
                self._connection = self._connection or self._connect(remaining)
                if self.rank:
                    self._secret.await_agreement(self._connection, deadline - time.monotonic())
                else:
                    self._secret.announce(self._connection)
                store = self._secret.protect(self._connection)
                prefix = self._join(store, deadline)
            except dist.DistError as error:  # Node 0 has gone, and another may come.
                self._connection, problem = None, first_line(error)
                time.sleep(1)
                continue
            address = RendezvousStoreInfo(public_host(self.master_addr), self.master_port)
            return RendezvousInfo(PrefixStore(prefix, store), self.rank, self.world_size, address)
        raise self._timed_out(f"node 0 at {self.master_addr}:{self.master_port} ({problem})")

    def _connect(self, seconds: float) -> Any:
        address, timeout = (self.master_addr, self.master_port), timedelta(seconds=seconds)
        if self.rank:
            return PrefixStore(self.run_id, ParallelStore(*address, timeout=timeout))
        try:
            return PrefixStore(
                self.run_id, ParallelStore(*address, is_server=True, timeout=timeout)
            )
        except (OSError, dist.DistError) as error:
            raise LaunchError(
                f"cannot serve the store at {address[0]}:{address[1]}: {first_line(error)}. "
                "Check --master-addr, --master-port and --node-rank."
            ) from None

    def _join(self, store: Any, deadline: float) -> str:
        ticket = uuid.uuid4().hex
        store.set(f"ticket/{self.rank}", ticket)
        awaited = "the other nodes"
        while time.monotonic() < deadline:
            if self.rank == 0:
                tickets = self._read_tickets(store)
                absent = [at for at, old in enumerate(self._tickets) if tickets[at] in ("", old)]
                if not absent:
                    self._tickets = tickets
                    store.multi_set([f"round/{each}" for each in tickets], [ticket] * len(tickets))
                awaited = f"the nodes with --node-rank {absent[:16]}"
            if store.check([f"round/{ticket}"]):
                return str(store.get(f"round/{ticket}").decode(errors="replace"))
            # This also puts back a ticket that somebody has deleted.
            posted = store.compare_set(f"ticket/{self.rank}", "", ticket)
            if self.rank and posted != ticket.encode():
                raise LaunchError(f"another launcher has joined with --node-rank={self.rank}")
            time.sleep(POLL_SECONDS)
        raise self._timed_out(awaited)

    def _read_tickets(self, store: Any) -> list[str]:
        keys = [f"ticket/{node}" for node in range(self.world_size)]
        if store.check(keys):
            return [each.decode(errors="replace") for each in store.multi_get(keys)]
        return [
            store.get(key).decode(errors="replace") if store.check([key]) else "" for key in keys
        ]

    def _timed_out(self, awaited: str) -> RendezvousTimeoutError:
        return RendezvousTimeoutError(
            f"waited {self.timeout.total_seconds():.0f} s for {awaited}. All nodes need the same "
            f"--nnodes, --rdzv-id and {_secret.VARIABLE}; "
            "--rdzv-conf=timeout=SECONDS sets the limit."
        )
