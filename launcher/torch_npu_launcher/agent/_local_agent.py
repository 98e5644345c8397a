"""PyTorch's agent, with our way to start, watch and stop one node's workers."""

import os
import signal
import socket
import time
import uuid
from collections.abc import Callable, Collection
from string import Template
from typing import Any, cast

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

from torch_npu.distributed import _keeper, _launcher_link
from torch_npu_launcher.agent._incidents import STUCK_KINDS, IncidentReader
from torch_npu_launcher.agent._metrics import LauncherMetrics
from torch_npu_launcher.rendezvous._backends import Rendezvous
from torch_npu_launcher.rendezvous._consensus import RoundConsensus
from torch_npu_launcher.state._policy import NodeReport, RoundPlan, RunState, Verdict
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._waiting import POLL_SECONDS, SignalHandler, Stopwatch
from torch_npu_launcher.workers._context import StandbyPool, WorkerContext, describe
from torch_npu_launcher.workers._process_tree import ProcessTree
from torch_npu_launcher.workers._survivors import Survivors
from torch_npu_watchdog import local_sockets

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
        self._survivors = Survivors(tree)
        self._rdzv = cast(Rendezvous, spec.rdzv_handler)
        self._keeper, self._keeper_address = _keeper.Keeper(), f"torch_npu-keeper-{uuid.uuid4()}"
        self._keeper.serve(local_sockets.listen(self._keeper_address))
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
            self._survivors,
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
            _keeper.VARIABLE: self._keeper_address,
        }
        if group.spec.max_restarts > 0:
            env[_launcher_link.VARIABLE] = self._survivors.links.address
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
        plan: RoundPlan,
        incidents: IncidentReader,
        metrics: LauncherMetrics,
    ) -> NodeReport:
        """Returns when this node's part of the attempt has ended, with the workers left alone."""
        group, workers, running_for = self._worker_group, self._workers, Stopwatch()
        assert workers is not None
        while True:
            self._last_result = result = self._monitor_workers(group)
            if result.state == WorkerState.SUCCEEDED:
                return NodeReport("succeeded")
            verdict, lost = incidents.fatal(), self._lost_node(consensus, plan, incidents)
            is_stuck = verdict and verdict.kind in STUCK_KINDS
            has_failed = result.state != WorkerState.HEALTHY or bool(
                is_stuck or lost or workers.raised()
            )
            if has_failed or consensus.is_over():
                break
            if running_for.read() > _STANDBY_DELAY_SECONDS:
                self._standbys.prepare()
            self._pause(min(group.spec.monitor_interval, 1))  # Being cut off cannot wait.

        metrics.note_stop(incidents.first_warned_at())
        is_first = consensus.end_round()
        waited = Stopwatch()
        while workers.running().keys() - workers.raised().keys():
            lost = lost or self._lost_node(consensus, plan, incidents)
            if lost or incidents.fatal():
                break
            if waited.read() > _VERDICT_SECONDS or (is_first and not has_failed):
                break
            self._pause(POLL_SECONDS)
            consensus.is_over()
        incidents.look()
        self._last_result = result = self._monitor_workers(group)
        if result.state == WorkerState.SUCCEEDED:
            return NodeReport("succeeded")
        name, first = plan.nodes[consensus.index].name, plan.ranks_of(consensus.index)[0]
        failures = [describe(rank, name, failure) for rank, failure in result.failures.items()]
        failures += [
            f"rank {first + local_rank} (node {name}) raised {error}"
            for local_rank, error in workers.raised().items()
        ]
        status = "failed" if has_failed or failures or lost else "interrupted"
        verdict = incidents.fatal() or lost
        return NodeReport(status, is_first, failures[0] if failures else "", verdict)

    def _lost_node(
        self, consensus: RoundConsensus, plan: RoundPlan, incidents: IncidentReader
    ) -> Verdict | None:
        """The watchdog's word on a whole node, if that node's launcher is silent too.

        The node may yet come back, so a warning is enough only if a restart costs next to nothing.
        """
        is_cheap = self._remaining_restarts > 0 and self._keeper.users and self._rdzv.has_spare()
        verdict = incidents.fatal() or (incidents.unreachable if is_cheap else None)
        nodes = plan.nodes_gone(verdict) if verdict else []
        return verdict if list(filter(consensus.is_silent, nodes)) else None

    def _stop(
        self,
        death_sig: signal.Signals,
        seconds: int,
        must_hurry: Callable[[], bool] = lambda: False,
        unresponsive: Collection[int] = (),
        wanted: Collection[int] = (),
    ) -> None:
        """Ends the workers and all that descends from them, but for the `wanted` that unwind.

        Both collections hold global ranks.
        """
        if self._workers:
            local = {each.global_rank: each.local_rank for each in self._worker_group.workers}
            self._workers.unresponsive = [local[rank] for rank in unresponsive if rank in local]
            self._workers.wanted = [local[rank] for rank in wanted]
            self._workers.must_hurry = must_hurry
            self._workers.saving = self._keeper.users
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
