"""A node's part in watching a job: digests while all is calm, all states when it is not.

Only the root diagnoses, so the job has one verdict. If it goes, the next node takes over.
"""

import selectors
from dataclasses import dataclass
from typing import Protocol

from torch_npu_watchdog.board.records import (
    KINDS,
    Incident,
    RankState,
    Roster,
    pack_ranks,
    unpack_ranks,
)
from torch_npu_watchdog.diagnosis import signatures
from torch_npu_watchdog.monitor import digests, messages
from torch_npu_watchdog.monitor.connection import Connection
from torch_npu_watchdog.monitor.incident_tracker import IncidentTracker, awaits_comparison
from torch_npu_watchdog.monitor.messages import (
    Announcement,
    Digest,
    FinalReports,
    FinalReportsAck,
    Heartbeat,
    Message,
    Release,
    Report,
    Severity,
    StateRequest,
    StateResponse,
)
from torch_npu_watchdog.monitor.tree import FAN_IN, Tree
from torch_npu_watchdog.settings import Settings

_CALM_PERIOD, _WAITING_PERIOD, _URGENT_PERIOD = 0.25, 0.1, 0.025
_URGENT_SECONDS = 5  # If no verdict has come by then, there is no hurry.
_URGENT = Severity.FAILED | Severity.LEAVING
# Slowness may last, and a look costs every node's timings, so larger jobs look more seldom.
_SLOW_PERIOD_PER_NODE = 0.2
# So does a job that has been slow for long, as one that mostly communicates always is.
_LONGEST_SLOW_PERIOD = 2
_LONGEST_ROUND = 15
_LARGEST_EVIDENCE = 4 << 20


class LocalRanks(Protocol):
    """The ranks of this node."""

    def observe(self, now: float) -> list[RankState]:
        """Reads their states afresh."""

    def describe(self, request: StateRequest) -> list[RankState]:
        """The states that were last observed, with what the root has asked for."""

    def announce(self, incident: Incident) -> None:
        """Tells them of an incident."""


@dataclass
class _Round:
    number: int
    began_at: float
    asker: Connection | None  # None at the root.
    unanswered: set[Connection]
    reports: dict[int, Report]


class Monitor:
    """Call `tick` at `due_at`, and whenever the ranks ask for it. Nothing in it blocks."""

    def __init__(
        self,
        roster: Roster,
        settings: Settings,
        secret: bytes,
        selector: selectors.BaseSelector,
        local: LocalRanks,
    ) -> None:
        self.due_at = 0.0
        self.severity = Severity.NONE  # Of this node's own ranks.
        self.is_urgent = False  # Whether a fatal verdict may be near.
        self.is_connected = len(roster.nodes) == 1
        self.warning: Incident | None = None
        self.verdict: Incident | None = None
        self.compared: set[int] = set()  # Leaving ranks that agree with their peers.
        self.departed: dict[int, tuple[Report, float]] = {}  # By node, with when its ranks went.
        self.tree = Tree(roster, secret, selector, self._receive, self._tick_now, self.departed)
        self._roster, self._local, self._tracker = roster, local, IncidentTracker(roster, settings)
        self._period = _CALM_PERIOD if len(roster.nodes) <= FAN_IN else 2 * _CALM_PERIOD
        self._now = self._next_beat = self._next_round = self._next_slow_look = 0.0
        self._next_timing_check = self._urgent_since = self._slow_since = 0.0
        self._is_slow = False
        self._epoch = self._rounds = 0
        self._signatures: signatures.Signatures = {}
        self._subtree_severity = self._sent_severity = Severity.NONE
        self._round: _Round | None = None
        self._mismatch_reports: list[
            Report
        ] = []  # Of a mismatch whose verdict waits for the calls' names.
        self._final_reports_sent: tuple[Connection | None, int] = (
            None,
            0,
        )  # To whom, with how many nodes.
        self._final_reports_acked = 0
        self._updated_parent: Connection | None = None

    def tick(self, now: float) -> None:
        """Looks at the ranks, talks with the neighbours, and sets `due_at`."""
        self._now = now
        self._assess(self._local.observe(now))
        if self._subtree_severity & (_URGENT | Severity.WAITING) and not self.verdict:
            self.tree.search_soon()
        self.tree.tick(now, self.is_connected, self._digest)
        if self._round and self._round.asker is None and not self.tree.is_root:
            self._round = None
        if self.tree.is_root and not self.verdict:
            self._start_round_if_due()
        else:
            self._tracker.note_calm(None, now)
            self._mismatch_reports = []
        self._finish_round()
        self._send_heartbeats()
        period = self._period
        if self._subtree_severity & (_URGENT | Severity.WAITING) and not self.verdict:
            period = self._round_period() if self.tree.is_root else period
        if not self.is_connected and now < _URGENT_SECONDS and not self.tree.parent:
            period = _WAITING_PERIOD / 2
        self.due_at = min(now + period, self._next_beat)

    def depart(self) -> bool:
        """Hands on what the ranks last said, once all have gone. Call it until it returns True."""
        own, tree = self._roster.node, self.tree
        if own not in self.departed:
            states = self._local.describe(StateRequest(0))
            self.departed[own] = Report.of(own, states), self._now
        if len(self.departed) == len(self._roster.nodes) and not tree.neighbours:
            return True
        if tree.parent and self._final_reports_sent != (tree.parent, len(self.departed)):
            self._final_reports_sent = tree.parent, len(self.departed)
            self._send([tree.parent], FinalReports(self._departed_reports()))
        elif tree.is_root and self._final_reports_sent != (None, len(self.departed)):
            # Orphans may be on their way here.
            if self._now - self.departed[own][1] < _CALM_PERIOD:
                return False
            self._final_reports_sent = None, len(self.departed)
            self._send(tree.neighbours, FinalReports(self._departed_reports()))
        is_heard = tree.is_root or self._final_reports_acked == len(self.departed)
        return is_heard and all(each.is_flushed for each in tree.neighbours)

    def _tick_now(self) -> None:
        self.due_at = 0

    def _round_period(self) -> float:
        is_fresh = self._now - self._urgent_since < _URGENT_SECONDS
        return _URGENT_PERIOD if self._subtree_severity & _URGENT and is_fresh else _WAITING_PERIOD

    def _assess(self, states: list[RankState]) -> None:
        if self._now >= self._next_timing_check:
            self._next_timing_check = self._now + _CALM_PERIOD * 0.9
            self._is_slow = digests.suspects_straggler(states)
        severity = digests.severity_of(states, len(self._roster.nodes))
        self._signatures = {}
        if not all(signatures.merge(self._signatures, signatures.signatures_of(s)) for s in states):
            severity |= Severity.FAILED
        if any(state.rank not in self.compared and awaits_comparison(state) for state in states):
            severity |= Severity.LEAVING
        self.severity = severity = (severity | Severity.SLOW) if self._is_slow else severity
        nodes = 1 + len(self.departed.keys() - {self._roster.node})
        for connection, digest in self.tree.children.items():
            if connection.is_open:
                agrees = signatures.merge(self._signatures, digest.signatures)
                severity |= digest.severity if agrees else digest.severity | Severity.FAILED
                nodes += digest.nodes
        self.is_connected |= nodes >= len(self._roster.nodes)
        if severity & ~self._subtree_severity & _URGENT:
            self._urgent_since = self._next_round = self._now
        self._subtree_severity = severity
        if self.tree.is_root:
            self.is_urgent = bool(severity & Severity.FAILED)

    def _digest(self) -> Digest:
        nodes = 1 + sum(digest.nodes for digest in self.tree.children.values())
        sample = digests.sample(self._signatures, self._epoch)
        return Digest(self._roster.node, nodes, self._subtree_severity, self.is_connected, sample)

    def _send_heartbeats(self) -> None:
        is_due = self._now >= self._next_beat - _URGENT_PERIOD
        if self.tree.parent and (is_due or self._subtree_severity != self._sent_severity):
            self._send([self.tree.parent], self._digest())
        if is_due or (self._subtree_severity ^ self._sent_severity) & Severity.FAILED:
            if self.tree.is_root:
                self._epoch = int(self._now / (8 * self._period))  # Time to cross the tree twice.
            self._send(list(self.tree.children), self._heartbeat())
        if is_due:
            self._next_beat = self._now + self._period
        self._sent_severity = self._subtree_severity

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._epoch, self.is_connected, self.is_urgent)

    def _start_round_if_due(self) -> None:
        severity, now = self._subtree_severity, self._now
        looks_at_timings = bool(severity & Severity.SLOW) and now >= self._next_slow_look
        if not severity & Severity.SLOW:
            self._slow_since = now
        if self._round or now < self._next_round - _URGENT_PERIOD / 2:
            return
        if looks_at_timings:
            by_age = min((now - self._slow_since) / 4, _LONGEST_SLOW_PERIOD)
            by_size = _SLOW_PERIOD_PER_NODE * len(self._roster.nodes)
            self._next_slow_look = now + max(by_age, by_size)
        elif not severity & ~Severity.SLOW:
            is_slow = severity and self.warning and self.warning.kind == "straggler"
            self._announce(self._tracker.note_calm(None if is_slow else self.warning, now))
            return
        self._rounds += 1
        wanted = self._tracker.stacks_wanted, self._tracker.histories_wanted
        request = StateRequest(self._rounds, self.is_urgent, looks_at_timings, *wanted)
        request.is_for_histories = bool(self._mismatch_reports)
        self._begin_round(None, request)

    def _begin_round(self, asker: Connection | None, request: StateRequest) -> None:
        children = list(self.tree.children)
        self._send(children, request)
        known, node = [*self._mismatch_reports, *self._departed_reports()], self._roster.node
        is_wanted = not set(request.histories_wanted).isdisjoint(self._roster.nodes[node].ranks)
        if is_wanted or not request.is_for_histories:
            is_sent = asker is not None
            known.append(Report.of(node, self._local.describe(request), compress=is_sent))
        reports = {report.node: report for report in known}
        self._round = _Round(request.number, self._now, asker, set(children), reports)

    def _finish_round(self) -> None:
        if (current := self._round) is None:
            return
        took = self._now - current.began_at
        if took < _LONGEST_ROUND and any(child.is_open for child in current.unanswered):
            return
        self._round, reports = None, [*self._departed_reports(), *current.reports.values()]
        if current.asker:
            unique = {report.node: report for report in reports}
            self._send([current.asker], StateResponse(current.number, list(unique.values())))
        elif not self.verdict:
            self._announce(
                self._tracker.evaluate(reports, self.is_connected, self.warning, self._now)
            )
            is_proven = self._tracker.histories_wanted and self._tracker.due_in <= 0
            self._mismatch_reports = reports if is_proven else []
            if self._tracker.released:
                self._release(Release(pack_ranks(self._tracker.released)))
            # A large job that merely waits is not kept busy with answering.
            is_urgent = self._round_period() == _URGENT_PERIOD
            self._next_round = self._now + max(self._round_period(), min(took, 1) * (not is_urgent))
            # One that began just before a verdict is due would only be in the way of the next.
            due_at = current.began_at + self._tracker.due_in
            if self._now < due_at < self._next_round + took and not is_urgent:
                self._next_round = max(due_at + took / 4, self._now + _URGENT_PERIOD)

    def _release(self, release: Release) -> None:
        self.compared.update(unpack_ranks(release.ranks))
        self._send(list(self.tree.children), release)

    def _announce(self, incident: Incident | None, source: Connection | None = None) -> None:
        if incident is None or incident.kind not in KINDS or self.verdict:
            return
        if not incident.fatal and self.warning and _stage(incident) <= _stage(self.warning):
            return
        if incident.fatal:
            self.verdict = incident
        else:
            self.warning = incident
        receivers = self.tree.neighbours if incident.fatal else self.tree.children
        self._send_incident([each for each in receivers if each is not source], incident)
        self._local.announce(incident)

    def _send_incident(self, receivers: list[Connection], incident: Incident | None) -> None:
        if receivers and incident:
            encoded = messages.encode(Announcement(incident))
            if len(encoded) > _LARGEST_EVIDENCE:
                encoded = messages.encode(Announcement(incident.without_evidence()))
            for receiver in receivers:
                receiver.send(encoded)

    def _departed_reports(self) -> list[Report]:
        return [Report(r.node, r.data, self._now - at) for r, at in self.departed.values()]

    def _send(self, receivers: list[Connection], message: Message) -> None:
        encoded = messages.encode(message) if receivers else b""
        for receiver in receivers:
            receiver.send(encoded)

    def _receive(self, source: Connection, message: Message) -> None:
        is_from_parent = source is self.tree.parent
        match message:
            case Digest() if not is_from_parent:
                before = self.tree.children.get(source)
                self.tree.children[source] = message
                self.is_connected |= message.is_connected
                if before is None:
                    self._send([source], self._heartbeat())
                    self._send_incident([source], self.verdict or self.warning)
                if before is None or (before.severity, before.nodes) != (
                    message.severity,
                    message.nodes,
                ):
                    self._tick_now()
            case Heartbeat() if is_from_parent:
                self._epoch, self.is_urgent = message.epoch, message.is_urgent
                self.is_connected |= message.is_connected
                if source is not self._updated_parent:
                    self._updated_parent = source
                    self._send_incident([source], self.verdict)
            case StateRequest() if is_from_parent:
                self._local.observe(self._now)
                self._begin_round(source, message)
                self._finish_round()
            case StateResponse() if self._round and self._round.number == message.number:
                self._round.unanswered.discard(source)
                self._round.reports.update((report.node, report) for report in message.reports)
                if not self._round.unanswered:
                    self._tick_now()
            case Release() if is_from_parent:
                self._release(message)
                self._tick_now()
            case Announcement() if is_from_parent or message.incident.fatal:
                self._announce(message.incident, source)
                self._tick_now()
            case FinalReports():
                for report in message.reports:
                    if report.node != self._roster.node and report.node < len(self._roster.nodes):
                        self.departed.setdefault(report.node, (report, self._now - report.age))
                self._send([source], FinalReportsAck(len(message.reports)))
                self._tick_now()
            case FinalReportsAck() if is_from_parent:
                self._final_reports_acked = message.nodes
                self._tick_now()


def _stage(warning: Incident) -> tuple[int, bool]:
    return warning.number, warning.resolved
