"""Prints PyTorch's own microseconds for each collective, on a backend that does nothing.

Usage: null_backend.py BUILD_FOLDER RANKS YIELDS, and then a line "OPERATION SECONDS" for each
figure. It must run without torch_npu, which adds to every backend's calls. The ranks call at the
same time, so those that share a core take longer. With YIELDS 1 they also take turns on it from
call to call, as the ranks of any real backend must.
"""

import functools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

CALLS_BETWEEN_CLOCK_READS = 10
WARM_UP_SECONDS = 0.01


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
    if (rank := all_ranks.wait(60)) == 0:
        start.value = time.monotonic() + WARM_UP_SECONDS
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    all_ranks.wait(60)
    begins = start.value
    while (now := time.monotonic()) < begins + seconds:
        for _ in range(CALLS_BETWEEN_CLOCK_READS):
            call()
            if yields:
                os.sched_yield()
        count += CALLS_BETWEEN_CLOCK_READS * (now >= begins)
    return count


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Or a build would leave its lock behind.
    folder, ranks, yields = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    cores = sorted(os.sched_getaffinity(0))
    folder.mkdir(parents=True, exist_ok=True)
    source = str(Path(__file__).with_suffix(".cpp"))
    backend = cpp_extension.load("null_backend", source, ["-O2"], build_directory=str(folder))
    dist.Backend.register_backend("null", backend.create, devices=["cpu"])
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("null", store=store, rank=0, world_size=1)
    fork = multiprocessing.get_context("fork")
    all_ranks, start = fork.Barrier(ranks), fork.Value("d")
    with fork.Pool(ranks) as pool:
        for op, seconds in map(str.split, sys.stdin):
            count = sum(pool.starmap(count_calls, [(op, float(seconds))] * ranks, chunksize=1))
            print(1e6 * float(seconds) * ranks / max(count, 1), flush=True)
