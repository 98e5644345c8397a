"""Measure FSDP2's memory and collectives with the model of examples/train_fsdp2.py.

state   parameters, gradients and optimiser state per rank, against 1/N of the whole
steady  memory over a long run
hooks   collectives and allocations per step, with PyTorch's fully_shard and with torch_npu's

Each runs on npu with hccl and on the CPU with Gloo. None depends on the machine's speed.
"""

import argparse
import functools
import itertools
import runpy
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch._dynamo  # Once, here, and not in every forked rank.
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import torch_npu.distributed.fsdp
from benchmarks.example_job import EXAMPLE, WIDTHS
from benchmarks.outcome import against, run_benchmark
from torch_npu._local_job import Member
from torch_npu.cli import _launch, _options
from torch_npu.cli._bench.process_group import process_group

BACKENDS = {"npu": "hccl", "cpu": "gloo"}
TIMEOUT = timedelta(minutes=10)
BLOCKS, HEADS, SEQ_LEN, BATCH_SIZE = 4, 4, 32, 16  # The example's defaults.
MIB = 2**20
STATE_LIMIT = 1.15


class Training:
    """The example's model, optimiser and data on one rank."""

    def __init__(self, device: str, size: str = "example", shard: Any = fsdp.fully_shard) -> None:
        self.device = torch.device(device)
        self._example = runpy.run_path(str(EXAMPLE))
        torch.manual_seed(0)
        self.model = self._example["Llama"](BLOCKS, WIDTHS[size], HEADS, SEQ_LEN)
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*self.model.blocks, self.model):
            shard(module, mesh=mesh)
        self.backend: Any = mesh.get_group()._get_backend(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3, foreach=True)
        self._batches = self._example["global_batches"](BATCH_SIZE, SEQ_LEN, seed=0)

    def tokens(self) -> torch.Tensor:
        """This rank's share of the next batch."""
        batch: torch.Tensor = next(self._batches)
        return batch.chunk(dist.get_world_size())[dist.get_rank()].to(self.device)

    def step(self) -> None:
        """Train on one batch."""
        self._example["train_step"](self.model, self.optimizer, self.tokens())


def on_ranks(device: str, ranks: int, work: Callable[[], Any]) -> list[Any]:
    """Run ``work`` on new ranks that have joined a group, and return each one's result."""

    def join_and_work(member: Member) -> list[Any]:
        results = [None] * ranks
        with process_group(BACKENDS[device], member, TIMEOUT):
            dist.all_gather_object(results, work())
        return results

    return _launch.run_ranks(join_and_work, ranks, TIMEOUT, steps=1)


def state_bytes(device: str, size: str) -> tuple[int, float]:
    """What the rank holds after a backward pass, and 1/N of four copies of the model."""
    training = Training(device, size)
    training.step()
    training.model(training.tokens()[:, :-1]).sum().backward()
    parameters = list(training.model.parameters())
    share = 4 * sum(each.nbytes for each in parameters) / dist.get_world_size()
    if device == "npu":
        torch.accelerator.synchronize()
        return torch.accelerator.memory_allocated(), share
    # The CPU's allocator keeps no count, so this is only what those tensors hold.
    moments = [each for state in training.optimizer.state.values() for each in state.values()]
    tensors = (*parameters, *(each.grad for each in parameters), *moments)
    storages = (each.to_local().untyped_storage() for each in tensors if isinstance(each, DTensor))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()), share


def show_state(args: argparse.Namespace) -> None:
    """Print the part ``state``."""
    print("MiB of parameters, gradients and AdamW state on the fullest rank")
    print("model   ranks      1/N  npu, hccl  cpu, Gloo  npu over 1/N")
    for size in WIDTHS:
        for ranks in (2, 4, 8):
            (npu, share), (cpu, _) = (
                max(on_ranks(device, ranks, functools.partial(state_bytes, device, size)))
                for device in BACKENDS
            )
            print(
                f"{size:<8}{ranks:5} {share / MIB:8.2f} {npu / MIB:10.2f} {cpu / MIB:10.2f}",
                f"{npu / share - 1:+8.1%}",
                against(f"limit {STATE_LIMIT - 1:.0%}", npu <= STATE_LIMIT * share),
            )


def memory_by_step(device: str, steps: int) -> list[tuple[int, int]]:
    """The reserved and the resident bytes after each step."""
    training, process, samples = Training(device), psutil.Process(), []
    for _ in range(steps):
        training.step()
        reserved = torch.accelerator.memory_reserved() if device == "npu" else 0
        samples.append((reserved, process.memory_info().rss))
    return samples


def show_steady(args: argparse.Namespace) -> None:
    """Print the part ``steady``."""
    shown = sorted({min(step, args.steps) for step in (1, 2, 10, 100, args.steps)})
    print(f"MiB on the fullest of {args.ranks} ranks")
    print(f"{'after step':<20}", *(f"{step:8}" for step in shown))
    for device, backend in BACKENDS.items():
        ranks = on_ranks(device, args.ranks, functools.partial(memory_by_step, device, args.steps))
        for column, kind in enumerate(("reserved", "resident")):
            peaks = [max(samples[step - 1][column] for samples in ranks) for step in shown]
            if any(peaks):
                label = f"{device}, {backend}: {kind}"
                print(f"{label:<20}", *(f"{peak / MIB:8.1f}" for peak in peaks))


def with_hooks(module: Any, **options: Any) -> None:
    """Shard with torch_npu's ``fully_shard`` and its memory cache."""
    module._use_mem_cache = True
    torch_npu.distributed.fsdp.fully_shard(module, **options)


def checkpointed(training: Training, reentrant: bool) -> None:
    """Checkpoint each block, and have each prefetch the next."""
    blocks = list(training.model.blocks)
    for block, following in itertools.pairwise(blocks):
        block.set_modules_to_forward_prefetch([following])

    def forward(x: torch.Tensor) -> torch.Tensor:
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    training.model.blocks.forward = forward


PROGRAMS: dict[str, Callable[[Training], None]] = {
    "plain": lambda training: None,
    "checkpoint, prefetch": functools.partial(checkpointed, reentrant=False),
    "reentrant, prefetch": functools.partial(checkpointed, reentrant=True),
}


def counts_per_step(device: str, shard: Any) -> list[tuple[int, int, int]]:
    """For each program: FSDP2's collectives, the allocations, and the bytes allocated."""

    def totals(training: Training) -> tuple[int, int, int]:
        stats = torch.accelerator.memory_stats() if device == "npu" else {}
        return (
            training.backend._get_sequence_number_for_group(),
            stats.get("allocation.all.allocated", 0),
            stats.get("allocated_bytes.all.allocated", 0),
        )

    rows = []
    for change in PROGRAMS.values():
        training = Training(device, shard=shard)
        change(training)
        training.step()
        before = totals(training)
        training.step()
        calls, allocations, size = (b - a for a, b in zip(before, totals(training), strict=True))
        rows.append((calls - 1, allocations, size))  # One call averages the loss.
    return rows


def show_hooks(args: argparse.Namespace) -> None:
    """Print the part ``hooks``."""
    gloo, stock, hooks = (
        on_ranks(device, args.ranks, functools.partial(counts_per_step, device, shard))[0]
        for device, shard in (
            ("cpu", fsdp.fully_shard),
            ("npu", fsdp.fully_shard),
            ("npu", with_hooks),
        )
    )
    print(f"Per step on rank 0 of {args.ranks}, PyTorch's fully_shard -> torch_npu's")
    print(f"{'program':<22}Gloo's collectives  collectives   allocations   MiB allocated")
    for name, peer, before, after in zip(PROGRAMS, gloo, stock, hooks, strict=True):
        print(
            f"{name:<22}{peer[0]:18} {before[0]:6} -> {after[0]:<2} {before[1]:6} -> {after[1]:<4}",
            f"{before[2] / MIB:6.1f} -> {after[2] / MIB:.1f}",
        )


PARTS = {"state": show_state, "steady": show_steady, "hooks": show_hooks}


def main() -> None:
    """Run the parts that the options name."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--ranks", type=_options.positive_int, default=4, help="for steady, hooks")
    parser.add_argument("--steps", type=_options.positive_int, default=500, help="for steady")
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args)
        print(flush=True)


if __name__ == "__main__":
    run_benchmark(main)
