"""One rank of a healthy but awkward job. Started by soak.py."""

import ctypes
import itertools
import os
import random
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.watchdog.job import note, wait_for_all_ranks
from torch_npu.distributed import watchdog

RANKS = 8
STAGES = 4
TIMEOUT_SECONDS = 45
CHECKPOINT_SECONDS = 14
SLOW_STAGE_SECONDS = 7
STEPS = 60


class Trainer:
    """Two pipelines of four stages, whose like stages are data parallel."""

    def __init__(self, seed: int, device: str) -> None:
        self.rank = dist.get_rank()
        self.stage = self.rank % STAGES
        self.random = random.Random(seed)  # Equal on all ranks.
        self.weights = torch.full((256, 256), 1 / 256, device=device)
        groups = [dist.new_group(list(range(stage, RANKS, STAGES))) for stage in range(STAGES)]
        self.replicas = groups[self.stage]

    def compute(self) -> torch.Tensor:
        x = self.weights
        for _ in range(8):
            x = x @ self.weights
        return x

    def data_parallel(self) -> None:
        for _ in range(STEPS):
            gradient = self.compute()
            dist.all_reduce(gradient)
            gradient.sum().item()

    def pipeline(self) -> None:
        """Stages idle while the pipeline fills and drains, and the first always finishes last."""
        slow_stage = self.random.randrange(STAGES)
        for step in range(STEPS // 2):
            if step == 0 and self.stage == slow_stage:
                note("sleep")
                time.sleep(SLOW_STAGE_SECONDS)  # As if it compiled its part.
            for direction in (1, -1):
                if 0 <= self.stage - direction < STAGES:
                    dist.recv(torch.empty_like(self.weights), self.rank - direction)
                output = self.compute()
                if 0 <= self.stage + direction < STAGES:
                    dist.send(output, self.rank + direction)
            dist.all_reduce(output, group=self.replicas)
            dist.all_reduce(output)
            output.sum().item()

    def checkpoint(self) -> None:
        """One rank writes, perhaps without letting go of the GIL, past the stall limit."""
        writer = self.random.choice([0, self.random.randrange(RANKS)])
        sleep = time.sleep if self.random.random() < 0.5 else ctypes.PyDLL(None).sleep
        # A receive that is posted long before anyone sends or waits.
        early = dist.irecv(torch.empty_like(self.weights), (self.rank - 1) % RANKS)
        if self.rank == writer:
            note("sleep")
            sleep(CHECKPOINT_SECONDS)
        dist.barrier()
        dist.send(self.weights, (self.rank + 1) % RANKS)
        assert early is not None
        early.wait()

    def finish(self) -> None:
        """One pipeline leaves, with or without saying so, while the other goes on."""
        first_to_stay = self.random.choice([0, STAGES])
        stayers = list(range(first_to_stay, first_to_stay + STAGES))
        group = dist.new_group(stayers)
        dist.barrier()
        if self.rank in stayers:
            for _ in range(STEPS):
                time.sleep(0.1)
                dist.all_reduce(self.compute(), group=group)
        time.sleep(self.stage)
        torch.get_device_module(self.weights.device).synchronize()
        if self.rank % 2:
            dist.destroy_process_group()


def main(backend: str, seed: int, seconds: float) -> None:
    wait_for_all_ranks()
    device = "npu" if backend == "hccl" else "cpu"
    if device == "npu":
        torch.get_device_module("npu").set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=TIMEOUT_SECONDS))
    watchdog.on_incident(lambda incident: note("incident", **incident | {"evidence": None}))
    trainer = Trainer(seed, device)
    end = time.monotonic() + seconds
    for phase in itertools.cycle([trainer.data_parallel, trainer.pipeline, trainer.checkpoint]):
        note("phase", name=phase.__name__)
        phase()
        is_over = torch.tensor([time.monotonic() >= end], device=device)
        dist.broadcast(is_over, 0)
        if is_over.item():
            break
    trainer.finish()
    note("finished")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
