"""One node's place in a run: its lease, its view of the run, and all that it writes there."""

import math
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousStateError,
)

from torch_npu_launcher.etcd._client import (
    Client,
    EtcdError,
    EtcdFullError,
    LeaseExpiredError,
    OutageError,
    new_lease_id,
)
from torch_npu_launcher.etcd._lease import Lease, log
from torch_npu_launcher.etcd._messages import (
    Message,
    Reply,
    absent,
    delete,
    modified_at,
    nested,
    one,
    present,
    put,
    read,
    under,
)
from torch_npu_launcher.etcd._state import (
    FIRST_PUBLIC_KEY,
    SEATS,
    Departure,
    Node,
    Observer,
    Round,
    Run,
    State,
    Summary,
    decode,
    encode,
    pack,
)
from torch_npu_launcher.etcd._watch import Listing, Mirror, Snapshot
from torch_npu_launcher.state._outcome import Outcome

_RUN_HAS_EXPIRED = "The run has lost its lease, and with it all its keys."
_CHANCE = random.SystemRandom()
_MOST_DELETIONS = 100  # Unless told otherwise, etcd takes 128 operations in a request.
# How many nodes a second claim a free seat until they hear that it is taken, and if all are free.
_CLAIMS_PER_SECOND, _URGENT_CLAIMS_PER_SECOND = 10, 200


def _rest_after(state: State) -> float:
    """The seconds for which an observer lets changes pile up, to take a burst in at once."""
    return len(state.nodes) * 2e-4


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

    Threads: those of the lease and of the mirror, and one that checks the mirror and does an
    observer's work. `_lock` guards `_state`, and is taken before the mirror's. Nobody changes a
    `State` that has been returned.
    """

    def __init__(self, client: Client, spec: NodeSpec, deadline: float, only_run: int = 0) -> None:
        self._client = client
        self._settings = client.settings
        self._spec = spec
        self._only_run = only_run
        self._lease = Lease(client)
        self.run_lease = 0
        self._fatal: Exception | None = None
        self._lock = threading.Lock()
        self._has_left = False
        self._listing: Listing | None = None  # From the latest renewal, until it is checked.
        self._claim_at = math.inf
        self._needs_attention = threading.Event()
        ranges, reply = self._join(deadline)
        self.joined_at = reply.revision
        self._state = self._parse(Snapshot(0, reply.revision, ranges, reply.entries), State())
        self._mirror = Mirror(client, ranges, reply, self._on_change)
        self._lease.keep(self._confirm, on_loss=self._mirror.restart)
        threading.Thread(target=self._follow, name="etcd-follow", daemon=True).start()

    @property
    def id(self) -> str:
        """This node's name in etcd's keys, which is the number of its lease."""
        return f"{self._lease.number:x}"

    @property
    def cut_off_at(self) -> float:
        """When this node must stop, unless it renews its lease before."""
        return self._lease.cut_off_at

    @property
    def expires_at(self) -> float:
        """etcd keeps this node's key at least until then, unless it is known to be gone."""
        return 0 if self._fatal else self._lease.expires_at

    @property
    def state(self) -> State:
        """The latest view in which this node had its place. Never blocks."""
        with self._lock:
            if self._state.changes != self._mirror.changes and not self._has_ended():
                try:
                    self._accept(self._parse(self._mirror.snapshot(), self._state))
                except RendezvousError as error:
                    self._fail(error)
            return self._state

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
        if self._has_left:
            raise RendezvousClosedError("This node has left the run.")
        if self._fatal:
            raise self._fatal
        if time.monotonic() >= self.cut_off_at:
            raise OutageError(
                f"This node has been cut off from etcd for longer than ttl={self._settings.ttl:g} "
                f"s, and must stop before another takes its place. {self._lease.outage or ''}"
            )
        return state

    def survey(self) -> State:
        """The whole state, for a node that is no observer and needs it once."""
        ranges = self._ranges(is_whole=True)
        reply = self._read(ranges)
        return self._parse(Snapshot(self.state.changes, reply.revision, ranges, reply.entries))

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
        if self._has_ended():
            time.sleep(min(seconds, 0.1))
            return
        with self._mirror.changed:
            if self._mirror.changes == seen.changes:
                self._mirror.changed.wait(seconds)
        if seen.is_whole:
            time.sleep(min(_rest_after(seen), seconds))

    def give_up_round(self, seen: State) -> None:
        """Tells the others that this node's workers of that round have stopped."""
        key = f"nodes/{self.id}"
        node = Node(self._spec.name, done_with=seen.round.generation)
        self._client.transact(
            self.cut_off_at,
            when=[self._unchanged(seen, key)],
            then=[put(self.folder + key, encode(node), self._lease.number)],
        )

    def propose(self, seen: State, proposal: Round) -> None:
        """Of all proposals to follow one round, the first wins. It clears away what is old."""
        old = [self._run_folder + "stores/", self.folder + "shared/"]
        departures = (f"left/{node}" for node in seen.departures)
        stale = [key for key in departures if seen.modified[key] < seen.modified.get("round", 0)]
        # With the round, so that one event tells each node of both.
        summary = Summary(proposal.generation, newcomer=replace(seen, round=proposal).newcomer)
        self._client.transact(
            self.cut_off_at,
            when=[self._unchanged(seen, "round"), absent(one(self.folder + "outcome"))],
            then=[
                put(self.folder + "summary", encode(summary), self.run_lease),
                put(self.folder + "round", pack(encode(proposal).encode()), self.run_lease),
                *(delete(under(folder)) for folder in old),
                *(delete(one(self.folder + key)) for key in stale[:_MOST_DELETIONS]),
            ],
        )

    def evict(self, of: Round, index: int, reason: str) -> None:
        """Ends a member's lease, unless a later round has begun."""
        seen, member = self.state, of.members[index]
        if seen.round == of:
            departure = encode(Departure(of.names[index], reason))
            reply = self._client.transact(
                self.cut_off_at,
                when=[self._unchanged(seen, "round")],
                then=[
                    delete(one(f"{self.folder}nodes/{member}")),
                    put(f"{self.folder}left/{member}", departure, self.run_lease),
                ],
            )
            # A round may have begun since a try whose reply was lost.
            if reply.succeeded or member not in self.survey().nodes:
                self._client.revoke(int(member, 16), self.cut_off_at)  # This frees its seat.

    def finish(self, outcome: Outcome) -> Outcome:
        """Returns the outcome that counts, which is the first."""
        if known := self.state.outcome:
            return known
        key = self.folder + "outcome"
        reply = self._client.transact(
            self.cut_off_at,
            when=[absent(one(key))],
            then=[put(key, encode(outcome), self.run_lease)],
            otherwise=[read(one(key))],
        )
        return outcome if reply.succeeded else decode(Outcome, reply.entries[key])

    def leave(self, reason: str, succeeded_in: int = 0) -> EtcdFullError | None:
        """Records why this node goes, and revokes its lease. An outage is only a warning.

        Returns the error of an etcd that had no room for the record.
        """
        no_room = None
        has_finished = self.state.outcome is not None
        self._has_left = True
        self._stop()
        # A success that goes unrecorded makes the others restart. Anything else only delays them.
        deadline = self.cut_off_at
        if not succeeded_in:
            timeout = self._settings.request_timeout * len(self._settings.endpoints)
            deadline = min(deadline, time.monotonic() + timeout)
        departure = encode(Departure(self._spec.name, reason, succeeded_in))
        try:
            if not has_finished:
                try:
                    self._client.transact(
                        deadline, [put(f"{self.folder}left/{self.id}", departure, self.run_lease)]
                    )
                except EtcdFullError as error:  # It still takes a revocation.
                    no_room = error
            self._client.revoke(self._lease.number, deadline)
        except EtcdError as error:
            log.warning("The others will miss this node only when its lease runs out. %s", error)
        return no_room

    def _join(self, deadline: float) -> tuple[Sequence[Message], Reply]:
        pointer = self._spec.id_folder + "run"
        deadline = max(deadline, time.monotonic() + self._settings.cut_off_after)
        failure = EtcdError(f"Could not join the run at etcd's key {pointer!r}: it keeps changing.")
        while time.monotonic() < deadline:
            try:
                # A read tells if a reply was lost, and if the run has finished since.
                if self._try_to_join(pointer) and (state := self._look()).nodes:
                    ranges = self._ranges(is_whole=self.id in state.seats.values())
                    if f"{self.folder}nodes/{self.id}" in (reply := self._read(ranges)).entries:
                        return ranges, reply
            except (OutageError, LeaseExpiredError) as error:
                log.warning("%s. This node goes on trying to join.", failure := error)
        raise failure

    def _try_to_join(self, pointer: str) -> bool:
        """False if it has certainly failed."""
        client, terms = self._client, self._spec.terms
        self._lease.obtain()
        deadline = self.cut_off_at
        entry = client.transact(deadline, [read(one(pointer))]).entries.get(pointer)
        when, then = [modified_at(one(pointer), entry.modified if entry else 0)], []
        run, state = None, State()
        if entry:
            run = decode(Run, entry)
            self._choose_run(run.lease)
            if (state := self._look()).nodes:
                return True
        if self._only_run and (not run or run.lease != self._only_run or state.outcome):
            raise EtcdError("This node has lost its lease, and the run has ended since.")
        if run and not state.outcome:
            if run.terms != terms:
                nodes = under(self.folder + "nodes/")
                if self._only_run or client.transact(deadline, [read(nodes, limit=1)]).entries:
                    raise RendezvousStateError(
                        f"This node has {terms}, but the run with its id has {run.terms}. Give all "
                        "nodes the same, or another --rdzv-id, or let a dead run's leases expire."
                    )
                when.append(absent(nodes))
                then.append(put(pointer, encode(Run(run.lease, terms)), run.lease))
            if not state.seats and not client.renew(run.lease, deadline):
                return False
            when.append(absent(one(self.folder + "outcome")))
        else:
            self._choose_run(new_lease_id())
            # The observers renew it, so it must last until lost ones have been replaced.
            seconds = max(self._spec.run_seconds, 2 * self._settings.lease_seconds)
            client.grant(self.run_lease, seconds, deadline)
            then.append(put(pointer, encode(Run(self.run_lease, terms)), self.run_lease))
        key = f"{self.folder}nodes/{self.id}"
        then += [put(key, encode(Node(self._spec.name)), self._lease.number), *self._take_seat()]
        return client.transact(deadline, then, when=[*when, absent(one(key))]).succeeded

    def _choose_run(self, lease: int) -> None:
        self.run_lease = lease
        self._run_folder = f"{self._spec.id_folder}{lease:x}/"
        self.folder = self._run_folder + "state/"

    def _take_seat(self, seats: Sequence[int] = range(SEATS)) -> list[Message]:
        """The operations that take the first of the seats that is free."""
        if not seats:
            return []
        key = f"{self.folder}seats/{seats[0]}"
        take = put(key, encode(Observer(self.id)), self._lease.number)
        return [nested([absent(one(key))], [take], self._take_seat(seats[1:]))]

    def _unchanged(self, seen: State, key: str) -> Message:
        return modified_at(one(self.folder + key), seen.modified.get(key, 0))

    def _ranges(self, is_whole: bool) -> Sequence[Message]:
        if is_whole:
            return [under(self.folder)]
        return [under(self.folder, FIRST_PUBLIC_KEY), one(f"{self.folder}nodes/{self.id}")]

    def _read(self, ranges: Sequence[Message]) -> Reply:
        return self._client.transact(self.cut_off_at, [read(keys) for keys in ranges])

    def _look(self) -> State:
        """The outcome, the seats and this node's own key."""
        folder = self.folder
        ranges = [
            one(folder + "outcome"),
            under(folder + "seats/"),
            one(f"{folder}nodes/{self.id}"),
        ]
        reply = self._read(ranges)
        return self._parse(Snapshot(0, reply.revision, ranges, reply.entries))

    def _parse(self, snapshot: Snapshot, before: State | None = None) -> State:
        is_whole = snapshot.ranges == self._ranges(is_whole=True)
        return State.parse(self.folder, snapshot, is_whole, before or State())

    def _accept(self, state: State) -> None:
        before = self._state
        if state.round.generation < before.round.generation or (
            before.outcome and not state.outcome
        ):
            raise EtcdError(_RUN_HAS_EXPIRED)
        if not state.outcome:
            if self.id not in state.nodes:
                raise EtcdError("This node has lost its lease, and with it its place.")
            for news in state.news_since(before):
                log.warning("%s", news)
        self._state = state

    def _has_ended(self) -> bool:
        return self._has_left or self._fatal is not None

    def _fail(self, error: Exception) -> None:
        self._fatal = error
        self._stop()

    def _stop(self) -> None:
        self._lease.stop()
        self._mirror.close()
        self._needs_attention.set()

    def _confirm(self, deadline: float, patience: float) -> None:
        self._listing = self._mirror.list_keys(deadline, patience)
        self._needs_attention.set()

    def _on_change(self, keys: list[str]) -> None:
        places = self.folder + "seats/", self.folder + "nodes/"
        if self._state.is_whole or any(key.startswith(places) for key in keys):
            self._needs_attention.set()

    def _follow(self) -> None:
        try:
            while not self._has_ended():
                if self._mirror.error:
                    raise self._mirror.error
                try:
                    self._attend_to(state := self.state)
                except EtcdError:  # The renewals of the lease report an outage.
                    time.sleep(10 * self._settings.retry_pause)
                    continue
                time.sleep(_rest_after(state))
                left = max(self._claim_at - time.monotonic(), 0)
                self._needs_attention.wait(min(left, self._settings.lease_seconds))
                self._needs_attention.clear()
        except Exception as error:
            self._fail(RendezvousStateError(f"Cannot follow the run in etcd: {error!r}"))

    def _attend_to(self, state: State) -> None:
        now, is_observer = time.monotonic(), self.id in state.seats.values()
        deadline = now + self._settings.cut_off_after
        if listing := self._listing:
            self._listing = None
            self._mirror.verify(listing)
            if is_observer and not self._client.renew(self.run_lease, deadline):
                self._fail(EtcdError(_RUN_HAS_EXPIRED))
        free = [seat for seat in range(SEATS) if str(seat) not in state.seats]
        if is_observer or not free or state.outcome:
            self._claim_at = math.inf
        elif now < self._claim_at:
            rate = _CLAIMS_PER_SECOND if state.seats else _URGENT_CLAIMS_PER_SECOND
            if self._claim_at > now + (longest := len(state.round.members) / rate):
                self._claim_at = now + _CHANCE.uniform(0, longest)
        else:
            self._claim_at = math.inf
            own = present(f"{self.folder}nodes/{self.id}")
            self._client.transact(deadline, self._take_seat(free[:1]), when=[own])
            self._client.renew(self.run_lease, deadline)
        if is_observer:
            self._mirror.switch_to(self._ranges(is_whole=True))
        if summary := state.summary_to_publish():
            self._client.transact(
                deadline,
                when=[self._unchanged(state, "summary"), self._unchanged(state, "round")],
                then=[put(self.folder + "summary", encode(summary), self.run_lease)],
            )
