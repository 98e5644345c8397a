"""Trains with FSDP2 through faults, each of which strikes once. Arguments: KIND:RANK:STEP, uce."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint
from torch_npu.distributed.recovery import restartable

sys.path.append(os.path.dirname(__file__))
from idle_worker import FOLDER, note, stall_until_killed

STEPS = 8
RANK = int(os.environ["RANK"])
compilations = []


def count_compilation(graph, inputs):
    compilations.append(graph)
    return graph


@torch.compile(backend=count_compilation)
def error_of(outputs, inputs):
    return (outputs - inputs).square().mean()


def strike(step):
    """Step 0 is before the group is made, and is spared in generation 0."""
    for fault in (each for each in sys.argv[1:] if each != "uce"):
        kind, rank, at = fault.split(":")
        if kind == "stall" and int(at) == step and not (FOLDER / fault).exists():
            dist.barrier()
            dist.group.WORLD.set_timeout(timedelta(seconds=6))
        if kind in ("bug", "mismatch"):  # So that each rank gets to its error, however late.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if (int(rank), int(at)) != (RANK, step) or (FOLDER / fault).exists():
            continue
        if step == 0 and os.environ["TORCH_NPU_GENERATION"] == "0":
            continue
        if kind == "pause":
            while not (FOLDER / "finish").exists():
                time.sleep(0.05)
            continue
        if kind == "bug":
            raise ValueError("a bug in the script")
        if kind == "mismatch":
            dist.broadcast(torch.ones(1, device="npu"), 0)
            continue
        (FOLDER / fault).touch()
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        note("waiting")
        stall_until_killed()


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = fully_shard(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)

    def step(self, step):
        generator = torch.Generator().manual_seed(100 * step + RANK)
        inputs = torch.randn(4, 8, generator=generator).npu()
        loss = error_of(self.model(inputs), inputs)
        loss.backward()
        torch.optim.SGD(self.model.parameters(), lr=0.5).step()
        self.model.zero_grad()
        return loss.item()


@restartable
def train():
    assert "TORCH_NPU_LAUNCHER_SOCKET" not in os.environ
    strike(0)
    if "uce" in sys.argv and (RANK, os.environ["TORCH_NPU_GENERATION"]) == (1, "0"):
        if os.environ["TORCH_NPU_DRIVER"] == "cann":
            os.environ["CANN_DOUBLE_INJECT"] = "task:aclnnTanh=507053@4"
        else:
            os.environ["TORCH_NPU_FAULTS"] = "uce:device=1,after=150"
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    held = torch.npu.memory_allocated()
    dist.init_process_group("hccl")
    training, path = Training(), os.environ.get("CHECKPOINTS")
    with MemoryCheckpoint(path and CheckpointFolder(path), every=path and 3) as memory:
        done = 0 if memory.latest() is None else memory.load({"training": training})
        note("working", done=done, held=held)
        for step in range(done + 1, STEPS + 1):
            strike(step)
            loss = training.step(step)
            memory.save({"training": training}, step)
    note("finished", loss=loss, compilations=len(compilations))
    dist.destroy_process_group()


train()
