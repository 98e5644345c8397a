"""What a save at every step adds to a step of the large FSDP2 example that takes a second.

The job has 4 ranks, on one node and on two. Each save is timed to its end on all ranks, with
`get_state_dict` and the other node's copy, so nothing is taken to hide behind the next step.
"""

import argparse
import functools
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.example_job import EXAMPLE, WIDTHS
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn
from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint
from torch_npu.testing import Rank, run_ranks

FLOOR = 0.05
LAYOUTS = {"One node": "aaaa", "Two nodes": "aabb"}
WARM_UP = 3


def seconds_of(call: Callable[[], object]) -> float:
    """From when all ranks begin until all have ended."""
    dist.barrier()
    begun = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - begun


def measure(path: str, rounds: int, me: Rank) -> dict[str, float]:
    """The median seconds of a step and of each way to save."""
    example = runpy.run_path(str(EXAMPLE))
    args = example["parse_args"]([f"--dim={WIDTHS['large']}"])
    model = example["build_model"](args, torch.device("npu", me.rank))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)

    def step(sequences: int) -> float:
        tokens = next(example["global_batches"](sequences, args.seq_len, 0)).to("npu")
        return seconds_of(lambda: example["train_step"](model, optimizer, tokens))

    # The batch that makes a step take a second.
    small, large = (min(step(size) for _ in range(WARM_UP)) for size in (2, 10))
    size = torch.tensor(2 + 8 * (1 - small) / max(large - small, 0.01), device="npu")
    dist.broadcast(size, 0)
    sequences = min(max(round(size.item()), 1), 64)

    times: dict[str, list[float]] = {"step": [], "memory": [], "folder": []}
    with MemoryCheckpoint() as memory, CheckpointFolder(path, keep=1) as folder:
        ways: dict[str, CheckpointFolder | MemoryCheckpoint] = {"memory": memory, "folder": folder}

        def save(name: str, number: int) -> None:
            state = example["training_state"](args, model, optimizer)
            ways[name].save(state, number, blocking=True)

        for number in range(WARM_UP + rounds):
            for name in in_turn(ways, number):
                times["step"].append(step(sequences))
                times[name].append(seconds_of(functools.partial(save, name, number)))
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}


def main() -> bool:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, is_met = parser.parse_args().rounds, True
    print("| Layout | Step | MemoryCheckpoint | CheckpointFolder |\n|---|---|---|---|")
    for name, nodes in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as path:
            body = functools.partial(measure, path, rounds)
            found = run_ranks(body, len(nodes), nodes=nodes, deadline=1800)[0]
        assert found is not None
        memory, folder = (
            f"{1000 * found[way]:.0f} ms, {found[way] / found['step']:.1%}"
            for way in ("memory", "folder")
        )
        is_cheap = found["memory"] <= FLOOR * found["step"]
        note = against(f"at most {FLOOR:.0%}", is_cheap)
        print(f"| {name} | {found['step']:.2f} s | {memory} {note} | {folder} |", flush=True)
        is_met &= is_cheap
    return is_met


if __name__ == "__main__":
    run_benchmark(main)
