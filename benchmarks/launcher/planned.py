"""Trains the FSDP2 example through a plan of faults, and does what a scheduler would.

It starts a node for each that has gone, and powers off one that stays frozen.
"""

import contextlib
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.launcher.job import Cluster, free_port

SMALL_MODEL = ["--layers=1", "--dim=32", "--heads=2", "--seq-len=16"]
# Given the cluster, it gives the launcher's command for a node's number.
Launcher = Callable[[Cluster], Callable[[int], list[str]]]


class Fault(NamedTuple):
    """`faults_rank.py` has the kinds and the phases."""

    kind: str
    rank: int
    step: int
    phase: str = "step"


@dataclass
class Run:
    """What a finished job has left."""

    loss: float  # Of the last step.
    events: list[dict[str, Any]]
    log: str
    nodes: int  # How many it took.
    survivors: list[psutil.Process]  # Which have outlived it.

    def of(self, event: str) -> list[dict[str, Any]]:
        """The events of one kind, in order."""
        return [each for each in self.events if each["event"] == event]

    def causes(self) -> list[str]:
        """What ended each generation, in the launchers' words."""
        pattern = r"torch_npu_run: generation (\d+) has ended\. (?:Root cause: (\w+))?"
        found = {int(at): cause or "membership" for at, cause in re.findall(pattern, self.log)}
        return [found[at] for at in sorted(found)]


def train(
    folder: Path,
    launcher: Launcher,
    options: Sequence[str],
    plan: Sequence[Fault],
    nodes: int,
    power_off_after: float = 40,
    **env: str,
) -> Run:
    """`options` are the example's, and `nodes` includes the spares."""
    with Cluster(folder) as cluster:
        (folder / "plan.json").write_text(json.dumps(plan))
        report, command_of = folder / "report.json", launcher(cluster)
        name = "faults_rank.py" if "--no-recovery" in options else "restartable_rank.py"
        script = [str(Path(__file__).with_name(name)), *options]
        script += [f"--checkpoints={folder}/checkpoints", f"--report={report}"]
        env["LAUNCHER_BENCHMARK_FOLDER"] = str(folder)
        seen_running: dict[int, float] = {}

        def schedule() -> bool:
            alive = [node for node in cluster.nodes if node.poll() is None]
            for node in alive:
                process = psutil.Process(node.pid)
                if process.status() != psutil.STATUS_STOPPED:
                    seen_running[node.pid] = time.monotonic()
                elif report.exists() or time.monotonic() > seen_running[node.pid] + power_off_after:
                    for each in (*process.children(recursive=True), process):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.kill()
                    node.wait(30)
            if "the run has failed" in (log := cluster.log()):
                raise SystemExit(f"{log[-6000:]}\nerror: the run has failed")
            # A new spare's imports would slow the recovery that it has no part in.
            if len(alive) < nodes - _is_recovering(folder) and not report.exists():
                port = {"TORCH_NPU_LAUNCHER_METRICS_PORT": str(free_port())}
                cluster.start_node([*command_of(len(cluster.nodes)), *script], **env, **port)
            time.sleep(0.5)
            return sum(node.returncode == 0 for node in cluster.nodes) >= 2

        cluster.wait_until(schedule, 300 * (len(plan) + 1))
        for node in cluster.nodes:  # A spare that came too late would wait for another run.
            node.terminate()
            node.wait(60)
        survivors = psutil.wait_procs(_processes_of(folder), timeout=15)[1]
        loss = json.loads(report.read_text())["losses"][-1]
        return Run(loss, _events(folder), cluster.log(), len(cluster.nodes), survivors)


def _events(folder: Path) -> list[dict[str, Any]]:
    path = folder / "events"
    return list(map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else []))


def _is_recovering(folder: Path) -> bool:
    """For the first 20 s after a node's loss, unless a step has been done since."""
    faults = sorted(folder.glob("fired-*"), key=lambda each: each.stat().st_mtime)
    if not faults or time.time() - faults[-1].stat().st_mtime > 20:
        return False
    events = _events(folder)
    fault = [each for each in events if each["event"] == "fault"][-1:]
    stepped_in = max((each["begun_at"] for each in events if each["event"] == "step"), default=0)
    return any(each["kind"].startswith("node") and stepped_in < each["time"] for each in fault)


def _processes_of(folder: Path) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("LAUNCHER_BENCHMARK_FOLDER") == str(folder)
    ]
