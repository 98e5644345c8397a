"""What the root makes of the nodes' reports: when a finding becomes an incident, or ends."""

import msgspec

from torch_npu_watchdog.board.records import Incident, RankState, Roster, Snapshot
from torch_npu_watchdog.diagnosis import Verdict, diagnose, signatures
from torch_npu_watchdog.diagnosis.index import SILENCE
from torch_npu_watchdog.dumps.incident_writer import make_incident
from torch_npu_watchdog.monitor.messages import Report
from torch_npu_watchdog.settings import Settings

# Stacks are asked for ahead of a verdict, and the verdict waits for them only briefly.
_STACK_LEAD = 1.5
_EVIDENCE_TIMEOUT = 1.2
_MOST_STACKS = 8
# When a stall ends, its victims set off one by one, and each looks stalled for a moment.
_SUCCESSOR_TIME = 0.7
_CALM_TO_RESOLVE = 0.5
_CALM_TO_RESOLVE_STRAGGLER = 10
# For a peer to come to a call that a leaving rank has made.
_COMPARISON_TIMEOUT = 1.5


class IncidentTracker:
    """Turns findings into warnings and fatal verdicts. It does no I/O, and is told the time."""

    def __init__(self, roster: Roster, settings: Settings) -> None:
        self.stacks_wanted: list[int] = []
        self.histories_wanted: list[int] = []
        self.released: list[int] = []  # Leaving ranks that agree with their peers.
        self.due_in = 0.0  # Of the latest finding, from when its evidence was taken.
        self._roster, self._settings = roster, settings
        self._evaluated_at: float | None = None
        self._opened_at: float | None = None  # When the root began to ask for states.
        self._mismatch_since: float | None = None
        self._absent_since: dict[int, float] = {}  # By node.
        self._leaving_since: dict[int, float] = {}  # By rank.
        self._lacking_since: float | None = None
        self._calm_since: float | None = None
        self._successor: tuple[object, float] = None, 0  # Of the standing warning, and since when.

    def note_calm(self, warning: Incident | None, now: float) -> Incident | None:
        """Stands in for `evaluate` while all nodes are calm.

        Gives the warning once it is resolved.
        """
        self._opened_at = self._evaluated_at = self._lacking_since = self._mismatch_since = None
        self._absent_since.clear()
        self.stacks_wanted, self.histories_wanted = [], []
        return self._resolve(warning, now)

    def evaluate(
        self, reports: list[Report], is_connected: bool, warning: Incident | None, now: float
    ) -> Incident | None:
        """Diagnoses a round's reports, and gives an incident if there is news.

        `warning` is the latest.
        """
        snapshot = self._assemble(reports, is_connected, now)
        verdict = diagnose(snapshot)
        self.due_in = verdict.due_in
        self._mismatch_since = now - snapshot.mismatch_age if verdict.kind == "mismatch" else None
        self.released = [] if verdict.fatal else self._cleared_to_leave(snapshot, now)
        has_evidence = self._has_evidence(verdict, snapshot, now)
        if not verdict.kind or verdict.due_in > 0:
            return self._resolve(warning, now)
        self._calm_since = None
        standing = warning if warning and not warning.resolved else None
        gist = verdict.kind, verdict.culprit_ranks
        goes_on = standing is not None and (standing.kind, standing.culprit_ranks) == gist
        if gist != self._successor[0]:
            self._successor = gist, now
        is_early = standing is not None and now - self._successor[1] < _SUCCESSOR_TIME
        if not has_evidence or (not verdict.fatal and (goes_on or is_early)):
            return None
        _trim(snapshot, verdict)
        number = warning.number + (not goes_on) if warning else 1
        return make_incident(verdict, snapshot, self._settings, self._roster.job, number)

    def _assemble(self, reports: list[Report], is_connected: bool, now: float) -> Snapshot:
        if self._opened_at is None:
            self._opened_at = now
        age = now - self._opened_at
        by_node = {report.node: report for report in reports}
        ranks = []
        for number, node in enumerate(self._roster.nodes):
            report = by_node.get(number)
            if report:
                self._absent_since.pop(number, None)
            silent = 0 if report else now - self._absent_since.setdefault(number, now)
            known = {state.rank: state for state in report.states()} if report else {}
            for rank, pid in zip(node.ranks, node.pids, strict=True):
                state = known.get(rank) or RankState(rank, state="unknown", node_silent=silent)
                state.node, state.host, state.pid = number, node.host, pid
                if state.state == "running":
                    # Ranks may be stopped together, and their monitors not. Nobody waits then.
                    state.silent = min(state.silent, SILENCE + age)
                elif report:
                    state.silent += report.age
                ranks.append(state)
        limits = self._settings.stall_limit, self._settings.heartbeat_limit
        disagreed = 0 if self._mismatch_since is None else now - self._mismatch_since
        return Snapshot(ranks, *limits, age=age, mismatch_age=disagreed, is_connected=is_connected)

    def _cleared_to_leave(self, snapshot: Snapshot, now: float) -> list[int]:
        leaving = [rank.rank for rank in snapshot.ranks if awaits_comparison(rank)]
        ahead = signatures.not_yet_compared(snapshot.ranks) if leaving else set()
        return [
            rank
            for rank in leaving
            if now - self._leaving_since.setdefault(rank, now) >= _COMPARISON_TIMEOUT
            or rank not in ahead
        ]

    def _has_evidence(self, verdict: Verdict, snapshot: Snapshot, now: float) -> bool:
        # A stack takes two rounds to come, and a large job's rounds are long.
        period = 0 if self._evaluated_at is None else now - self._evaluated_at
        self._evaluated_at = now
        is_near = verdict.kind == "stalled" and verdict.due_in <= max(_STACK_LEAD, 4 * period)
        named = sorted(verdict.culprit_ranks + verdict.suspect_ranks) if is_near else []
        self.stacks_wanted = named[:_MOST_STACKS]
        # Once they have come they are no longer missed, and must still be sent.
        if verdict.histories_wanted or verdict.kind != "mismatch":
            self.histories_wanted = verdict.histories_wanted
        is_lacking = any(
            (rank.rank in self.stacks_wanted and rank.state == "running" and not rank.stack)
            or (rank.rank in verdict.histories_wanted and not _has_history(rank))
            for rank in (snapshot.ranks if named or verdict.histories_wanted else ())
        )
        if not is_lacking or self._lacking_since is None:
            self._lacking_since = now if is_lacking else None
        return self._lacking_since is None or now - self._lacking_since >= _EVIDENCE_TIMEOUT

    def _resolve(self, warning: Incident | None, now: float) -> Incident | None:
        self._successor = None, now
        if warning is None or warning.resolved:
            return None
        if self._calm_since is None:
            self._calm_since = now
        limit = _CALM_TO_RESOLVE_STRAGGLER if warning.kind == "straggler" else _CALM_TO_RESOLVE
        if now - self._calm_since < limit:
            return None
        return msgspec.structs.replace(warning, resolved=True)


def awaits_comparison(rank: RankState) -> bool:
    """Whether it has finished, on a transport that may have completed a mismatch."""
    return rank.state == "exited" and rank.may_end_well


def _has_history(rank: RankState) -> bool:
    return any(queue.history for group in rank.groups for queue in group.queues)


def _trim(evidence: Snapshot, verdict: Verdict) -> None:
    for rank in evidence.ranks if verdict.kind != "straggler" else ():
        for group in rank.groups:
            group.timings = []
