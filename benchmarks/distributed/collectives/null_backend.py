"""Prints PyTorch's own microseconds for each collective, on a backend that does nothing.

Usage: null_backend.py BUILD_FOLDER RANKS SECONDS. It must run without torch_npu, which adds to
every backend's calls. The ranks call at the same time, so those that share a core take longer.
"""

import functools
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

CALLS_BETWEEN_CLOCK_READS = 100


def count_calls(op: str, seconds: float) -> int:
    """How many this rank makes in that time."""
    output, source = torch.zeros(16), torch.zeros(16)
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": functools.partial(dist.all_reduce, output),
        "all_gather": functools.partial(dist.all_gather_single, output, source),
        "reduce_scatter": functools.partial(dist.reduce_scatter_single, output, source),
        "all_to_all": functools.partial(dist.all_to_all_single, output, source),
    }
    call, count = calls[op], 0
    if all_ranks.wait(60) == 0:
        end.value = time.monotonic() + seconds
    all_ranks.wait(60)
    deadline = end.value
    while time.monotonic() < deadline:
        for _ in range(CALLS_BETWEEN_CLOCK_READS):
            call()
        count += CALLS_BETWEEN_CLOCK_READS
    return count


if __name__ == "__main__":
    folder, ranks, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    source = str(Path(__file__).with_suffix(".cpp"))
    backend = cpp_extension.load("null_backend", source, ["-O2"], build_directory=str(folder))
    dist.Backend.register_backend("null", backend.create, devices=["cpu"])
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("null", store=store, rank=0, world_size=1)
    fork = multiprocessing.get_context("fork")
    all_ranks, end = fork.Barrier(ranks), fork.Value("d")
    with fork.Pool(ranks) as pool:
        counts = {  # The second of each counts.
            op: sum(pool.starmap(count_calls, [(op, seconds)] * ranks, chunksize=1))
            for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all") * 2
        }
    print(json.dumps({op: 1e6 * seconds * ranks / count for op, count in counts.items()}))
