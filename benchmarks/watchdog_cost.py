"""Measure what the watchdog costs: per collective, per training step, per diagnosis, in the store.

The same processes make their default group again and again, with the watchdog on and off in turn,
so a drifting machine favours neither. The exit status is 1 if a floor is missed.
"""

import argparse
import contextlib
import json
import math
import os
import runpy
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from example_job import EXAMPLE
from outcome import against, run_benchmark
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from turns import in_turn

from torch_npu._C._distributed_c10d import _diagnose
from torch_npu.cli import _options
from torch_npu.cli._errors import CommandError
from torch_npu.cli._launch import LOOPBACK, Member, run_ranks

TIMEOUT = timedelta(minutes=2)
COLLECTIVES_PER_PERIOD = 10_000
WARM_UP_STEPS, STEPS_PER_PERIOD = 2, 8
SNAPSHOT_RANKS = 16_384
JOB_SHAPES = ((2, 2), (2, 8), (4, 2), (8, 2))  # Nodes, and ranks on each.
TRAFFIC_SECONDS = 5
TRAFFIC_GROWTH = 1.25  # What counts as not growing: a window catches one report more or less.

Pairs = list[tuple[float, float]]  # Off and on.


@contextlib.contextmanager
def default_group(store: Store, member: Member, device: int) -> Iterator[None]:
    torch.get_device_module("npu").set_device(device)
    dist.init_process_group("hccl", store=store, rank=member.rank, world_size=member.ranks)
    yield
    dist.barrier(device_ids=[device])
    dist.destroy_process_group()


def interleave(period: Callable[[], float], pairs: int, member: Member) -> Pairs:
    results = []
    for number in range(pairs + 1):
        seconds = {}
        for setting in in_turn("10", number):
            os.environ["TORCH_NPU_WATCHDOG"] = setting
            with default_group(
                PrefixStore(f"{number}/{setting}", member.store), member, member.rank
            ):
                seconds[setting] = period()
        results.append((seconds["0"], seconds["1"]))
    return results[1:]  # The first warms up.


def time_collectives() -> float:
    data = torch.zeros(16, device="npu")
    times = []
    for _ in range(COLLECTIVES_PER_PERIOD // 1000):
        start = time.perf_counter()
        for _ in range(1000):
            dist.all_reduce(data)
        torch.get_device_module("npu").synchronize()
        times.append((time.perf_counter() - start) / 1000)
    return statistics.mean(times[1:])


def time_steps() -> float:
    example = runpy.run_path(str(EXAMPLE))
    args = example["parse_args"]()
    device = torch.device("npu", dist.get_rank())
    model = example["build_model"](args, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)
    batch = next(example["global_batches"](args.batch_size, args.seq_len, args.seed))
    tokens = batch.chunk(dist.get_world_size())[dist.get_rank()].to(device)
    times = []
    for _ in range(WARM_UP_STEPS + STEPS_PER_PERIOD):
        start = time.perf_counter()
        example["train_step"](model, optimizer, tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_STEPS:])


def print_cost(label: str, pairs: Pairs, costs: list[float], unit: str, floor: float) -> bool:
    """Print the median cost, with its 95% interval by the sign test."""
    costs = sorted(costs)
    outside = max(0, math.floor(len(costs) / 2 - 0.98 * math.sqrt(len(costs))) - 1)
    cost = statistics.median(costs)
    off, on = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    print(f"{label}: {off:,.1f} us off, {on:,.1f} us on")
    print(
        f"  costs {cost:+.2f}{unit} (95% interval {costs[outside]:+.2f} to"
        f" {costs[-1 - outside]:+.2f}; {len(costs)} pairs, {costs[0]:+.2f} to {costs[-1]:+.2f})",
        against(f"floor {floor}{unit}", cost < floor),
        flush=True,
    )
    return cost < floor


def measure_collectives(args: argparse.Namespace) -> bool:
    count = 3 * args.pairs
    pairs = run_ranks(partial(interleave, time_collectives, count), 2, TIMEOUT, count)
    costs = [(on - off) * 1e6 for off, on in pairs]
    return print_cost("all_reduce of 64 B on 2 ranks", pairs, costs, " us", 2)


def measure_steps(args: argparse.Namespace) -> bool:
    pairs = run_ranks(partial(interleave, time_steps, args.pairs), args.ranks, TIMEOUT, args.pairs)
    costs = [(on / off - 1) * 100 for off, on in pairs]
    return print_cost(f"Step of the example on {args.ranks} ranks", pairs, costs, "%", 2)


def synthetic_rank(rank: int, culprit: int) -> dict[str, Any]:
    """The culprit's tensor-parallel group waits for it, and all others for that group."""

    def group(name: str, members: list[int], waits: bool) -> dict[str, Any]:
        call = {"op": "all_reduce", "count": 1 << 20, "dtype": "bfloat16", "site": "train.py:12"}
        queue = {"enqueued": 1000 + waits, "started": 1000 + waits, "completed": 1000}
        wait = {"awaited": waits, "waited": 40.0 * waits, "timeout": 1800}
        calls = {"calls": [call | {"sequence": 1000 + index} for index in range(1 + waits)]}
        return {"id": name, "name": name, "members": members, "queues": [queue | wait | calls]}

    node, is_near = rank // 8, rank // 8 == culprit // 8
    groups = [
        group("0", [0, 1, SNAPSHOT_RANKS], False),
        group(f"tensor{node}", [8 * node, 1, 8], is_near and rank != culprit),
        group(f"data{rank % 8}", [rank % 8, 8, SNAPSHOT_RANKS // 8], not is_near),
    ]
    place = {"rank": rank, "node": node, "host": f"node{node}", "pid": 1000 + rank % 8}
    return place | {"blocked": rank != culprit, "groups": groups}


def measure_diagnosis(args: argparse.Namespace) -> bool:
    culprit = 12_345
    text = json.dumps({"ranks": [synthetic_rank(rank, culprit) for rank in range(SNAPSHOT_RANKS)]})
    times = []
    for _ in range(5):
        start = time.perf_counter()
        verdict = json.loads(_diagnose(text))
        times.append(time.perf_counter() - start)
        if (verdict["kind"], verdict["culprit_ranks"]) != ("stalled", [culprit]):
            raise CommandError(f"rank {culprit} has stalled, but the verdict is {verdict}")
    print(f"Diagnosis of {SNAPSHOT_RANKS:,} ranks in 3 groups each ({len(text) >> 20} MiB of JSON)")
    print(
        f"  takes {statistics.median(times):.3f} s (runs: {min(times):.3f} to {max(times):.3f})",
        against("floor 1 s", max(times) < 1),
        flush=True,
    )
    return max(times) < 1


class Relay:
    """Passes connections on to a loopback port and counts their bytes. It ends with its rank."""

    def __init__(self, target: int) -> None:
        self.chunks: list[int] = []
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(target,), daemon=True).start()

    def _accept(self, target: int) -> None:
        while True:
            ends = self._listener.accept()[0], socket.create_connection((LOOPBACK, target))
            for way in ends, ends[::-1]:
                way[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                threading.Thread(target=self._copy, args=way, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.chunks.append(len(data))
                sink.sendall(data)


def count_traffic(ranks_per_node: int, member: Member) -> list[float]:
    """Return each node's bytes per second, both ways, while the job trains."""
    node, device = divmod(member.rank, ranks_per_node)
    os.environ.update(TORCH_NPU_NODE_ID=str(node), TORCH_NPU_WATCHDOG="1")
    relay = Relay(int(os.environ["MASTER_PORT"]))
    with default_group(TCPStore(LOOPBACK, relay.port, timeout=TIMEOUT), member, device):
        for seconds in 1, TRAFFIC_SECONDS:  # The first lets the job settle.
            first, start = len(relay.chunks), time.monotonic()
            for _ in range(10 * seconds):
                time.sleep(0.1)
                dist.all_reduce(torch.zeros(16, device="npu"))
            rate = sum(relay.chunks[first:]) / (time.monotonic() - start)
        rates = torch.zeros(member.ranks // ranks_per_node, device="npu")
        rates[node] = rate
        dist.all_reduce(rates)
        return rates.tolist()


def measure_traffic(args: argparse.Namespace) -> bool:
    print("Steady store traffic per node, in bytes per second")
    busiest = []
    for nodes, each in JOB_SHAPES:
        rates = run_ranks(partial(count_traffic, each), nodes * each, TIMEOUT, 1)
        busiest.append(max(rates))
        mean = statistics.mean(rates)
        print(
            f"  {nodes} nodes of {each} ranks: mean {mean:6,.0f}, busiest {max(rates):6,.0f}",
            flush=True,
        )
    if not all(busiest):
        raise CommandError("the watchdog's traffic did not pass through the relay")
    growth = max(busiest) / busiest[0]
    print(f"  grows {growth:.2f}x", against(f"floor {TRAFFIC_GROWTH}x", growth < TRAFFIC_GROWTH))
    return growth < TRAFFIC_GROWTH


PARTS = {
    "collective": measure_collectives,
    "step": measure_steps,
    "diagnosis": measure_diagnosis,
    "traffic": measure_traffic,
}


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--parts",
        action=_options.ListOf,
        item=_options.one_of(PARTS),
        default=list(PARTS),
        help="what to measure",
    )
    parser.add_argument("--ranks", type=_options.positive_int, default=8, help="of the example")
    parser.add_argument(
        "--pairs",
        type=_options.positive_int,
        default=16,
        help="of periods, on and off, for the example; three times as many for collectives",
    )
    args = parser.parse_args()
    del sys.argv[1:]  # The example reads its options too.
    import torch._dynamo  # noqa: F401  (once, instead of in every forked rank)

    print(f"On {len(os.sched_getaffinity(0))} cores", flush=True)
    met = [PARTS[part](args) for part in args.parts]
    return all(met)


if __name__ == "__main__":
    run_benchmark(main)
