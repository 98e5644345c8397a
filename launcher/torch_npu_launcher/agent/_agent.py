"""One node's part in a run. Each round: rendezvous, preflight, work, agree on what happened."""

import contextlib
import functools
import os
import secrets
import signal
import socket
import time
import uuid
from dataclasses import dataclass, replace
from typing import NoReturn

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousGracefulExitError,
)
from torch.distributed.launcher.api import LaunchConfig

from torch_npu.distributed import _useful_time
from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher.agent import _metrics
from torch_npu_launcher.agent._incidents import UNRESPONSIVE_KINDS, IncidentReader
from torch_npu_launcher.agent._local_agent import LocalAgent
from torch_npu_launcher.preflight._runner import Preflight, RoundOverError
from torch_npu_launcher.rendezvous._consensus import RoundConsensus
from torch_npu_launcher.state import _history, _policy
from torch_npu_launcher.state._codec import MalformedError
from torch_npu_launcher.state._policy import (
    Decision,
    JoinRequest,
    Limits,
    Node,
    NodeReport,
    RoundPlan,
    RunState,
)
from torch_npu_launcher.util._console import LaunchError, first_line, say
from torch_npu_launcher.util._errors import StoreFullError
from torch_npu_launcher.util._waiting import SignalHandler, try_for
from torch_npu_launcher.workers import _store
from torch_npu_launcher.workers._process_tree import ProcessTree

_RECORD_SECONDS = 5
_EXCLUDED = f"is excluded: it has been blamed {_policy.BLAME_LIMIT} times under this run id"


@dataclass(frozen=True)
class Options:
    """What `torch_npu_run` adds to PyTorch's `LaunchConfig`."""

    limits: Limits
    preflight: bool
    preflight_seconds: float | None
    warm_start: bool
    seconds_after_failure: int  # Between SIGTERM and SIGKILL.


class Agent(LocalAgent):
    """Runs rounds until the run has succeeded or failed, or this node must leave."""

    def __init__(
        self,
        spec: WorkerSpec,
        config: LaunchConfig,
        options: Options,
        tree: ProcessTree,
        signals: SignalHandler,
    ) -> None:
        super().__init__(spec, config, tree, signals, options.warm_start)
        self._options = options
        self._preflight = None
        if options.preflight:
            self._preflight = Preflight(tree, spec.local_world_size, options.preflight_seconds)
        self._passed_at = -1  # The number of hardware incidents at the last good preflight.
        self._name, self._id = _node_name(), secrets.token_hex(8)
        # Incident files are told apart by this, so "none" will not do.
        run_id = config.run_id if config.run_id not in ("", "none") else str(uuid.uuid4())
        useful_time = self._keeper.file(f"0/{_useful_time.FILE}")
        self._metrics = _metrics.LauncherMetrics(RunState(run_id), useful_time)
        self._consensus: RoundConsensus | None = None
        self._workers_store: ParallelStore | None = None
        _metrics.serve(self._metrics)

    def _invoke_run(self, role: str = "") -> RunResult:
        reason = "its launcher has ended"
        try:
            while not self._run_round():
                pass
            return self._last_result
        except SignalException as error:
            reason = f"its launcher got {error.sigval.name}"
            self._leave_on(error.sigval)
            raise
        except RendezvousGracefulExitError as error:
            outcome = self._rdzv.outcome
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
                    self._rdzv.leave(reason)
                if self._consensus:
                    self._consensus.close()

    def _run_round(self) -> bool:
        """Returns whether the run has succeeded."""
        if not self._survivors:  # Otherwise it would slow the few that start.
            self._standbys.prepare()
        if self._options.limits.has_substitutes:
            say("waiting for the other nodes")
        with self.record_duration("RENDEZVOUS"):
            info = self._rdzv.next_rendezvous()
        assert info.bootstrap_store_info is not None
        host = info.bootstrap_store_info.master_addr
        lease = getattr(self._rdzv, "lease_remaining", float)()  # Only etcd has one.
        self._consensus = consensus = RoundConsensus(info, self._is_round_over, lease)
        has_succeeded = False
        try:
            plan = self._agree_on_plan(consensus, host)
            if self._are_all_fit(consensus, plan):
                has_succeeded = self._attempt(consensus, _policy.start_work(plan))
        except RoundOverError:
            with contextlib.suppress(RendezvousConnectionError):
                consensus.end_round()
            if not self._options.limits.awaits_substitutes:
                self._fail(consensus, "a node has gone, and no restarts are allowed")
        except StoreFullError:
            raise  # No other round can begin, and the workers may stop in good order.
        except RendezvousConnectionError as error:
            # The others may give this node's place away, so its workers must not write any more.
            self._stop(signal.SIGKILL, 0)
            self._metrics.note_stop(time.monotonic())
            say(f"cut off, and the workers are stopped: {first_line(error)}")
            if not self._options.limits.awaits_substitutes:
                raise LaunchError("the run has failed: no restarts are allowed") from None
        self._consensus = None
        consensus.close()
        return has_succeeded

    def _agree_on_plan(self, consensus: RoundConsensus, host: str) -> RoundPlan:
        spec, state = self._worker_group.spec, self._newest_state(consensus)
        is_checked = self._passed_at == state.hardware_incidents
        node = Node(self._name, os.getpid(), spec.role, spec.local_world_size, is_checked, self._id)
        request = JoinRequest(node, state)
        # Not earlier, as other nodes' workers may have needed the old one to save their state.
        self._workers_store = None
        if consensus.index == 0:
            # New for each round, so that no key of an earlier one can be read.
            self._workers_store = store = _store.serve(host)
            request = JoinRequest(node, state, store.port, store.host)
        open_round = functools.partial(_policy.open_round, limits=self._options.limits)
        plan = consensus.agree("plan", request, open_round, RoundPlan)
        self._metrics.state = plan.state
        if len(plan.nodes) != consensus.size:
            raise RoundOverError
        if plan.overdue:
            self._announce(consensus, plan.overdue)
        # There every node has its own --master-addr, which is known to lead to the first.
        return replace(plan, store_host=host) if self._rdzv.get_backend() == "static" else plan

    def _newest_state(self, consensus: RoundConsensus) -> RunState:
        own, rendezvous = self._metrics.state, self._rdzv
        if not consensus.is_decider:
            # The deciders bring the history. Its list of all nodes must not come from each of them.
            if own.working and rendezvous.is_protected and rendezvous.run_store is not None:
                return replace(own, revision=own.revision - 1, working={})
            return own
        # What anybody may have written is for a launcher that knows nothing better.
        if rendezvous.run_store is None or (own.revision and not rendezvous.is_protected):
            return own
        try:
            stored = consensus.call_with_retries(lambda: _history.load(rendezvous.run_store))
        except MalformedError as error:
            if rendezvous.is_protected:
                raise LaunchError(
                    f"cannot read the history of this run: {error}. Give the job another --rdzv-id."
                ) from None
            return own
        return max(own, stored or own, key=lambda each: each.recency)

    def _record(self, state: RunState) -> None:
        """May block, so the main thread must not call it."""
        if self._rdzv.run_store is not None:
            _history.save(self._rdzv.run_store, state)

    def _record_leaving(self) -> None:
        """Or the next launchers would count this generation as lost."""
        if self._metrics.state.working:
            self._metrics.state = state = replace(self._metrics.state, working={})
            try_for(_RECORD_SECONDS, lambda: self._record(state), self._is_cut_off)

    def _are_all_fit(self, consensus: RoundConsensus, plan: RoundPlan) -> bool:
        state = plan.state
        unfit = {node.name: _EXCLUDED for node in plan.nodes if state.excludes(node.name)}
        if self._preflight and not unfit and not all(node.is_checked for node in plan.nodes):
            if not plan.nodes[consensus.index].is_checked:
                self._survivors.dismiss()  # The tests need the devices for themselves.
            findings = self._preflight.run(consensus, plan, self._rdzv.secret)
            unfit = {
                name: f"has failed the preflight: {why}" for name, why in findings.faulty.items()
            }
            if not unfit:
                self._passed_at = state.hardware_incidents
                say(f"preflight: passed on {_count(consensus.size, 'node')}")
            elif findings.suspects:
                suspects = [*state.suspects, *findings.suspects]
                self._metrics.state = replace(state, revision=state.revision + 1, suspects=suspects)
                try_for(_RECORD_SECONDS, functools.partial(self._record, self._metrics.state))
        own = plan.nodes[consensus.index].name
        for name in unfit.keys() - {own}:
            say(f"node {name} {unfit[name]}")
        if own in unfit:
            consensus.await_readers()
            raise LaunchError(f"node {own} {unfit[own]}")
        if unfit and not self._options.limits.awaits_substitutes:
            self._fail(consensus, "a node is unfit, and no restarts are allowed")
        return not unfit

    def _attempt(self, consensus: RoundConsensus, plan: RoundPlan) -> bool:
        incidents = IncidentReader(plan.state.run_id, sum(node.workers for node in plan.nodes))
        name = plan.nodes[consensus.index].name
        self._metrics.state = plan.state
        if consensus.is_decider:  # No group forms without the first node's workers.
            consensus.call_with_retries(lambda: self._record(plan.state))
        self._launch(plan, consensus.index, self._rdzv.secret)
        self._metrics.note_start(consensus.size)
        if consensus.size > 1 or plan.state.generation:
            ranks = plan.ranks_of(consensus.index)
            say(
                f"generation {plan.state.generation}: node {name} "
                f"has ranks {ranks[0]} to {ranks[-1]}, of {_count(consensus.size, 'node')}"
            )
        report = self._watch(consensus, plan, incidents, self._metrics)
        close = functools.partial(_policy.close_round, plan, limits=self._options.limits)
        decision = consensus.agree("end", report, close, Decision)
        self._metrics.state = decision.state
        if decision.action != "succeed":
            self._metrics.note_stop(time.monotonic())
        if consensus.is_decider:
            self._carry_out(decision)
        self._end_generation(decision, plan.ranks_of(consensus.index), name)
        if decision.action == "succeed":
            self._finish(consensus, True, "all workers have succeeded")
            return True
        # After the workers, so that it does not drown in the victims' tracebacks.
        self._announce(consensus, decision)
        self._last_result = RunResult(WorkerState.INIT)  # That failure has been dealt with.
        if decision.state.excludes(name):
            consensus.await_readers()
            raise LaunchError(f"node {name} {_EXCLUDED}")
        return False

    def _carry_out(self, decision: Decision) -> None:
        # If this fails and no node is left, the generation is still counted, as lost.
        try_for(_RECORD_SECONDS, lambda: self._record(decision.state), self._is_cut_off)
        for node in decision.fenced:
            evict = functools.partial(self._rdzv.evict, node, first_line(decision.root_cause))
            try_for(_RECORD_SECONDS, evict, self._is_cut_off)  # Or else its lease runs out.

    def _end_generation(self, decision: Decision, ranks: range, name: str) -> None:
        """Stops this node's workers. After a failure the healthy ones are kept, if they can be."""
        is_failure = decision.cause not in ("", "membership")
        seconds = self._options.seconds_after_failure if is_failure else self._shutdown_timeout
        stuck = decision.culprit_ranks if decision.cause in UNRESPONSIVE_KINDS else ()
        goes_on = is_failure and decision.action == "restart" and not decision.state.excludes(name)
        healthy = set(ranks).difference(decision.culprit_ranks) if goes_on else ()
        if goes_on and self._workers and self._workers.links():
            self._workers_store = None  # Nothing else would free a worker that waits there.
        self._stop(signal.SIGTERM, seconds, self._is_cut_off, stuck, healthy)

    def _announce(self, consensus: RoundConsensus, decision: Decision) -> None:
        """Says why a generation has ended, and ends the run if that is the decision."""
        why = "Root cause: " * (decision.cause != "membership") + decision.root_cause
        say(f"generation {decision.state.generation} has ended. {why}")
        if decision.action == "stop":
            self._fail(
                consensus, f"{first_line(decision.root_cause)} Stopping: {decision.consequence}"
            )
        say(decision.consequence)

    def _is_round_over(self) -> bool:
        self._signals.check()
        return self._rdzv.num_nodes_waiting() > 0

    def _is_cut_off(self) -> bool:
        """Whether workers that are being stopped must lose the rest of their time."""
        if self._rdzv.get_backend() != "etcd-v3":
            return False  # The store's host may simply have been the first to stop.
        try:
            self._rdzv.num_nodes_waiting()
        except RendezvousConnectionError:
            return True
        return False

    def _leave_on(self, received: signal.Signals) -> None:
        self._signals.defer()
        say(f"leaving on {received.name}")
        if self._consensus:
            self._consensus.announce_leaving(
                "end", lambda first: NodeReport("left", first), self._is_cut_off
            )
        self._record_leaving()
        self._stop(
            received,
            self._shutdown_timeout,
            lambda: self._signals.received.count(signal.SIGINT) > 1 or self._is_cut_off(),
        )
        if self._consensus:
            self._consensus.await_readers()

    def _fail(self, consensus: RoundConsensus, reason: str) -> NoReturn:
        self._finish(consensus, False, reason)
        raise LaunchError(f"the run has failed: {reason}")

    def _finish(self, consensus: RoundConsensus, succeeded: bool, reason: str) -> None:
        self._signals.defer()
        consensus.await_readers()
        try:
            self._rdzv.finish(succeeded, reason)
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
