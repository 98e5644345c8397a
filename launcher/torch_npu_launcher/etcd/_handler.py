"""The `etcd-v3` rendezvous.

torch's dynamic rendezvous judges nodes by heartbeats and clocks, pickles its state, and closes the
run when any agent exits. This one knows only leases.
"""

import atexit
import math
import os
import socket
import sys
import threading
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

from torch_npu_launcher.etcd._channel import RoundOverError, WatchedChannel
from torch_npu_launcher.etcd._client import Client, EtcdError, EtcdFullError, OutageError
from torch_npu_launcher.etcd._compaction import compact_unless_shared
from torch_npu_launcher.etcd._lease import log
from torch_npu_launcher.etcd._membership import Membership, NodeSpec
from torch_npu_launcher.etcd._messages import Entry, one, read
from torch_npu_launcher.etcd._settings import (
    CONNECTION_OPTIONS,
    flag,
    known_options,
    parse_settings,
    seconds,
)
from torch_npu_launcher.etcd._state import Opening, Round, State, bounded_text, decode, encode
from torch_npu_launcher.etcd._store import KeysExpiredError, LeasedStore
from torch_npu_launcher.state._outcome import Outcome
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._waiting import poll_seconds

_TIMES = ("join_timeout", "timeout", "last_call_timeout", "run_ttl")
_OPTIONS = (*CONNECTION_OPTIONS, "key_prefix", "compact", *_TIMES)
# torch's agent counts itself in under this key once its workers have succeeded.
_EXIT_BARRIER = "torchelastic/agent/terminal_state"
_OPENING = "opening"
# Nodes that differ in it cannot share a run, since they expect other keys of each other.
_LAYOUT = 3
_SPREAD_FROM = 16  # Nodes. Fewer use the endpoints in the order given.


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
        self, client: Client, membership: Membership, began: State, timeout: timedelta
    ) -> None:
        self._generation = began.round.generation
        super().__init__(client, membership, membership.store_folder(self._generation), timeout)
        self.channel = WatchedChannel(client, membership, began)
        self.success_counter: str | None = None

    def add(self, key: str, value: int) -> int:
        total = super().add(key, value)
        if key.startswith(_EXIT_BARRIER):
            self.success_counter = key
        return total

    def _abort_reason(self) -> Exception | None:
        state = self._membership.current()
        if state.round.generation < self._generation and not state.outcome:
            return None  # This node has read of the round before its watch has told it.
        superseded = state.round.generation > self._generation
        reason = "a later one has begun" if superseded else state.why_broken
        return RoundOverError(f"Round {self._generation} is over: {reason}") if reason else None

    def await_opening(self) -> Opening:
        """What the first node has published for this round."""
        deadline = time.monotonic() + self.timeout.total_seconds()
        while True:
            seen, reason = self._membership.state, self._abort_reason()
            if text := self.channel.read(_OPENING):
                return decode(Opening, Entry(_OPENING, text, 0, 0, 0))
            if reason:
                raise reason
            if time.monotonic() > deadline:
                raise DistStoreError(f"Timed out waiting for round {self._generation} to open")
            self._membership.await_change(seen, 1)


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
        settings = parse_settings(parameters.endpoint or "", options, parameters.max_nodes)
        self._client = Client(settings, spread=parameters.max_nodes >= _SPREAD_FROM)
        prefix = str(options.get("key_prefix", "/torch_npu/rendezvous")).rstrip("/")
        self._folder = f"{prefix}/{quote(self._run_id.strip(), safe='', errors='surrogateescape')}/"
        self._min_nodes, self._max_nodes = parameters.min_nodes, parameters.max_nodes
        self._local_addr = parameters.local_addr
        self._join_timeout = seconds(options, "join_timeout", seconds(options, "timeout", 900), 1)
        self._last_call = seconds(options, "last_call_timeout", 10)
        self._run_seconds = math.ceil(seconds(options, "run_ttl", 3600))
        self._compacts = flag(options, "compact", True)
        self._last_round_at = 0  # A revision.
        self._given_secret = _secret.given()
        self.secret = ""  # For the workers of the latest round.
        self.run_store: _MemberStore | None = None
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
                return self._enter_round(membership, self._await_round(membership))
            except (RoundOverError, KeysExpiredError) as error:  # A later round deletes them.
                log.warning("%s", error)
            except EtcdFullError:
                raise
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
        return bool(self._membership and self._membership.state.newcomer)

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
            terms += f" layout={_LAYOUT}"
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

    def _await_round(self, membership: Membership) -> State:
        """Returns the first view that has a new round with this node in it."""
        last_call_ends = None
        is_spare = False
        given_up = proposed_on = None
        while True:
            state, now = membership.current(), time.monotonic()
            if now >= self._join_deadline and not state.is_whole:
                state = membership.survey()  # To end the last call, or to say who is missing.
            if state.outcome:
                log.warning("Nothing is left to do here: %s", state.outcome)
                raise RendezvousGracefulExitError(str(state.outcome))
            is_member = membership.id in state.round.members
            if is_member and state.round.generation > self.generation:
                return state
            if state.is_working(membership.id):
                if given_up != (own := state.modified[f"nodes/{membership.id}"]):
                    membership.give_up_round(state)
                    given_up = own
            elif not is_member and state.needs_nobody(self._max_nodes):
                if not is_spare:
                    log.warning("The run %r is full. This node waits as a spare.", self._run_id)
                is_spare, last_call_ends = True, None
                self._join_deadline = now + self._join_timeout
            elif not state.is_whole:
                pass  # The observers propose.
            elif state.still_working() or len(state.nodes) < self._min_nodes:
                last_call_ends = None
                if now >= self._join_deadline:
                    raise self._timed_out(state)
            else:
                last_call_ends = last_call_ends or min(now + self._last_call, self._join_deadline)
                # Where one newcomer has come, more may follow. A mere restart waits for nobody.
                more_may_come = state.newcomers and len(state.nodes) < self._max_nodes
                if (not more_may_come or now >= last_call_ends) and proposed_on is not state:
                    membership.propose(proposed_on := state, state.next_round(self._max_nodes))
            membership.await_change(state, 2 * poll_seconds(self._max_nodes))

    def _enter_round(self, membership: Membership, began: State) -> RendezvousInfo:
        self._round, members = began.round, began.round.members
        rank = members.index(membership.id)
        timeout = timedelta(seconds=self._join_timeout + self._client.settings.lease_seconds)
        store = _RoundStore(self._client, membership, began, timeout)
        store.set(f"etcd-v3/present/{rank}", b"")
        opening = store.await_opening() if rank else self._open_round(store)
        self.secret = self._given_secret or opening.secret
        self._store = store
        if self.run_store is None or self.run_store._membership is not membership:
            folder = membership.run_store_folder()
            self.run_store = _MemberStore(self._client, membership, folder, timeout)
        if self._compacts and rank == 0:
            # The last round's revisions stay, for a node that is still catching up.
            arguments = self._client, self._last_round_at or membership.joined_at
            threading.Thread(
                target=compact_unless_shared, args=arguments, name="etcd-compact", daemon=True
            ).start()
        self._last_round_at = began.modified["round"]
        address = RendezvousStoreInfo(opening.host, opening.port)
        return RendezvousInfo(store, rank, len(members), address)

    def _open_round(self, store: _RoundStore) -> Opening:
        # A dead node keeps its lease for a while, and may have been given a place. So the address
        # is published only when all have answered, and nobody starts workers before.
        store.wait([f"etcd-v3/present/{rank}" for rank in range(len(self._round.members))])
        address = RendezvousStoreInfo.build(0, store, *self._workers_address())
        # New for each round, so that nothing signed in an earlier one can be played back.
        secret = "" if self._given_secret else _secret.generate()
        opening = Opening(address.master_addr, address.master_port, secret)
        store.channel.swap(_OPENING, b"", encode(opening).encode())
        return opening

    def _workers_address(self) -> tuple[str | None, int | None]:
        """None leaves the choice to PyTorch."""
        return self._local_addr, None

    def _timed_out(self, state: State) -> RendezvousTimeoutError | EtcdFullError:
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
        # If etcd is full, that is why no others have come.
        return self._leave("it has waited too long for a round") or error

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

    def _leave(self, reason: str, succeeded_in: int = 0) -> EtcdFullError | None:
        was_in, self._left = not self._left, True
        if was_in and self._membership:
            return self._membership.leave(bounded_text(reason), succeeded_in)
        return None
