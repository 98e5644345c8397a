"""Tests every node's devices, then the links between nodes. Child processes hold the devices."""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_npu_launcher.preflight import _pairing
from torch_npu_launcher.preflight._pairing import Link
from torch_npu_launcher.rendezvous._consensus import RoundConsensus
from torch_npu_launcher.state._policy import RoundPlan
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._console import say
from torch_npu_launcher.util._waiting import POLL_SECONDS, Stopwatch
from torch_npu_launcher.workers._process_tree import ProcessTree

DURATION_VARIABLE = "TORCH_NPU_PREFLIGHT_SEC"
LINK_SECONDS = 60
_DEVICE_TEST_SECONDS = 900  # `torch-npu preflight` has deadlines of its own.


class RoundOverError(Exception):
    """The nodes have changed during the tests."""


@dataclass(frozen=True)
class Findings:
    """The same on all nodes."""

    faulty: dict[str, str]  # The reasons, by node.
    suspects: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Result:
    problem: str = ""
    bytes_per_second: float = 0.0
    devices: int = 0


@dataclass(frozen=True)
class _Results:
    by_node: list[_Result]  # Empty if a node is missing.


class Preflight:
    """This node's part in the tests. It remembers whether its devices have passed."""

    def __init__(self, tree: ProcessTree, workers: int, seconds: float | None) -> None:
        self._tree = tree
        self._workers = workers
        self._devices = _physical_devices()[:workers]
        self._duration = seconds
        self._devices_passed_at = -1  # The number of hardware incidents at the time.

    def run(self, consensus: RoundConsensus, plan: RoundPlan, secret: str) -> Findings:
        """All nodes of the round call this. Raises RoundOverError if they change meanwhile."""
        names = [node.name for node in plan.nodes]
        problem = ""
        if self._devices_passed_at != plan.state.hardware_incidents:
            say(f"preflight: testing the devices of node {names[consensus.index]}")
            if not (problem := self._test_devices(consensus)):
                self._devices_passed_at = plan.state.hardware_incidents
        nodes = _share(consensus, "devices", _Result(problem, devices=len(self._devices)))
        if faulty := {names[at]: node.problem for at, node in enumerate(nodes) if node.problem}:
            return Findings(faulty)

        links: list[Link] = []
        while pairs := _pairing.next_pairs(consensus.size, links):
            topic, mine = f"links-{len(links)}", _Result()
            for pair in (pair for pair in pairs if consensus.index in pair):
                devices = min(nodes[at].devices for at in pair)
                place = plan.store_host, plan.store_port, f"preflight/{topic}/{pair[0]}"
                mine = self._test_link(
                    consensus, secret, *place, pair.index(consensus.index), devices
                )
            ends = _share(consensus, topic, mine)
            links += [_link(pair, ends) for pair in pairs]
        culprits, suspects = _pairing.judge(names, links, plan.state.suspects)
        return Findings({names[at]: reason for at, reason in culprits.items()}, suspects)

    def _test_devices(self, consensus: RoundConsensus) -> str:
        if 0 < len(self._devices) < self._workers:  # With none, the command says why.
            return f"it has devices for only {len(self._devices)} of its {self._workers} workers"
        command = ["torch_npu.cli", "preflight", "--json"]
        command += [f"--devices={','.join(self._devices)}"] if self._devices else []
        command += [f"--duration={self._duration}"] if self._duration is not None else []
        report, error = self._run(consensus, command, _DEVICE_TEST_SECONDS + (self._duration or 0))
        verdict, summary = report.get("verdict"), str(report.get("summary"))[:2000]
        if verdict == "incomplete" and self._devices:
            say(f"warning: the preflight is incomplete, and the job starts anyway: {summary}")
        elif verdict != "healthy":
            return summary if verdict else f"the preflight could not run: {error}"
        return ""

    def _test_link(self, consensus: RoundConsensus, secret: str, *arguments: object) -> _Result:
        command = ["torch_npu_launcher.preflight._link_probe", *map(str, arguments)]
        limit = LINK_SECONDS * (2 + len(self._devices))
        report, error = self._run(consensus, command, limit, **{_secret.VARIABLE: secret})
        if "bytes_per_second" in report:
            return _Result(bytes_per_second=report["bytes_per_second"])
        return _Result(error)

    def _run(
        self, consensus: RoundConsensus, module: list[str], limit: float, **variables: str
    ) -> tuple[dict[str, Any], str]:
        """What the module prints as JSON, and otherwise why it did not."""
        # A test that fails is no incident of the job.
        env = {**os.environ, "TORCH_NPU_WATCHDOG": "0", **variables}
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            child = self._tree.start(
                [sys.executable, "-m", *module], env, stdout=stdout, stderr=stderr
            )
            clock = Stopwatch()
            try:
                while child.poll() is None:
                    if consensus.is_over():
                        raise RoundOverError
                    if clock.read() > limit:
                        return {}, f"no result within {limit:.0f} s"
                    time.sleep(POLL_SECONDS)
            finally:
                self._tree.kill_all(gently=False)
            stdout.seek(0)
            stderr.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (stdout, stderr))
        try:
            # The vendor's libraries may log to stdout before and after.
            start = f"\n{output}".index("\n{")
            return json.JSONDecoder().raw_decode(output, start)[0], ""
        except ValueError:
            return {}, errors.strip().rpartition("\n")[2][:2000] or f"status {child.returncode}"


def _share(consensus: RoundConsensus, topic: str, mine: _Result) -> list[_Result]:
    def collect(results: list[_Result | None]) -> _Results:
        return _Results([] if None in results else [each for each in results if each])

    if by_node := consensus.agree(topic, mine, collect, _Results).by_node:
        return by_node
    raise RoundOverError


def _link(pair: tuple[int, int], ends: Sequence[_Result]) -> Link:
    problems = dict.fromkeys(ends[at].problem for at in pair if ends[at].problem)
    rate = min(ends[at].bytes_per_second for at in pair)
    return Link(list(pair), rate, "fails: " + "; ".join(problems) if problems else "")


def _physical_devices() -> list[str]:
    count = torch.npu.device_count() if hasattr(torch, "npu") else 0
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip()
    ids = visible.split(",") if visible else map(str, range(count))
    return [each.strip() for each in ids][:count]


def duration() -> float | None:
    """For the tests of the devices. None leaves it to `torch-npu preflight`."""
    if not (setting := os.environ.get(DURATION_VARIABLE, "").strip()):
        return None
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{DURATION_VARIABLE}={setting!r} is not a number of seconds")
    return seconds
