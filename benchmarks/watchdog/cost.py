"""Measure what the watchdog costs: per call, per training step, in its monitor, and at start-up.

Runs with the watchdog on and off take turns, so a drifting machine favours neither. The exit status
is 1 if a floor is missed.
"""

import argparse
import contextlib
import math
import os
import runpy
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

import torch_npu_watchdog
from benchmarks.example_job import EXAMPLE
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn
from torch_npu._local_job import LOOPBACK, Member
from torch_npu.cli import _options
from torch_npu.cli._launch import ONE_MACHINE_ENV, run_command, run_ranks
from torch_npu_watchdog.tracebacks import SERVICE_THREAD

TIMEOUT = timedelta(minutes=2)
DEVICES = {"hccl": "npu", "gloo": "cpu"}
BATCHES, CALLS_PER_BATCH = 10, {"hccl": 1000, "gloo": 200}
CALL_FLOORS = {"hccl": 1.5, "gloo": 30}  # In microseconds.
WARM_UP_STEPS, STEPS_PER_PERIOD, ACCOUNTED_STEPS = 2, 8, 40
CALM_SECONDS = 20
# In a new interpreter, since a forked rank has imported part of the watchdog already.
START_UP = """
import sys, time, torch, torch.distributed as dist
backend, device, path = sys.argv[1:]
store, rank, size = next(dist.rendezvous("env://"))
if device == "npu":
    torch.npu.set_device(rank)
store.set(str(rank), "")
store.wait([str(each) for each in range(size)])
start = time.perf_counter()
dist.init_process_group(backend, store=store, rank=rank, world_size=size)
dist.all_reduce(data := torch.ones(1, device=device))
data.item()
if rank == 0:
    open(path, "w").write(str(time.perf_counter() - start))
dist.destroy_process_group()
"""

Pairs = list[tuple[float, float]]  # Off and on.
_T = TypeVar("_T")


@contextlib.contextmanager
def default_group(backend: str, switch: str, member: Member, prefix: str = "") -> Iterator[None]:
    os.environ["TORCH_NPU_WATCHDOG"] = switch
    if backend == "hccl":
        torch.get_device_module("npu").set_device(member.rank)
    store = PrefixStore(prefix, member.store)
    dist.init_process_group(backend, store=store, rank=member.rank, world_size=member.ranks)
    if switch != "0":
        monitor()  # Its start is measured apart.
    yield
    dist.all_reduce(done := torch.ones(1, device=DEVICES[backend]))
    done.item()
    dist.destroy_process_group()


def monitor() -> psutil.Process:
    from torch_npu_watchdog.board import folders
    from torch_npu_watchdog.rank import job

    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while not job.current().is_connected and time.monotonic() < deadline:
        time.sleep(0.02)
    pid = folders.lock_holder(job.current().board / "monitor")
    if pid is None:
        raise TimeoutError("the monitor did not start")
    return psutil.Process(pid)


def in_new_job(period: Callable[[str], _T], backend: str, ranks: int, switch: str) -> _T:
    def work(member: Member) -> _T:
        with default_group(backend, switch, member):
            return period(backend)

    return run_ranks(work, ranks, TIMEOUT, 1)


def in_pairs(seconds_with: Callable[[int, str], float], count: int) -> Pairs:
    turns = [
        {switch: seconds_with(number, switch) for switch in in_turn(("all", "0"), number)}
        for number in range(count + 1)
    ]
    return [(turn["0"], turn["all"]) for turn in turns[1:]]  # The first warms up.


def compare(period: Callable[[str], float], backend: str, ranks: int, count: int) -> Pairs:
    """On hccl in the same processes. On Gloo in new ones, since the recorder's kernels stay."""
    if backend == "gloo":
        return in_pairs(lambda _, switch: in_new_job(period, backend, ranks, switch), count)

    def once(member: Member, number: int, switch: str) -> float:
        with default_group(backend, switch, member, f"{number}/{switch}"):
            return period(backend)

    return run_ranks(lambda member: in_pairs(partial(once, member), count), ranks, TIMEOUT, count)


def time_calls(backend: str, clock: Callable[[], float] = time.perf_counter) -> float:
    data = torch.zeros(16, device=DEVICES[backend])
    times = []
    for _ in range(BATCHES):
        start = clock()
        for _ in range(CALLS_PER_BATCH[backend]):
            dist.all_reduce(data)
        torch.get_device_module(data.device).synchronize()
        times.append((clock() - start) / CALLS_PER_BATCH[backend])
    return statistics.mean(times[1:])


def example_step(backend: str) -> Callable[[], object]:
    example = runpy.run_path(str(EXAMPLE))
    args = example["parse_args"]()
    device = torch.device("npu", dist.get_rank()) if backend == "hccl" else torch.device("cpu")
    model = example["build_model"](args, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)
    batch = next(example["global_batches"](args.batch_size, args.seq_len, args.seed))
    tokens = batch.chunk(dist.get_world_size())[dist.get_rank()].to(device)
    step = partial(example["train_step"], model, optimizer, tokens)
    for _ in range(WARM_UP_STEPS):
        step()
    return step


def time_steps(backend: str) -> float:
    step, times = example_step(backend), []
    for _ in range(STEPS_PER_PERIOD):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_cost(label: str, pairs: Pairs, costs: list[float], unit: str, floor: float) -> bool:
    """Print the median cost, with its 95% interval by the sign test. False if it is too high."""
    costs = sorted(costs)
    outside = max(0, math.floor(len(costs) / 2 - 0.98 * math.sqrt(len(costs))) - 1)
    cost = statistics.median(costs)
    off, on = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    print(f"{label}: {off:,.1f} us off, {on:,.1f} us on")
    print(
        f"  costs {cost:+.2f}{unit} (95% interval {costs[outside]:+.2f} to"
        f" {costs[-1 - outside]:+.2f}; {len(costs)} pairs, {costs[0]:+.2f} to {costs[-1]:+.2f})",
        against(f"floor {floor}{unit}", cost <= floor),
        flush=True,
    )
    return cost <= floor


def measure_calls(args: argparse.Namespace, backend: str) -> bool:
    # Gloo's time between two ranks varies by far more than the cost, which is all the caller's.
    ranks, count, floor = 2 if backend == "hccl" else 1, 3 * args.pairs, CALL_FLOORS[backend]
    pairs = compare(time_calls, backend, ranks, count)
    costs = [(on - off) * 1e6 for off, on in pairs]
    return print_cost(f"{backend}: all_reduce of 64 B, {ranks} ranks", pairs, costs, " us", floor)


def measure_steps(args: argparse.Namespace, backend: str) -> bool:
    pairs = compare(time_steps, backend, args.ranks, args.pairs)
    costs = [(on / off - 1) * 100 for off, on in pairs]
    return print_cost(f"{backend}: step of the example, {args.ranks} ranks", pairs, costs, "%", 1)


def account_steps(backend: str) -> tuple[float, ...]:
    """Per step and rank: seconds, CPU seconds, the watchdog thread's and monitor's, and calls."""
    step, process = example_step(backend), monitor()
    threads = [each.ident or 0 for each in threading.enumerate() if each.name == SERVICE_THREAD]

    def read() -> tuple[float, ...]:
        own = sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads)
        own += sum(process.cpu_times()[:2]) / dist.get_world_size()
        groups = torch_npu_watchdog.status()["ranks"][0]["groups"]
        calls = sum(queue["enqueued"] for group in groups for queue in group["queues"])
        return time.monotonic(), time.process_time(), own, calls

    before = read()
    for _ in range(ACCOUNTED_STEPS):
        step()
    return tuple((b - a) / ACCOUNTED_STEPS for a, b in zip(before, read(), strict=True))


def measure_share(args: argparse.Namespace, backend: str) -> bool:
    """A step's time varies by more than 1%, so this adds up the recorder's CPU time instead."""
    if backend != "gloo":
        return True
    pairs = compare(partial(time_calls, clock=time.process_time), backend, 1, args.pairs)
    call = statistics.median(on - off for off, on in pairs)
    elapsed, whole, own, calls = in_new_job(account_steps, backend, args.ranks, "all")
    share = (own + calls * max(call, 0)) / whole
    # Ticks go by the clock, so a step that waits for a core is charged for more of them.
    print(
        f"{backend}: a rank's step takes {whole * 1e3:.0f} ms of CPU in {elapsed * 1e3:.0f} ms."
        f" Thread and monitor take {own * 1e3:.2f} ms, and with {calls:.0f} calls at"
        f" {call * 1e6:.0f} us that is {share:.2%}",
        against("floor 1%", share <= 0.01),
        flush=True,
    )
    return share <= 0.01


def observe_monitor(backend: str) -> tuple[float, int]:
    """Its share of a core, and its resident bytes, while the job makes 100 calls a second."""
    process, data = monitor(), torch.zeros(16, device=DEVICES[backend])
    for seconds in 2, CALM_SECONDS:  # The first lets the job settle.
        used, start = sum(process.cpu_times()[:2]), time.monotonic()
        for _ in range(100 * seconds):
            time.sleep(0.01)
            dist.all_reduce(data)
            data[0].item()
    share = (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - start)
    return share, process.memory_info().rss


def measure_monitor(args: argparse.Namespace, backend: str) -> bool:
    share, resident = in_new_job(observe_monitor, backend, args.ranks, "all")
    is_frugal, is_small = share < 0.01, resident < 60 << 20
    print(
        f"{backend}: the monitor of {args.ranks} calm ranks takes {share:.2%} of a core",
        against("floor 1%", is_frugal),
        f"and {resident / 2**20:.0f} MiB",
        against("floor 60 MiB", is_small),
        flush=True,
    )
    return is_frugal and is_small


def time_start_up(backend: str, _: int, switch: str) -> float:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seconds")
        script = [sys.executable, "-c", START_UP, backend, DEVICES[backend], str(path)]
        # With compiled modules, as an installed package has.
        env = {"TORCH_NPU_WATCHDOG": switch, "PYTHONDONTWRITEBYTECODE": ""}
        run_command(torchrun + script, TIMEOUT, ONE_MACHINE_ENV | env)
        return float(path.read_text())


def measure_start_up(args: argparse.Namespace, backend: str) -> bool:
    pairs = in_pairs(partial(time_start_up, backend), max(args.pairs // 4, 1))
    label = f"{backend}: from init_process_group to the first result, 2 ranks"
    return print_cost(label, pairs, [on - off for off, on in pairs], " s", 0.2)


PARTS = {
    "call": measure_calls,
    "step": measure_steps,
    "share": measure_share,
    "monitor": measure_monitor,
    "start": measure_start_up,
}


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, choices in ("--parts", PARTS), ("--backends", DEVICES):
        item = _options.one_of(choices)
        parser.add_argument(
            name, action=_options.ListOf, item=item, default=list(choices), help="to measure"
        )
    parser.add_argument("--ranks", type=_options.positive_int, default=8, help="of the example")
    parser.add_argument(
        "--pairs",
        type=_options.positive_int,
        default=16,
        help="of runs, on and off; three times as many for calls, and a quarter for start-up",
    )
    args = parser.parse_args()
    del sys.argv[1:]  # The example reads its options too.
    import torch._dynamo  # noqa: F401  (once, instead of in every forked rank)

    print(f"On {len(os.sched_getaffinity(0))} cores", flush=True)
    met = [PARTS[part](args, backend) for part in args.parts for backend in args.backends]
    return all(met)


if __name__ == "__main__":
    run_benchmark(main)
