"""One rank of a job with a planted fault. Started by watchdog_drills.py."""

import ctypes
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from watchdog_job import meet, note

STEP_SECONDS = 0.04
STRAGGLER_STEPS = 20
ELEMENTS = 4096
TIMEOUT_SECONDS = {"hccl": 30, "gloo": 3}
_FOREVER = 120


@dataclass
class Drill:
    number: int
    kind: str
    variant: str
    nodes: str  # A letter per rank.
    torchrun: bool
    actors: list[int]  # The ranks that misbehave.
    step: int
    waiting: str  # How the others come to wait: in "item", in "synchronize", or in a "chain".


class Rank:
    def __init__(self, drill: Drill, backend: str) -> None:
        self.drill = drill
        self.pids = meet()
        self.device = "npu" if backend == "hccl" else "cpu"
        if self.device == "npu":
            torch.get_device_module("npu").set_device(int(os.environ["LOCAL_RANK"]))
        self.timeout = timedelta(seconds=TIMEOUT_SECONDS[backend])
        dist.init_process_group(backend, timeout=self.timeout)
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
            case "vanish":
                self.stop_node()
            case "recv" | "send":
                actors = self.drill.actors
                peer = actors[(actors.index(self.rank) + 1) % len(actors)]
                (dist.recv if self.drill.variant == "recv" else dist.send)(data, peer)
            case "nan":
                data[ELEMENTS // 3] = torch.nan

    def stop_node(self) -> None:
        pids = [self.pids[rank] for rank in self.drill.actors if rank != self.rank]
        agent = [os.getppid()] if self.drill.torchrun else []
        if self.rank != self.drill.actors[0]:
            time.sleep(_FOREVER)  # One rank stops them all, at one time.
        for pid in (*agent, *pids, os.getpid()):
            os.kill(pid, signal.SIGSTOP)


def main() -> None:
    rank = Rank(Drill(**json.loads(sys.argv[1])), sys.argv[2])
    try:
        rank.train()
    except RuntimeError as error:
        note("error", text=str(error), type=type(error).__name__)
        raise
    note("finished")


if __name__ == "__main__":
    main()
