"""PyTorch's agent, with our way to start, watch and stop one node's workers."""

import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from string import Template
from typing import Any

from torch.distributed.elastic import events
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.events.api import EventSource
from torch.distributed.elastic.utils.api import macros
from torch.distributed.launcher.api import LaunchConfig

from torch_npu_launcher.agent._incidents import STUCK_KINDS, IncidentReader
from torch_npu_launcher.agent._metrics import LauncherMetrics
from torch_npu_launcher.rendezvous._consensus import RoundConsensus
from torch_npu_launcher.state._policy import NodeReport, RoundPlan, RunState
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._waiting import POLL_SECONDS, SignalHandler, Stopwatch
from torch_npu_launcher.workers._context import StandbyPool, WorkerContext, describe
from torch_npu_launcher.workers._process_tree import ProcessTree

_VERDICT_SECONDS = 2.5  # The watchdog's longest wait for votes, and a little.
_STANDBY_DELAY_SECONDS = 5  # The workers' own start comes first.


class LocalAgent(LocalElasticAgent):
    """The part of the agent that deals with this node's workers."""

    def __init__(
        self,
        spec: WorkerSpec,
        config: LaunchConfig,
        tree: ProcessTree,
        signals: SignalHandler,
        warm: bool,
    ) -> None:
        assert config.logs_specs is not None and config.shutdown_timeout is not None
        super().__init__(
            spec,
            config.logs_specs,
            log_line_prefix_template=config.log_line_prefix_template,
            shutdown_timeout=config.shutdown_timeout,
        )
        self._tree, self._signals = tree, signals
        self._standbys = StandbyPool(tree, spec, warm)
        self._workers: WorkerContext | None = None
        self._started_for = RunState("")
        self._secret = ""
        self._last_result = RunResult(WorkerState.INIT)

    def _launch(self, plan: RoundPlan, index: int, secret: str) -> None:
        """Takes the ranks from `plan`. PyTorch's own exchange cannot notice a lost node."""
        group: Any = self._worker_group
        role = plan.nodes[index].role
        alike = [node.workers * (node.role == role) for node in plan.nodes]
        world_size = sum(node.workers for node in plan.nodes)
        group.workers = [
            Worker(local_rank, rank, sum(alike[:index]) + local_rank, world_size, sum(alike))
            for local_rank, rank in enumerate(plan.ranks_of(index))
        ]
        group.group_rank, group.group_world_size = index, len(plan.nodes)
        group.master_addr, group.master_port = plan.store_host, plan.store_port
        self._started_for, self._secret = plan.state, secret
        self._remaining_restarts = group.spec.max_restarts - plan.state.failures
        for local_rank, pid in self._start_workers(group).items():
            worker = group.workers[local_rank]
            worker.id = pid
            event = self._construct_event("START", EventSource.WORKER, worker)
            events.record(event, group.spec.event_log_handler)
        group.state = WorkerState.HEALTHY

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        spec, workers = worker_group.spec, worker_group.workers
        envs = {worker.local_rank: self._environment(worker) for worker in workers}
        self._setup_local_watchdog(envs)
        self._setup_healthcheck()
        self._pcontext = self._workers = WorkerContext(
            self._tree,
            self._standbys,
            self._signals,
            spec,
            args={rank: tuple(macros.substitute(list(spec.args), str(rank))) for rank in envs},
            envs=envs,
            logs_specs=self._logs_specs,
            log_line_prefixes=self._log_line_prefixes(),
        )
        # Only now, since the count names the log folder, which a change of nodes must not reuse.
        for env in envs.values():
            env["TORCHELASTIC_RESTART_COUNT"] = str(self._started_for.failures)
        self._workers.start()
        return self._workers.pids()

    def _environment(self, worker: Worker) -> dict[str, str]:
        group, state = self._worker_group, self._started_for
        env: dict[str, Any] = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_WORLD_SIZE": len(group.workers),
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_NAME": group.spec.role,
            "ROLE_RANK": worker.role_rank,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RUN_ID": state.run_id,
            "TORCHELASTIC_RESTART_COUNT": state.generation,
            "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
            "TORCH_NPU_GENERATION": state.generation,
            _secret.VARIABLE: self._secret,
        }
        self._set_local_rank_env(env, worker.local_rank, group.spec)
        if group.spec.virtual_local_rank:
            env["ASCEND_RT_VISIBLE_DEVICES"] = device_of(worker.local_rank)
        return {name: str(value) for name, value in env.items()}

    def _log_line_prefixes(self) -> dict[int, str] | None:
        if not self._log_line_prefix_template:
            return None
        return {
            worker.local_rank: Template(self._log_line_prefix_template).safe_substitute(
                role_name=self._worker_group.spec.role,
                rank=worker.global_rank,
                local_rank=worker.local_rank,
                hostname=socket.gethostname(),
            )
            for worker in self._worker_group.workers
        }

    def _watch(
        self,
        consensus: RoundConsensus,
        incidents: IncidentReader,
        metrics: LauncherMetrics,
        name: str,
    ) -> NodeReport:
        """Returns when this node's part of the attempt has ended, with the workers left alone."""
        group, running_for = self._worker_group, Stopwatch()
        while True:
            self._last_result = result = self._monitor_workers(group)
            if result.state == WorkerState.SUCCEEDED:
                return NodeReport("succeeded")
            verdict = incidents.fatal()
            has_failed = result.state != WorkerState.HEALTHY or bool(
                verdict and verdict.kind in STUCK_KINDS
            )
            if has_failed or consensus.is_over():
                break
            if running_for.read() > _STANDBY_DELAY_SECONDS:
                self._standbys.prepare()
            self._pause(min(group.spec.monitor_interval, 1))  # Being cut off cannot wait.

        metrics.note_stop(incidents.first_warned_at())
        is_first = consensus.end_round()
        waited = Stopwatch()
        while self._workers and self._workers.running() and not incidents.fatal():
            if waited.read() > _VERDICT_SECONDS or (is_first and not has_failed):
                break
            self._pause(POLL_SECONDS)
            consensus.is_over()
        incidents.look()
        self._last_result = result = self._monitor_workers(group)
        if result.state == WorkerState.SUCCEEDED:
            return NodeReport("succeeded")
        failures = [describe(rank, name, failure) for rank, failure in result.failures.items()]
        status = "failed" if has_failed or failures else "interrupted"
        return NodeReport(status, is_first, failures[0] if failures else "", incidents.fatal())

    def _stop(
        self,
        death_sig: signal.Signals,
        seconds: int,
        must_hurry: Callable[[], bool] = lambda: False,
        unresponsive: Collection[int] = (),
    ) -> None:
        """Ends the workers and all that descends from them. `unresponsive` are global ranks."""
        if self._workers:
            workers = self._worker_group.workers
            self._workers.unresponsive = [
                w.local_rank for w in workers if w.global_rank in unresponsive
            ]
            self._workers.must_hurry = must_hurry
        self._shutdown(death_sig, seconds)
        self._pcontext = self._workers = None

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        self._signals.check()
        self._tree.reap()


def device_of(local_rank: int) -> str:
    """The physical id of a worker's device. Raises ValueError if too few are visible."""
    if not (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip()):
        return str(local_rank)
    if local_rank >= len(ids := visible.split(",")):
        raise ValueError(f"ASCEND_RT_VISIBLE_DEVICES={visible} has no device for rank {local_rank}")
    return ids[local_rank].strip()
