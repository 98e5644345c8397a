"""HSDP that outlives a replica group: FSDP2 shards within each, and torchft averages across them.

Start a lighthouse, and then this under one torchrun for each replica group, as
docs/guides/torchft.md shows. Kill a group and start it again: it takes the weights from another.
"""

import argparse
import hashlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from torch_npu.distributed.torchft import ProcessGroupHCCL

WIDTH = 64
BATCH_SIZE = 32


class Shards:
    """This rank's part of the state, for the same rank of a replica group that has to heal."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        # Not the model's state_dict: torchft asks from a thread of its own, during the forward.
        self.parameters = optimizer.param_groups[0]["params"]

    def save(self) -> list[dict[str, Any]]:
        """Copy the parameters and the optimizer's state to host memory."""
        return [
            {
                name: (value.to_local() if isinstance(value, DTensor) else value).detach().cpu()
                for name, value in {"weight": each, **self.optimizer.state.get(each, {})}.items()
            }
            for each in self.parameters
        ]

    @torch.no_grad()
    def load(self, saved: list[dict[str, Any]]) -> None:
        """Take over what `save` gave on another replica group."""
        for parameter, values in zip(self.parameters, saved, strict=True):
            parameter.to_local().copy_(values.pop("weight"))
            state = self.optimizer.state[parameter] = {}
            if "step" in values:
                state["step"] = values.pop("step")
            for name, value in values.items():
                state[name] = torch.empty_like(parameter)
                state[name].to_local().copy_(value)

    def digest(self) -> str:
        """Hash the whole model's weights. All ranks of the replica group must ask."""
        weights = torch.cat([each.detach().full_tensor().flatten() for each in self.parameters])
        return hashlib.sha256(bytes(weights.cpu().view(torch.uint8).tolist())).hexdigest()[:12]


def train(replica: int, steps: int, timeout: timedelta) -> None:
    """Train until the job as a whole has taken the steps."""
    layers = [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1])
    for module in (*layers, model):
        fully_shard(module)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
    shards, across_replicas = Shards(adamw), ProcessGroupHCCL(timeout)
    manager = torchft.Manager(
        pg=across_replicas,
        state_dict=shards.save,
        load_state_dict=shards.load,
        min_replica_size=1,
        replica_id=f"hsdp_{replica}",
        timeout=timeout,
    )

    def average(gradients: Tensor) -> None:
        manager.allreduce(gradients).wait()

    for layer in layers:
        layer.set_all_reduce_hook(average)
    optimizer = torchft.Optimizer(manager, adamw)

    data = torch.Generator().manual_seed(replica * dist.get_world_size() + dist.get_rank())
    while manager.current_step() < steps:
        optimizer.zero_grad()  # Asks for a quorum.
        inputs = torch.randn(BATCH_SIZE, WIDTH, generator=data).to("npu")
        loss = (model(inputs) - inputs.sin()).square().mean()
        loss.backward()
        optimizer.step()  # Does nothing if a replica group was lost during the step.
        step, replicas = manager.current_step(), manager.num_participants()
        log(f"step {step}  replicas {replicas}  loss {loss.item():.4f}  weights {shards.digest()}")
    manager.shutdown()
    across_replicas.shutdown()


def log(message: str) -> None:
    """Print on the replica group's rank 0 only."""
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    """Join the replica group and train."""
    parser = argparse.ArgumentParser(description="Train one replica group of an HSDP job.")
    parser.add_argument("--replica", type=int, required=True, help="this replica group's number")
    parser.add_argument("--steps", type=int, default=5000, help="of the job (default: 5000)")
    parser.add_argument("--timeout", type=float, default=60, help="in seconds (default: 60)")
    args = parser.parse_args()
    for name in "RANK", "TORCHFT_LIGHTHOUSE":
        if name not in os.environ:
            parser.error(f"{name} is not set. Start it as docs/guides/torchft.md shows.")
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    train(args.replica, args.steps, timedelta(seconds=args.timeout))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
