"""What a save at every step adds to a step of the large FSDP2 example that takes a second.

The job has 4 ranks, on one node and on two. A step alone takes turns with a save, a step and the
wait for that save's copy. Each way to save is also timed by itself, to its end on all ranks. A save
includes `get_state_dict`.
"""

import argparse
import functools
import itertools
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
    """The median seconds of a step, of each way to save, and that a save adds to a step."""
    example = runpy.run_path(str(EXAMPLE))
    args = example["parse_args"]([f"--dim={WIDTHS['large']}"])
    model = example["build_model"](args, torch.device("npu", me.rank))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)

    def step_of(sequences: int) -> Callable[[], object]:
        tokens = next(example["global_batches"](sequences, args.seq_len, 0)).to("npu")
        return functools.partial(example["train_step"], model, optimizer, tokens)

    # The batch that makes a step take a second.
    small, large = (min(seconds_of(step_of(size)) for _ in range(WARM_UP)) for size in (2, 10))
    size = torch.tensor(2 + 8 * (1 - small) / max(large - small, 0.01), device="npu")
    dist.broadcast(size, 0)
    step = step_of(min(max(round(size.item()), 1), 64))

    numbers = itertools.count()
    with MemoryCheckpoint() as memory, CheckpointFolder(path, keep=1) as folder:

        def save(to: CheckpointFolder | MemoryCheckpoint, blocking: bool = True) -> None:
            state = example["training_state"](args, model, optimizer)
            to.save(state, next(numbers), blocking=blocking)

        def save_and_step() -> None:
            save(memory, blocking=False)
            step()
            memory.wait()

        calls = {"step": step, "both": save_and_step}
        calls |= {"memory": lambda: save(memory), "folder": lambda: save(folder)}
        times = [
            {name: seconds_of(calls[name]) for name in in_turn(calls, number)}
            for number in range(WARM_UP + rounds)
        ][WARM_UP:]
    medians = {name: statistics.median(each[name] for each in times) for name in calls}
    return medians | {"added": statistics.median(each["both"] - each["step"] for each in times)}


def main() -> bool:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    rounds, is_met = parser.parse_args().rounds, True
    print("| Layout | Step | Added | MemoryCheckpoint alone | CheckpointFolder alone |")
    print("|---" * 5 + "|")
    for name, nodes in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as path:
            body = functools.partial(measure, path, rounds)
            found = run_ranks(body, len(nodes), nodes=nodes, deadline=1800)[0]
        assert found is not None
        added, memory, folder = (
            f"{1000 * found[way]:.0f} ms, {found[way] / found['step']:.1%}"
            for way in ("added", "memory", "folder")
        )
        is_cheap = found["added"] <= FLOOR * found["step"]
        note = against(f"at most {FLOOR:.0%}", is_cheap)
        print(
            f"| {name} | {found['step']:.2f} s | {added} {note} | {memory} | {folder} |", flush=True
        )
        is_met &= is_cheap
    return is_met


if __name__ == "__main__":
    run_benchmark(main)
