"""One node's part in a run. Each round: meet, test the hardware, work, agree on what happened."""

import contextlib
import functools
import os
import signal
import socket
import time
import uuid
from dataclasses import dataclass, replace
from typing import NoReturn, cast

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousGracefulExitError,
)
from torch.distributed.launcher.api import LaunchConfig

from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher import _history, _metrics, _policy, _workers_store
from torch_npu_launcher._console import LaunchError, first_line, say
from torch_npu_launcher._family import Family
from torch_npu_launcher._local_agent import LocalAgent
from torch_npu_launcher._meeting import Meeting
from torch_npu_launcher._messages import MalformedError
from torch_npu_launcher._policy import Arrival, Decision, Ledger, Limits, Node, Report, Roster
from torch_npu_launcher._preflight import Preflight, RoundOverError
from torch_npu_launcher._rendezvous import Rounds
from torch_npu_launcher._verdicts import STUCK_KINDS, Verdicts
from torch_npu_launcher._waiting import Signals, try_for

_RECORD_SECONDS = 5
_EXCLUDED = f"is excluded: it has been blamed {_policy.BLAME_LIMIT} times under this run id"


@dataclass(frozen=True)
class Options:
    limits: Limits
    preflight: bool
    preflight_seconds: float | None
    warm_start: bool
    seconds_after_failure: int  # Between SIGTERM and SIGKILL.


class Agent(LocalAgent):
    def __init__(
        self,
        spec: WorkerSpec,
        config: LaunchConfig,
        options: Options,
        family: Family,
        signals: Signals,
    ) -> None:
        super().__init__(spec, config, family, signals, options.warm_start)
        self._options = options
        self._rounds = cast(Rounds, spec.rdzv_handler)
        self._preflight = None
        if options.preflight:
            self._preflight = Preflight(family, spec.local_world_size, options.preflight_seconds)
        self._passed_at = -1  # The number of hardware incidents at the last good preflight.
        self._name, self._id = _node_name(), uuid.uuid4().hex
        # Incident files are told apart by this, so "none" will not do.
        run_id = config.run_id if config.run_id not in ("", "none") else str(uuid.uuid4())
        self._progress = _metrics.Progress(Ledger(run_id))
        self._meeting: Meeting | None = None
        self._workers_store: ParallelStore | None = None
        _metrics.serve(self._progress)

    def _invoke_run(self, role: str = "") -> RunResult:
        reason = "its launcher has ended"
        try:
            while not self._play_round():
                pass
            return self._last_result
        except SignalException as error:
            reason = f"its launcher got {error.sigval.name}"
            self._leave_on(error.sigval)
            raise
        except RendezvousGracefulExitError as error:
            outcome = self._rounds.outcome
            has_failed = not outcome.succeeded if outcome else self._last_result.is_failed()
            if has_failed:
                raise LaunchError(first_line(error)) from None
            say("the run has finished")
            raise
        except Exception as error:
            reason = first_line(error)
            raise
        finally:
            self._signals.defer()
            try:
                self._record_leaving()
                self._stop(signal.SIGTERM, self._options.seconds_after_failure, self._is_cut_off)
            finally:
                with contextlib.suppress(Exception):
                    self._rounds.leave(reason)
                if self._meeting:
                    self._meeting.close()

    def _play_round(self) -> bool:
        """Returns whether the run has succeeded."""
        self._standbys.prepare()
        if self._options.limits.has_substitutes:
            say("waiting for the other nodes")
        with self.record_duration("RENDEZVOUS"):
            info = self._rounds.next_rendezvous()
        assert info.bootstrap_store_info is not None
        host = info.bootstrap_store_info.master_addr
        lease = getattr(self._rounds, "lease_remaining", float)()  # Only etcd has one.
        self._meeting = meeting = Meeting(info, self._is_round_over, lease)
        has_succeeded = False
        try:
            roster = self._assemble(meeting, host)
            if self._are_all_fit(meeting, roster):
                has_succeeded = self._attempt(meeting, _policy.start_work(roster))
        except RoundOverError:
            with contextlib.suppress(RendezvousConnectionError):
                meeting.raise_alarm()
            if not self._options.limits.awaits_substitutes:
                self._fail(meeting, "a node has gone, and no restarts are allowed")
        except RendezvousConnectionError as error:
            # The others may give this node's place away, so its workers must not write any more.
            self._stop(signal.SIGKILL, 0)
            self._progress.note_stop(time.monotonic())
            say(f"cut off, and the workers are stopped: {first_line(error)}")
            if not self._options.limits.awaits_substitutes:
                raise LaunchError("the run has failed: no restarts are allowed") from None
        self._meeting = None
        meeting.close()
        return has_succeeded

    def _assemble(self, meeting: Meeting, host: str) -> Roster:
        spec, ledger = self._worker_group.spec, self._newest_ledger(meeting)
        is_checked = self._passed_at == ledger.hardware_incidents
        node = Node(self._name, os.getpid(), spec.role, spec.local_world_size, is_checked, self._id)
        arrival = Arrival(node, ledger)
        # Not earlier, as other nodes' workers may have needed the old one to save their state.
        self._workers_store = None
        if meeting.index == 0:
            # New for each round, so that no key of an earlier one can be read.
            self._workers_store = store = _workers_store.serve(host)
            arrival = Arrival(node, ledger, store.port, store.host)
        open_round = functools.partial(_policy.open_round, limits=self._options.limits)
        roster = meeting.agree("roster", arrival, open_round, Roster)
        self._progress.ledger = roster.ledger
        if len(roster.nodes) != meeting.size:
            raise RoundOverError
        if roster.overdue:
            self._announce(meeting, roster.overdue)
        # There every node has its own --master-addr, which is known to lead to the first.
        return (
            replace(roster, store_host=host) if self._rounds.get_backend() == "static" else roster
        )

    def _newest_ledger(self, meeting: Meeting) -> Ledger:
        own, rounds = self._progress.ledger, self._rounds
        # What anybody may have written is for a launcher that knows nothing better.
        if rounds.run_store is None or (own.revision and not rounds.is_protected):
            return own
        try:
            stored = meeting.persist(lambda: _history.load(rounds.run_store))
        except MalformedError as error:
            if rounds.is_protected:
                raise LaunchError(
                    f"cannot read the history of this run: {error}. Give the job another --rdzv-id."
                ) from None
            return own
        return max(own, stored or own, key=lambda each: each.recency)

    def _record(self, ledger: Ledger) -> None:
        """May block, so the main thread must not call it."""
        if self._rounds.run_store is not None:
            _history.save(self._rounds.run_store, ledger)

    def _record_leaving(self) -> None:
        """Or the next launchers would count this generation as lost."""
        if self._progress.ledger.working:
            self._progress.ledger = ledger = replace(self._progress.ledger, working={})
            try_for(_RECORD_SECONDS, lambda: self._record(ledger), self._is_cut_off)

    def _are_all_fit(self, meeting: Meeting, roster: Roster) -> bool:
        ledger = roster.ledger
        unfit = {node.name: _EXCLUDED for node in roster.nodes if ledger.excludes(node.name)}
        if self._preflight and not unfit and not all(node.is_checked for node in roster.nodes):
            findings = self._preflight.run(meeting, roster, self._rounds.secret)
            unfit = {
                name: f"has failed the preflight: {why}" for name, why in findings.faulty.items()
            }
            if not unfit:
                self._passed_at = ledger.hardware_incidents
                say(f"preflight: passed on {_count(meeting.size, 'node')}")
            elif findings.suspects:
                suspects = [*ledger.suspects, *findings.suspects]
                self._progress.ledger = replace(
                    ledger, revision=ledger.revision + 1, suspects=suspects
                )
                try_for(_RECORD_SECONDS, functools.partial(self._record, self._progress.ledger))
        own = roster.nodes[meeting.index].name
        for name in unfit.keys() - {own}:
            say(f"node {name} {unfit[name]}")
        if own in unfit:
            meeting.linger()
            raise LaunchError(f"node {own} {unfit[own]}")
        if unfit and not self._options.limits.awaits_substitutes:
            self._fail(meeting, "a node is unfit, and no restarts are allowed")
        return not unfit

    def _attempt(self, meeting: Meeting, roster: Roster) -> bool:
        verdicts, name = Verdicts(roster.ledger.run_id), roster.nodes[meeting.index].name
        self._progress.ledger = roster.ledger
        meeting.persist(lambda: self._record(roster.ledger))
        self._launch(roster, meeting.index, self._rounds.secret)
        self._progress.note_start(meeting.size)
        if meeting.size > 1 or roster.ledger.generation:
            ranks = roster.ranks_of(meeting.index)
            say(
                f"generation {roster.ledger.generation}: node {name} "
                f"has ranks {ranks[0]} to {ranks[-1]}, of {_count(meeting.size, 'node')}"
            )
        report = self._watch(meeting, verdicts, self._progress, name)
        close = functools.partial(_policy.close_round, roster, limits=self._options.limits)
        decision = meeting.agree("end", report, close, Decision)
        self._progress.ledger = decision.ledger
        if decision.action != "succeed":
            self._progress.note_stop(time.monotonic())
        # If this fails on all nodes and none is left, the generation is still counted, as lost.
        try_for(_RECORD_SECONDS, lambda: self._record(decision.ledger), self._is_cut_off)

        is_failure = decision.cause not in ("", "membership")
        seconds = self._options.seconds_after_failure if is_failure else self._shutdown_timeout
        stuck = (
            report.verdict and report.verdict.kind in STUCK_KINDS and report.verdict.culprit_ranks
        )
        self._stop(signal.SIGTERM, seconds, self._is_cut_off, stuck or ())
        if decision.action == "succeed":
            self._finish(meeting, True, "all workers have succeeded")
            return True
        # After the workers, so that it does not drown in the victims' tracebacks.
        self._announce(meeting, decision)
        self._last_result = RunResult(WorkerState.INIT)  # That failure has been dealt with.
        if decision.ledger.excludes(name):
            meeting.linger()
            raise LaunchError(f"node {name} {_EXCLUDED}")
        return False

    def _announce(self, meeting: Meeting, decision: Decision) -> None:
        """Says why a generation has ended, and ends the run if that is the decision."""
        why = "Root cause: " * (decision.cause != "membership") + decision.root_cause
        say(f"generation {decision.ledger.generation} has ended. {why}")
        if decision.action == "stop":
            self._fail(
                meeting, f"{first_line(decision.root_cause)} Stopping: {decision.consequence}"
            )
        say(decision.consequence)

    def _is_round_over(self) -> bool:
        self._signals.check()
        return self._rounds.num_nodes_waiting() > 0

    def _is_cut_off(self) -> bool:
        """Whether workers that are being stopped must lose the rest of their time."""
        if self._rounds.get_backend() != "etcd-v3":
            return False  # The store's host may simply have been the first to stop.
        try:
            self._rounds.num_nodes_waiting()
        except RendezvousConnectionError:
            return True
        return False

    def _leave_on(self, received: signal.Signals) -> None:
        self._signals.defer()
        say(f"leaving on {received.name}")
        if self._meeting:
            self._meeting.say_goodbye("end", lambda first: Report("left", first), self._is_cut_off)
        self._record_leaving()
        self._stop(
            received,
            self._shutdown_timeout,
            lambda: self._signals.received.count(signal.SIGINT) > 1 or self._is_cut_off(),
        )
        if self._meeting:
            self._meeting.linger()

    def _fail(self, meeting: Meeting, reason: str) -> NoReturn:
        self._finish(meeting, False, reason)
        raise LaunchError(f"the run has failed: {reason}")

    def _finish(self, meeting: Meeting, succeeded: bool, reason: str) -> None:
        self._signals.defer()
        meeting.linger()
        try:
            self._rounds.finish(succeeded, reason)
        except Exception as error:
            say(
                f"warning: could not tell the spares that the run has finished: {first_line(error)}"
            )


def _node_name() -> str:
    if name := os.environ.get("TORCH_NPU_NODE_ID", "").strip():
        return name
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip()
    return socket.gethostname() + (f":{visible}" if visible else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
