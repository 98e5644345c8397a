"""Launchers as threads: the real agent, rendezvous and consensus, with made-up workers."""

import contextlib
import itertools
import os
import secrets
import signal
import threading
import time
from collections import Counter
from types import SimpleNamespace
from typing import Any, cast

import requests
from prometheus_client.parser import text_string_to_metric_families
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError, RendezvousParameters

from torch_npu_launcher.agent._agent import Agent, Options
from torch_npu_launcher.agent._metrics import LauncherMetrics
from torch_npu_launcher.etcd._handler import EtcdHandler
from torch_npu_launcher.rendezvous._consensus import RoundConsensus
from torch_npu_launcher.state._policy import Limits, NodeReport, RoundPlan, RunState, Verdict
from torch_npu_launcher.util._waiting import SignalHandler

WORKERS = 8
LOOK_SECONDS = 0.5  # As --monitor-interval.
_numbers = itertools.count()
_COUNTERS = {
    "grpc_server_started_total": "requests",
    "etcd_debugging_mvcc_events_total": "events",
    "etcd_debugging_mvcc_put_total": "writes",
    "etcd_mvcc_db_total_size_in_use_in_bytes": "bytes",
}


def etcd_counters(endpoint: str) -> Counter[str]:
    """By etcd's own count: its requests, watch events, written keys and bytes in use."""
    with requests.Session() as session:
        session.trust_env = False
        page = session.get(f"http://{endpoint}/metrics", timeout=60).text
    lines = [line for line in page.splitlines() if line.startswith(tuple(_COUNTERS))]
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            counts[_COUNTERS[sample.name]] += int(sample.value)
    return counts


class Launcher(Agent):
    """Replaces only what would start, watch or stop a process."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self.handler = EtcdHandler(parameters)
        self._rdzv = cast(Any, self.handler)
        self._options = Options(Limits(max_restarts=1000), False, None, False, 0)
        self._signals = SignalHandler([])
        self._name, self._id = f"node-{os.getpid()}-{next(_numbers)}", secrets.token_hex(8)
        self._metrics = LauncherMetrics(RunState(parameters.run_id), -1)
        spec = SimpleNamespace(role="default", local_world_size=WORKERS)
        self._worker_group = cast(Any, SimpleNamespace(spec=spec))
        self._survivors = cast(Any, True)
        self._preflight = self._consensus = self._workers = self._workers_store = None
        self._passed_at, self._shutdown_timeout = -1, 0
        self._last_result = RunResult(WorkerState.INIT)
        self._woken = threading.Event()
        self._fate: tuple[str, int] = "", -1
        self._is_working = False
        self.index = -1
        self.started: dict[int, float] = {}  # By generation.
        self.stops = 0
        self.error: Exception | None = None
        self.thread = threading.Thread(target=self._live, daemon=True)

    @property
    def history(self) -> RunState:
        """The run's restarts and blames, as this launcher knows them."""
        return self._metrics.state

    def tell(self, fate: str, index: int) -> None:
        """What befalls this generation: "worker" or "node" fails at `index`, or "success"."""
        if self._is_working:
            self._fate = fate, index
            self._woken.set()

    def record_duration(self, state: str) -> Any:
        return contextlib.nullcontext()

    def _live(self) -> None:
        try:
            self._invoke_run()
        except Exception as error:
            self.error = error

    def _launch(self, plan: RoundPlan, index: int, secret: str) -> None:
        self._fate, self.index, self._is_working = ("", -1), index, True
        self.started[plan.state.generation] = time.monotonic()

    def _watch(self, consensus: RoundConsensus, *unused: Any) -> NodeReport:
        while True:
            self._woken.clear()
            fate, index = self._fate
            if fate == "success":
                return NodeReport("succeeded")
            if (fate, index) == ("worker", self.index):
                return NodeReport("failed", consensus.end_round(), "a worker was killed")
            if (fate, index) == ("node", self.index):
                self._vanish(consensus)
            if fate == "node" and consensus.is_silent(index):
                ranks = list(range(WORKERS * index, WORKERS * (index + 1)))
                verdict = Verdict("unreachable", ranks, f"unreachable: node {index}")
                return NodeReport("failed", consensus.end_round(), verdict=verdict)
            if consensus.is_over():
                return NodeReport("interrupted", consensus.end_round())
            self._woken.wait(LOOK_SECONDS)

    def _vanish(self, consensus: RoundConsensus) -> None:
        """Falls silent for good, and leaves its lease to run out."""
        self._is_working = False
        consensus.close()
        assert self.handler._membership is not None
        self.handler._membership._fail(ConnectionError("this node is lost"))
        self.handler._left = True
        self._metrics.state = RunState("")
        raise ConnectionError("this node is lost")

    def _stop(self, death_sig: signal.Signals, *unused: Any) -> None:
        self.stops += self._is_working
        self._is_working = False


class Launchers:
    """`count` launchers of a run that needs `nodes`. Any beyond that are spares."""

    def __init__(self, endpoint: str, run_id: str, nodes: int, count: int, **options: Any) -> None:
        parameters = RendezvousParameters(
            "etcd-v3", endpoint, run_id, nodes, nodes, "127.0.0.1", **options
        )
        self.all = [Launcher(parameters) for _ in range(count)]
        for launcher in self.all:
            launcher.thread.start()

    def tell(self, fate: str, index: int = -1) -> None:
        """See `Launcher.tell`."""
        for launcher in self.all:
            launcher.tell(fate, index)

    def starts(self, generation: int) -> list[float]:
        """When each launcher that has done so started that generation's workers."""
        return [each.started[generation] for each in self.all if generation in each.started]

    def stops(self) -> int:
        """How often a launcher has stopped its workers."""
        return sum(each.stops for each in self.all)

    def blames(self) -> set[tuple[int, int]]:
        """The numbers of failures and of blames that the launchers without an error know of."""
        known = (each.history for each in self.all if each.started and not each.error)
        return {(history.failures, sum(history.blames.values())) for history in known}

    def errors(self) -> list[str]:
        """What has ended launchers, apart from a spare's learning that the run has finished."""
        errors = (each.error for each in self.all)
        return [str(e) for e in errors if e and not isinstance(e, RendezvousGracefulExitError)]

    def running(self) -> int:
        """How many launchers have not ended."""
        return sum(each.thread.is_alive() for each in self.all)
