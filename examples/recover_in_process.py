"""Survive an uncorrectable memory error without restarting any process.

    torchrun --nproc_per_node=4 examples/recover_in_process.py
    export TORCH_NPU_FAULTS=uce:device=1,after=500
    torchrun --nproc_per_node=4 examples/recover_in_process.py

Both runs end at the same loss. In the second, device 1 loses a page of memory in the middle of a
step. The watchdog raises that on every rank, and they all go back to a copy in host memory.
"""

import argparse
import collections
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_npu

WIDTH = 64
BATCH_SIZE = 32
RECOVERABLE = ("UCE ERROR", "HBM MULTI BIT ECC ERROR")
OUTSIDE_THE_POOL = 1
MOST_RECOVERIES = 3


class Snapshots:
    """This rank's state after the last two steps, in host memory. No rank is further behind."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.kept: collections.deque[tuple[int, list[Tensor]]] = collections.deque(maxlen=2)

    def tensors(self) -> list[Tensor]:
        """This rank's shards of the parameters and of the optimizer's state."""
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        tensors = [each.detach() for each in (*self.model.parameters(), *moments)]
        return [each.to_local() if isinstance(each, DTensor) else each for each in tensors]

    def save(self, step: int) -> None:
        """Copy the state to host memory, in place of the oldest copy."""
        self.kept.append((step, [each.to("cpu", copy=True) for each in self.tensors()]))

    def restore(self) -> int:
        """Go back to the latest step that all ranks have, and return it."""
        latest = torch.tensor(self.kept[-1][0], device="npu")
        dist.all_reduce(latest, dist.ReduceOp.MIN)
        if self.kept[-1][0] != latest.item():
            self.kept.pop()
        step, saved = self.kept[-1]
        if step == 0:
            self.optimizer.state.clear()
        for tensor, copy in zip(self.tensors(), saved, strict=True):
            tensor.copy_(copy)
        return step


def recover(device: int, model: Any) -> None:
    """Bring the device and the process group back after a memory error."""
    torch_npu.npu.stop_device(device)
    if torch_npu.npu.check_uce_in_memory(device) == OUTSIDE_THE_POOL:
        raise SystemExit("error: the damage is beyond repair, so the job must be restarted")
    # From here on, reading a tensor that has not been restored raises.
    torch_npu.npu.restart_device(device, rebuild_all_resources=True)
    torch_npu.distributed.reinit_process_group()
    model.reset_iter_state()
    model.zero_grad()


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    """Train on the step's batch and return the mean loss over all ranks."""
    # A batch depends only on the step, so a step can be done again.
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(BATCH_SIZE, WIDTH, generator=generator).to("npu")
    loss = (model(inputs) - inputs.sin()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean_loss: Tensor = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean_loss)
    return mean_loss.item()


def train(device: int, steps: int) -> None:
    """Take the steps, and go back to a snapshot after each memory error."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    for module in (model[0], model[2], model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    snapshots = Snapshots(model, optimizer)
    snapshots.save(0)

    done, recoveries, loss = 0, 0, 0.0
    while True:
        try:
            for step in range(done + 1, steps + 1):
                loss = train_step(model, optimizer, step)
                snapshots.save(step)
                log(f"step {step:3}/{steps}  loss {loss:.4f}")
            dist.barrier()  # Nobody leaves while another rank may still fail.
            break
        except RuntimeError as error:
            is_recoverable = any(marker in str(error) for marker in RECOVERABLE)
            if not is_recoverable or recoveries == MOST_RECOVERIES:
                raise
        recover(device, model)
        done = snapshots.restore()
        recoveries += 1
        log(f"Recovered from a memory error, back at step {done}")
    log(f"Final loss {loss!r}, recoveries: {recoveries}")


def log(message: str) -> None:
    """Print on rank 0 only."""
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    """Join the job and train."""
    parser = argparse.ArgumentParser(description="Train with FSDP2, and survive a memory error.")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps (default: 20)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, not {args.steps}")
    if "RANK" not in os.environ:
        parser.error(f"start it with torchrun --nproc_per_node=4 {parser.prog}")
    device = int(os.environ["LOCAL_RANK"])
    torch_npu.npu.set_device(device)
    dist.init_process_group("hccl", device_id=torch.device("npu", device))
    train(device, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
