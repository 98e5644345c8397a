"""The `etcd-v3` rendezvous.

torch's dynamic rendezvous judges nodes by heartbeats and clocks, pickles its state, and closes the
run when any agent exits. This one knows only leases.
"""

import atexit
import math
import os
import socket
import sys
import time
from datetime import timedelta
from urllib.parse import quote

from torch.distributed import DistStoreError
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from torch_npu_launcher.etcd._client import Client, EtcdError, OutageError
from torch_npu_launcher.etcd._membership import Membership, NodeSpec, log
from torch_npu_launcher.etcd._messages import one, read
from torch_npu_launcher.etcd._settings import (
    CONNECTION_OPTIONS,
    known_options,
    parse_settings,
    seconds,
)
from torch_npu_launcher.etcd._state import Round, State, bounded_text
from torch_npu_launcher.etcd._store import KeysExpiredError, LeasedStore
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_launcher.util import _secret

_TIMES = ("join_timeout", "timeout", "last_call_timeout", "run_ttl")
_OPTIONS = (*CONNECTION_OPTIONS, "key_prefix", *_TIMES)
# torch's agent counts itself in under this key once its workers have succeeded.
_EXIT_BARRIER = "torchelastic/agent/terminal_state"
_SECRET = "etcd-v3/secret"
_SLICE = 0.1


class RoundOverError(DistStoreError):
    """A key will not come, because a member has left the round."""


class _MemberStore(LeasedStore):
    def __init__(
        self, client: Client, membership: Membership, folder: str, timeout: timedelta
    ) -> None:
        super().__init__(client, folder, membership.run_lease, timeout)
        self._membership = membership

    def _deadline(self) -> float:
        return self._membership.cut_off_at


class _RoundStore(_MemberStore):
    def __init__(
        self, client: Client, membership: Membership, generation: int, timeout: timedelta
    ) -> None:
        super().__init__(client, membership, membership.store_folder(generation), timeout)
        self._generation = generation
        self.success_counter: str | None = None

    def add(self, key: str, value: int) -> int:
        total = super().add(key, value)
        if key.startswith(_EXIT_BARRIER):
            self.success_counter = key
        return total

    def _abort_reason(self) -> Exception | None:
        state = self._membership.current()
        superseded = state.round.generation != self._generation
        reason = "a later one has begun" if superseded else state.why_broken()
        return RoundOverError(f"Round {self._generation} is over: {reason}") if reason else None


class EtcdHandler(RendezvousHandler):
    """For one thread, the agent's. It connects at the first `next_rendezvous()`."""

    is_protected = True  # By etcd's own TLS and login.

    def __init__(self, parameters: RendezvousParameters) -> None:
        options = known_options(parameters.config, _OPTIONS)
        self._run_id = parameters.run_id
        # "none" is torchrun's default.
        if (self._run_id or "").strip().lower() in ("", "none"):
            raise ValueError(
                "etcd-v3 needs a run id, or all jobs on this etcd would join each other. Give "
                "every node of this job the same --rdzv-id, such as the scheduler's job id."
            )
        self._client = Client(parse_settings(parameters.endpoint or "", options))
        prefix = str(options.get("key_prefix", "/torch_npu/rendezvous")).rstrip("/")
        self._folder = f"{prefix}/{quote(self._run_id.strip(), safe='', errors='surrogateescape')}/"
        self._min_nodes, self._max_nodes = parameters.min_nodes, parameters.max_nodes
        self._local_addr = parameters.local_addr
        self._join_timeout = seconds(options, "join_timeout", seconds(options, "timeout", 900), 1)
        self._last_call = seconds(options, "last_call_timeout", 10)
        self._run_seconds = math.ceil(seconds(options, "run_ttl", 3600))
        self._given_secret = _secret.given()
        self.secret = ""  # For the workers of the latest round.
        self.run_store: LeasedStore | None = None
        self._membership: Membership | None = None
        self._store: _RoundStore | None = None
        self._round = Round()
        self._outcome: Outcome | None = None
        self._join_deadline = 0.0
        self._left = False

    @property
    def generation(self) -> int:
        """The number of this node's latest round, from 1."""
        return self._round.generation

    @property
    def outcome(self) -> Outcome | None:
        """How the run has finished, if it has."""
        return self._outcome or (self._membership.state.outcome if self._membership else None)

    def get_backend(self) -> str:
        return "etcd-v3"

    def get_run_id(self) -> str:
        return self._run_id

    def next_rendezvous(self) -> RendezvousInfo:
        """Gives up the last round and waits for one with this node, through outages."""
        membership = self._joined()
        self._store = None
        self._join_deadline = time.monotonic() + self._join_timeout
        while True:
            self._membership = membership = membership.regained(self._join_deadline)
            try:
                self._round = self._await_round(membership)
                return self._enter_round(membership)
            except (RoundOverError, KeysExpiredError) as error:  # A later round deletes them.
                log.warning("%s", error)
            except EtcdError as error:
                # An outage may have ended just after a request gave up.
                may_pass = isinstance(error, OutageError) or membership.is_cut_off()
                if not may_pass or time.monotonic() >= self._join_deadline:
                    raise

    def why_round_is_over(self) -> str | None:
        """Never blocks. Raises `RendezvousConnectionError` when the workers must stop now."""
        if self._membership is None or self._left:
            return None
        return self._membership.current().why_over(self._max_nodes)

    def num_nodes_waiting(self) -> int:
        """Positive if the round is over. Never blocks."""
        if self._membership is None or self.why_round_is_over() is None:
            return 0
        # Torch's agent restarts on nothing else, so a node that has gone counts too.
        return max(len(self._membership.state.newcomers), 1)

    def lease_remaining(self) -> float:
        """For so many seconds at least, no other node can take this one's place."""
        return max(self._membership.expires_at - time.monotonic(), 0) if self._membership else 0

    def has_spare(self) -> bool:
        """Whether a node is waiting for a place. Never blocks."""
        return bool(self._membership and self._membership.state.newcomers)

    def evict(self, index: int, reason: str) -> None:
        """Takes another node of this round out. If it lives, it stops and joins as a new one."""
        if self._membership:
            self._membership.evict(self._round, index, bounded_text(reason))

    def leave(self, reason: str) -> None:
        """Takes this node out, whose workers must have stopped. The run goes on."""
        self._leave(reason)

    def finish(self, succeeded: bool, reason: str) -> None:
        """Ends the run for every node, and leaves it. The first outcome counts."""
        try:
            if self._membership and not self._left:
                outcome = Outcome(bool(succeeded), bounded_text(reason))
                self._outcome = self._membership.finish(outcome)
        finally:
            self._leave(reason)

    def is_closed(self) -> bool:
        """Whether the run has finished."""
        return self.outcome is not None

    def set_closed(self) -> None:
        """Ends the run for every node, as failed."""
        self._joined()
        self.finish(False, "it was closed")

    def shutdown(self) -> bool:
        """Leaves the run as the agent exits, and finishes it if all nodes have succeeded."""
        error = sys.exc_info()[1]
        store = self._store
        if self._left or store is None or store.success_counter is None:
            self._leave("its agent has exited" + (f" with {type(error).__name__}" if error else ""))
        else:
            self._leave_after_success(store, store.success_counter)
        # torchrun trips over the None that its agent returns after a graceful exit.
        if self.outcome and isinstance(error, AttributeError) and error.name == "is_failed":
            raise SystemExit(0 if self.outcome.succeeded else str(self.outcome)) from None
        return True

    def _joined(self) -> Membership:
        if self._left:
            if self.outcome:
                raise RendezvousGracefulExitError(str(self.outcome))
            raise RendezvousClosedError(f"This node has left the run {self._run_id!r}.")
        if self._membership is None:
            name = f"{self._local_addr or socket.gethostname()} (pid {os.getpid()})"
            terms = f"nnodes={self._min_nodes}:{self._max_nodes} ttl={self._client.settings.ttl:g}"
            if self._given_secret:
                mark = _secret.fingerprint(self._given_secret, self._folder)
                terms += f" and a {_secret.VARIABLE} with the fingerprint {mark}"
            spec = NodeSpec(self._folder, name, terms, self._run_seconds)
            deadline = time.monotonic() + self._client.settings.connect_timeout
            self._client.transact(deadline, [read(one(self._folder))])
            # etcd is there, so from here on an outage is borne like any other.
            deadline = time.monotonic() + self._join_timeout
            self._membership = Membership(self._client, spec, deadline)
            # After a signal torchrun does not call shutdown().
            atexit.register(self._leave_at_exit, os.getpid())
        return self._membership

    def _await_round(self, membership: Membership) -> Round:
        """Returns the next round with this node in it."""
        last_call_ends = None
        is_spare = False
        acted_on = None
        while True:
            state, now = membership.current(), time.monotonic()
            if state.outcome:
                log.warning("Nothing is left to do here: %s", state.outcome)
                raise RendezvousGracefulExitError(str(state.outcome))
            is_member = membership.id in state.round.members
            if is_member and state.round.generation > self.generation:
                return state.round
            working = state.still_working()
            proposal = state.next_round(self._max_nodes)
            if membership.id in working:
                if acted_on is not state:
                    membership.give_up_round(acted_on := state)
            elif working and state.why_over(self._max_nodes) is None:
                if not is_spare:
                    log.warning("The run %r is full. This node waits as a spare.", self._run_id)
                is_spare, last_call_ends = True, None
                self._join_deadline = now + self._join_timeout
            elif working or len(proposal.members) < self._min_nodes:
                last_call_ends = None
                if now >= self._join_deadline:
                    raise self._timed_out(state)
            else:
                last_call_ends = last_call_ends or min(now + self._last_call, self._join_deadline)
                # Where one newcomer has come, more may follow. A mere restart waits for nobody.
                more_may_come = state.newcomers and len(proposal.members) < self._max_nodes
                if (not more_may_come or now >= last_call_ends) and acted_on is not state:
                    membership.propose(acted_on := state, proposal)
            membership.await_change(state, _SLICE)

    def _enter_round(self, membership: Membership) -> RendezvousInfo:
        members = self._round.members
        rank = members.index(membership.id)
        # A dead node keeps its lease for a while, and may have been given a place. So the address
        # is published only when all have answered, and nobody starts workers before.
        timeout = timedelta(seconds=self._join_timeout + self._client.settings.lease_seconds)
        store = _RoundStore(self._client, membership, self.generation, timeout)
        store.set(f"etcd-v3/present/{rank}", b"")
        if rank == 0:
            store.wait([f"etcd-v3/present/{other}" for other in range(len(members))])
        if rank == 0 and not self._given_secret:
            # New for each round, so that nothing signed in an earlier one can be played back.
            store.set(_SECRET, bytes.fromhex(_secret.generate()))
        host, port = self._workers_address() if rank == 0 else (None, None)
        address = RendezvousStoreInfo.build(rank, store, host, port)
        self.secret = self._given_secret or store.get(_SECRET).hex()
        self._store = store
        folder = membership.run_store_folder()
        self.run_store = _MemberStore(self._client, membership, folder, timeout)
        return RendezvousInfo(store, rank, len(members), address)

    def _workers_address(self) -> tuple[str | None, int | None]:
        """None leaves the choice to PyTorch."""
        return self._local_addr, None

    def _timed_out(self, state: State) -> RendezvousTimeoutError:
        if working := state.still_working():
            cause, nodes = "these have not stopped their workers", working
        else:
            cause, nodes = (
                f"it needs {self._min_nodes} nodes and has {len(state.nodes)}",
                [*state.nodes],
            )
        names = ", ".join(state.nodes[node].name for node in nodes[:20])
        error = RendezvousTimeoutError(
            f"The run {self._run_id!r} has found no round in join_timeout={self._join_timeout:g} "
            f"s; {cause}: {names}"
        )
        self._leave("it has waited too long for a round")
        return error

    def _leave_after_success(self, store: _RoundStore, counter: str) -> None:
        try:
            if store.add(counter, 0) >= len(self._round.members):
                self.finish(True, "all workers have succeeded")
        except EtcdError as error:  # The work is done all the same.
            log.warning("Could not record that the workers have succeeded. %s", error)
        finally:
            self._leave("its workers have succeeded", succeeded_in=self.generation)

    def _leave_at_exit(self, pid: int) -> None:
        if os.getpid() == pid:
            self._leave("its agent was stopped")

    def _leave(self, reason: str, succeeded_in: int = 0) -> None:
        was_in, self._left = not self._left, True
        if was_in and self._membership:
            self._membership.leave(bounded_text(reason), succeeded_in)
