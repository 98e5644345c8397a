"""One node's place in a run: its lease, its view of the run, and all that it writes there."""

import logging
import threading
import time
from dataclasses import dataclass, replace

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousStateError,
)

from torch_npu_launcher.etcd._client import (
    Client,
    EtcdError,
    LeaseExpiredError,
    OutageError,
    new_lease_id,
)
from torch_npu_launcher.etcd._messages import (
    absent,
    count,
    delete,
    modified_at,
    one,
    put,
    read,
    under,
    unmodified_since,
)
from torch_npu_launcher.etcd._state import (
    Departure,
    Node,
    Round,
    Run,
    State,
    decode,
    encode,
)
from torch_npu_launcher.state._outcome import Outcome

log = logging.getLogger(__package__)

# Every node reads every change. So that a burst is read together, they share this rate.
_READS_PER_SECOND = 100


@dataclass(frozen=True)
class NodeSpec:
    """What a node joins with."""

    id_folder: str
    name: str
    terms: str  # The settings that all nodes must share.
    run_seconds: int  # How long a run that it starts outlasts its last node.


class Membership:
    """Joins the run that has the id, or starts one. With `only_run` it joins that or nothing.

    It tries until `deadline`, through outages and however often it loses its lease.

    A thread renews the leases and follows the run. From then on it alone assigns `state`,
    `_renewed`, `_outage` and `_fatal`. Nobody changes a `State` that it has published.
    """

    def __init__(self, client: Client, spec: NodeSpec, deadline: float, only_run: int = 0) -> None:
        self._client = client
        self._settings = client.settings
        self._spec = spec
        self._id_folder, self._name = spec.id_folder, spec.name
        self._only_run = only_run
        self._lease = new_lease_id()
        self.run_lease = 0
        self._outage: str | None = None
        self._fatal: Exception | None = None
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self.state = self._join(deadline)
        threading.Thread(target=self._follow, name="etcd-lease", daemon=True).start()

    @property
    def id(self) -> str:
        """This node's name in etcd's keys, which is the number of its lease."""
        return f"{self._lease:x}"

    @property
    def cut_off_at(self) -> float:
        """When this node must stop, unless it renews its lease before."""
        return self._renewed + self._settings.cut_off_after

    @property
    def expires_at(self) -> float:
        """etcd keeps this node's key at least until then, unless it is known to be gone."""
        return 0 if self._fatal else self._renewed + self._settings.lease_seconds

    def store_folder(self, generation: int) -> str:
        """The prefix of one round's store."""
        return f"{self._run_folder}stores/{generation}/"

    def run_store_folder(self) -> str:
        """The prefix of the store that lasts as long as the run."""
        return f"{self._run_folder}store/"

    def current(self) -> State:
        """The latest view. It raises if that cannot be relied on, and never blocks."""
        state = self.state
        if state.outcome:
            return state
        if self._stopped.is_set():
            raise RendezvousClosedError("This node has left the run.")
        if self._fatal:
            raise self._fatal
        if time.monotonic() >= self.cut_off_at:
            raise OutageError(
                f"This node has been cut off from etcd for longer than ttl={self._settings.ttl:g} "
                f"s, and must stop before another takes its place. {self._outage or ''}"
            )
        return state

    def is_cut_off(self) -> bool:
        """Whether this node has lost its lease, or may be about to."""
        try:
            self.current()
        except EtcdError:
            return True
        return False

    def regained(self, deadline: float) -> "Membership":
        """For a node with no workers: this once it is in touch, or a new one if it has expired."""
        while self.is_cut_off() and not self._fatal and time.monotonic() < deadline:
            self.await_change(self.state, 0.1)
        if not isinstance(self._fatal, EtcdError):
            return self
        log.warning("This node has lost its lease, and joins the run anew.")
        return Membership(self._client, self._spec, deadline, self.run_lease)

    def await_change(self, seen: State, seconds: float) -> None:
        """Waits that long at most for a newer view than `seen`."""
        with self._changed:
            self._changed.wait_for(lambda: self.state is not seen, seconds)

    def give_up_round(self, seen: State) -> None:
        """Tells the others that this node's workers of that round have stopped."""
        key = f"nodes/{self.id}"
        node = Node(self._name, done_with=seen.round.generation)
        self._client.transact(
            self.cut_off_at,
            when=[modified_at(one(self._folder + key), seen.modified[key])],
            then=[put(self._folder + key, encode(node), self._lease)],
        )

    def propose(self, seen: State, proposal: Round) -> None:
        """Of all proposals to follow one round, the first wins."""
        self._client.transact(
            self.cut_off_at,
            when=[
                modified_at(one(self._folder + "round"), seen.modified.get("round", 0)),
                absent(one(self._folder + "outcome")),
            ],
            then=[
                put(self._folder + "round", encode(proposal), self.run_lease),
                delete(under(self._run_folder + "stores/")),
            ],
        )

    def evict(self, of: Round, index: int, reason: str) -> None:
        """Does to a member what the end of its lease would, unless a later round has begun."""
        seen, member = self.state, of.members[index]
        if seen.round == of:
            departure = encode(Departure(of.names[index], reason))
            self._client.transact(
                self.cut_off_at,
                when=[modified_at(one(self._folder + "round"), seen.modified["round"])],
                then=[
                    delete(one(f"{self._folder}nodes/{member}")),
                    put(f"{self._folder}left/{member}", departure, self.run_lease),
                ],
            )

    def finish(self, outcome: Outcome) -> Outcome:
        """Returns the outcome that counts, which is the first."""
        key = self._folder + "outcome"
        reply = self._client.transact(
            self.cut_off_at,
            when=[absent(one(key))],
            then=[put(key, encode(outcome), self.run_lease)],
            otherwise=[read(one(key))],
        )
        return outcome if reply.succeeded else decode(Outcome, reply.entries[key])

    def leave(self, reason: str, succeeded_in: int = 0) -> None:
        """Records why this node goes, and revokes its lease. An outage is only a warning."""
        self._stopped.set()
        # A success that goes unrecorded makes the others restart. Anything else only delays them.
        deadline = self.cut_off_at
        if not succeeded_in:
            timeout = self._settings.request_timeout * len(self._settings.endpoints)
            deadline = min(deadline, time.monotonic() + timeout)
        departure = encode(Departure(self._name, reason, succeeded_in))
        try:
            self._client.transact(
                deadline, [put(f"{self._folder}left/{self.id}", departure, self.run_lease)]
            )
            self._client.revoke(self._lease, deadline)
        except EtcdError as error:
            log.warning("The others will miss this node only when its lease runs out. %s", error)

    def _join(self, deadline: float) -> State:
        pointer = self._id_folder + "run"
        deadline = max(deadline, time.monotonic() + self._settings.cut_off_after)
        failure = EtcdError(f"Could not join the run at etcd's key {pointer!r}: it keeps changing.")
        while time.monotonic() < deadline:
            try:
                if state := self._try_to_join(pointer):
                    return state
            except (OutageError, LeaseExpiredError) as error:
                log.warning("%s. This node goes on trying to join.", failure := error)
        raise failure

    def _try_to_join(self, pointer: str) -> State | None:
        client, terms = self._client, self._spec.terms
        self._renewed = time.monotonic()
        deadline = self.cut_off_at
        if not client.renew(self._lease, deadline):
            # Never the old number: the others may have seen that node go.
            self._lease = new_lease_id()
            client.grant(self._lease, self._settings.lease_seconds, deadline)
        entry = client.transact(deadline, [read(one(pointer))]).entries.get(pointer)
        when, then = [modified_at(one(pointer), entry.modified if entry else 0)], []
        run, state = None, State()
        if entry:
            run = decode(Run, entry)
            self._choose_run(run.lease)
            if self.id in (state := self._read(deadline)).nodes:
                return state
        if self._only_run and (not run or run.lease != self._only_run or state.outcome):
            raise EtcdError("This node has lost its lease, and the run has ended since.")
        if run and not state.outcome:
            if run.terms != terms:
                if state.nodes or self._only_run:
                    raise RendezvousStateError(
                        f"This node has {terms}, but the run with its id has {run.terms}. Give all "
                        "nodes the same, or another --rdzv-id, or let a dead run's leases expire."
                    )
                when.append(absent(under(self._folder + "nodes/")))
                then.append(put(pointer, encode(Run(run.lease, terms)), run.lease))
            if not client.renew(run.lease, deadline):
                return None
            when.append(absent(one(self._folder + "outcome")))
        else:
            self._choose_run(new_lease_id())
            # It outlasts the nodes' leases, which are renewed just before it.
            seconds = max(self._spec.run_seconds, self._settings.lease_seconds + 1)
            client.grant(self.run_lease, seconds, deadline)
            then.append(put(pointer, encode(Run(self.run_lease, terms)), self.run_lease))
        key = f"{self._folder}nodes/{self.id}"
        then.append(put(key, encode(Node(self._name)), self._lease))
        client.transact(deadline, then, when=[*when, absent(one(key))])
        # This also tells if the reply was lost, and if the run has finished since.
        return state if self.id in (state := self._read(deadline)).nodes else None

    def _choose_run(self, lease: int) -> None:
        self.run_lease = lease
        self._run_folder = f"{self._id_folder}{lease:x}/"
        self._folder = self._run_folder + "state/"

    def _read(self, deadline: float) -> State:
        reply = self._client.transact(deadline, [read(under(self._folder))])
        return State.parse(self._folder, reply)

    def _reread(self, deadline: float) -> State:
        """Every node does this at every renewal, so an unchanged state is not sent again."""
        keys, known = under(self._folder), self.state
        reply = self._client.transact(
            deadline,
            when=[unmodified_since(keys, known.revision)],
            then=[count(keys)],
            otherwise=[read(keys)],
        )
        if not reply.succeeded:
            return State.parse(self._folder, reply)
        if reply.counted < len(known.modified):  # A deletion modifies no key that is left.
            return self._read(deadline)
        return replace(known, revision=reply.revision)

    def _follow(self) -> None:
        try:
            while not self._stopped.is_set() and not self.state.outcome:
                try:
                    self._refresh()
                except EtcdError as error:
                    if self._fatal:
                        return
                    if self._outage is None:
                        log.warning("%s. This node bears that for %g s.", error, self._settings.ttl)
                    self._outage = str(error)
                    self._stopped.wait(0.1)
                    continue
                self._await_update()
        except RendezvousError as error:
            self._fatal = error
        except Exception as error:
            self._fatal = RendezvousStateError(f"Cannot follow the run in etcd: {error!r}")

    def _await_update(self) -> None:
        """Returns when the state may have changed, or a renewal is due."""
        due = self._renewed + self._settings.renewal_interval
        pause = min(len(self.state.nodes) / _READS_PER_SECOND, due - time.monotonic())
        if not self._stopped.wait(max(pause, 0.02)) and (left := due - time.monotonic()) > 0:
            self._client.await_change(under(self._folder), self.state.revision, left)

    def _refresh(self) -> None:
        started = time.monotonic()
        deadline = started + self._settings.request_timeout
        is_due = started >= self._renewed + self._settings.renewal_interval
        renewed = is_due and self._client.renew(self._lease, deadline)
        if renewed and not self._client.renew(self.run_lease, deadline):
            self._fatal = EtcdError("The run has lost its lease, and with it all its keys.")
            raise self._fatal
        # A deposed leader may still confirm a renewal. This read needs a quorum.
        state = self._reread(deadline)
        if self.id not in state.nodes and not state.outcome:
            self._fatal = EtcdError("This node has lost its lease, and with it its place.")
            raise self._fatal
        if renewed:
            self._renewed = started
        if self._outage:
            log.warning("etcd is back, and this node has kept its lease.")
            self._outage = None
        if not state.outcome:
            self._log_departures(state)
        with self._changed:
            self.state = state
            self._changed.notify_all()

    def _log_departures(self, state: State) -> None:
        for gone in self.state.nodes.keys() - state.nodes.keys():
            name, departure = self.state.nodes[gone].name, state.departures.get(gone)
            how = f"has left: {departure.reason}" if departure else "has lost its lease"
            log.warning("Node %s %s", name, how)
