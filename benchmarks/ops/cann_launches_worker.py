"""Takes training steps under whichever `torch_npu` is installed, for cann_launches.py.

Each line of input names a model. The answer is a line of JSON about one step of it.
"""

import functools
import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

WORKLOADS = Path(__file__).resolve().parents[2] / "tests/ops/cann/workloads.py"
STREAM_THREAD = "double stream"
# The threads in which Huawei's package works off its task queue.
QUEUE_THREADS = "acl_thread", "release_thread"


def make_step(name: str, optimizer_name: str) -> Callable[[], object]:
    workloads = runpy.run_path(str(WORKLOADS))
    model, batch = workloads["build"](name).to("npu"), workloads["batch_for"](name, "npu")
    optimizer = workloads["OPTIMIZERS"][optimizer_name](model.parameters())
    scaler = torch.amp.GradScaler("npu", enabled=False)
    return functools.partial(
        workloads["train_step"], model, batch, optimizer, scaler, torch.bfloat16
    )


def other_threads() -> dict[int, bool]:
    """The clocks of the host's other threads, and whether each belongs to a task queue."""
    clocks = {}
    for task in Path("/proc/self/task").iterdir():
        name = (task / "comm").read_text().strip()
        if name != STREAM_THREAD and int(task.name) != os.getpid():
            # How Linux numbers the CPU clock of a thread.
            clocks[~int(task.name) << 3 | 6] = name in QUEUE_THREADS
    return clocks


def measure(step: Callable[[], object]) -> dict[str, object]:
    prefix = os.getenv("CANN_DOUBLE_LOG")
    log = Path(f"{prefix}{os.getpid()}") if prefix else None
    torch.accelerator.synchronize()
    offset, clocks = log.stat().st_size if log else 0, other_threads()
    starts = {clock: time.clock_gettime(clock) for clock in clocks}
    start = time.thread_time()
    step()
    seconds = {False: time.thread_time() - start, True: 0.0}
    torch.accelerator.synchronize()
    for clock, is_queue in clocks.items():
        seconds[is_queue] += time.clock_gettime(clock) - starts[clock]
    calls = log.read_bytes()[offset:].decode().splitlines() if log else []
    while calls and "Synchronize" in calls[-1]:  # The wait above is not the step's.
        calls.pop()
    return {"calling_seconds": seconds[False], "queue_seconds": seconds[True], "calls": calls}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Huawei's package prints warnings there.
    step_of = functools.cache(make_step)
    for line in sys.stdin:
        print(json.dumps(measure(step_of(line.strip(), sys.argv[1]))), file=answers, flush=True)


if __name__ == "__main__":
    main()
