"""One rank of a job with a planted fault. Started by drills.py."""

import ctypes
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from benchmarks.watchdog.job import START_SECONDS, note, wait_for_all_ranks, wait_until
from torch_npu_watchdog.rank import job

STEP_SECONDS = 0.04
STRAGGLER_STEPS = 20
ELEMENTS = 4096
TIMEOUT_SECONDS = 30
UNWATCHED_TIMEOUT_SECONDS = 3
_FOREVER = 120


@dataclass
class Drill:
    number: int
    backend: str
    kind: str
    variant: str
    nodes: str  # A letter per rank.
    torchrun: bool
    actors: list[int]  # The ranks that misbehave.
    step: int
    waiting: str  # How the others come to wait: in "item", in "synchronize", or in a "chain".


class Rank:
    def __init__(self, drill: Drill) -> None:
        self.drill = drill
        self.pids = wait_for_all_ranks()
        self.device = "npu" if drill.backend == "hccl" else "cpu"
        if self.device == "npu":
            torch.get_device_module("npu").set_device(int(os.environ["LOCAL_RANK"]))
        is_watched = os.environ["TORCH_NPU_WATCHDOG"] != "0"
        self.timeout = timedelta(
            seconds=TIMEOUT_SECONDS if is_watched else UNWATCHED_TIMEOUT_SECONDS
        )
        dist.init_process_group(drill.backend, timeout=self.timeout)
        # A node that goes before the monitors have met cannot be told from a firewall.
        if is_watched and drill.variant.endswith("_node"):
            wait_until(lambda: job.current().is_connected, START_SECONDS)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # In a chain of pairs, most ranks wait for a victim of the fault, not for its culprit.
        pairs = [[rank, rank + 1] for rank in range(self.size - 1) if drill.waiting == "chain"]
        groups = [dist.new_group(pair, timeout=self.timeout) for pair in pairs]
        self.chain = [group for pair, group in zip(pairs, groups, strict=True) if self.rank in pair]

    def train(self) -> None:
        drill = self.drill
        is_actor = self.rank in drill.actors
        for step in range(drill.step + 4 * STRAGGLER_STEPS):
            time.sleep(STEP_SECONDS)
            data = torch.ones(ELEMENTS, device=self.device)
            if is_actor and drill.kind == "straggler":
                if step == drill.step:
                    note("fault")
                if step == drill.step + STRAGGLER_STEPS:
                    note("limit")
                time.sleep(STEP_SECONDS if step >= drill.step else 0)
            elif is_actor and step == drill.step:
                note("fault")
                self.misbehave(data)
            if drill.variant == "new_group" and step == drill.step:
                dist.new_group(timeout=self.timeout)
            self.communicate(data)

    def communicate(self, data: torch.Tensor) -> None:
        for group in self.chain:
            dist.all_reduce(data, group=group)
        if self.drill.variant == "root":
            dist.broadcast(data, 0)
        if self.drill.waiting == "synchronize":
            dist.all_reduce(data, async_op=True).wait()
            torch.get_device_module(self.device).synchronize()
        else:
            dist.all_reduce(data)
            data.sum().item()

    def misbehave(self, data: torch.Tensor) -> None:
        match self.drill.variant:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "exception":
                raise ValueError("a bad sample")
            case "exit":
                sys.exit(0)
            case "operation":
                dist.broadcast(data, 0)
            case "count":
                dist.all_reduce(data[:-1])
            case "dtype":
                dist.all_reduce(data.int())
            case "reduction":
                dist.all_reduce(data, dist.ReduceOp.MAX)
            case "root":
                dist.broadcast(data, 1)
            case "sleep" | "new_group":
                time.sleep(_FOREVER)
            case "gil":
                ctypes.PyDLL(None).sleep(_FOREVER)
            case "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "stop_node":
                self.signal_node(signal.SIGSTOP)
            case "kill_node":
                self.signal_node(signal.SIGKILL)
            case "recv" | "send":
                actors = self.drill.actors
                peer = actors[(actors.index(self.rank) + 1) % len(actors)]
                (dist.recv if self.drill.variant == "recv" else dist.send)(data, peer)
            case "nan":
                data[ELEMENTS // 3] = torch.nan

    def signal_node(self, number: signal.Signals) -> None:
        if self.rank != self.drill.actors[0]:
            time.sleep(_FOREVER)  # One rank signals them all, at one time.
        ranks = [psutil.Process(self.pids[rank]) for rank in reversed(self.drill.actors)]
        agent = [psutil.Process(os.getppid())] if self.drill.torchrun else []
        monitors = [child for rank in ranks for child in rank.children()]
        for process in (*monitors, *agent, *ranks):
            process.send_signal(number)


def main() -> None:
    rank = Rank(Drill(**json.loads(sys.argv[1])))
    try:
        rank.train()
    except RuntimeError as error:
        note("error", text=str(error), type=type(error).__name__)
        raise
    note("finished")


if __name__ == "__main__":
    main()
