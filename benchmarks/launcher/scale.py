"""What a large job asks of etcd, when calm, when it restarts and when etcd is slow.

The launchers are threads of a few processes, with made-up workers. They share this machine with one
real etcd. The exit status is 1 if a floor is missed.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

from benchmarks.launcher.job import Cluster, free_port
from benchmarks.launcher.simulation import Launchers, etcd_counters
from benchmarks.outcome import against, run_benchmark
from benchmarks.shared_process import drop_costs_of_sharing
from torch_npu.distributed import ParallelStore
from torch_npu_watchdog.cli import options
from torch_npu_watchdog.cli.errors import CommandError

PER_PROCESS = 64
SPARES = 2
CALM_CORES = 0.1
GENERATION_SECONDS = 15
PAUSED, RUNNING = 9, 1  # A slow etcd's seconds, in turn.
PEER_NODES = 32, 100
LIMIT = 120


def serve(make: Callable[[], Any], log: Path, parent: Connection) -> None:
    """Makes an object, and calls the methods that the parent names."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    drop_costs_of_sharing()
    sys.setswitchinterval(1)  # Or each thread that waits for the GIL wakes 200 times a second.
    served = make()
    while True:
        name, *arguments = parent.recv()
        parent.send(getattr(served, name)(*arguments))


class Processes(contextlib.ExitStack):
    """Each holds one object."""

    def __init__(self, log: Path) -> None:
        super().__init__()
        self._log = log
        self._pipes: list[Connection] = []

    def start(self, make: Callable[[], Any]) -> None:
        """Forks one more."""
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        child = context.Process(target=serve, args=(make, self._log, theirs), daemon=True)
        child.start()
        self.callback(child.join)
        self.callback(child.kill)
        self._pipes.append(ours)

    def ask(self, *call: object) -> list[Any]:
        """The answer of each."""
        for pipe in self._pipes:
            pipe.send(call)
        if not all(pipe.poll(LIMIT) for pipe in self._pipes):
            raise CommandError("a part of the simulation does not answer")
        return [pipe.recv() for pipe in self._pipes]

    def until(self, condition: Callable[[], bool], what: str) -> None:
        """Ends the benchmark, with the log, if that takes too long."""
        deadline = time.monotonic() + LIMIT
        while not condition():
            if time.monotonic() > deadline:
                raise CommandError(f"{self._log.read_text()[-3000:]}\nwaited in vain for {what}")
            time.sleep(0.25)


class Job:
    """One run of `nodes` launchers and some spares."""

    def __init__(self, nodes: int, endpoint: str, etcd: psutil.Process, parts: Processes) -> None:
        self._nodes, self._endpoint, self._etcd, self._parts = nodes, endpoint, etcd, parts
        self._generation = -1

    def start(self) -> None:
        """Starts all launchers at once."""
        count = self._nodes + SPARES
        for first in range(0, count, PER_PROCESS):
            share = min(PER_PROCESS, count - first)
            self._parts.start(partial(Launchers, self._endpoint, "scale", self._nodes, share))

    def generation(self, name: str, cause: Callable[[], object]) -> float:
        """Prints and returns the seconds from `cause` until every node has started workers."""
        self._generation += 1

        def starts() -> list[float]:
            return [at for part in self._parts.ask("starts", self._generation) for at in part]

        before, cpu, began = etcd_counters(self._endpoint), self._cpu(), time.monotonic()
        if starts():
            raise CommandError(f"the job has restarted without a cause, before {name!r}")
        cause()
        self._parts.until(lambda: len(starts()) == self._nodes, name)
        # Each generation but the first follows one failure, for which one node is to blame.
        if (blames := set().union(*self._parts.ask("blames"))) != {(self._generation,) * 2}:
            raise CommandError(f"after {name!r}, the failures and blames are {blames}")
        seconds, cpu = max(starts()) - began, self._cpu() - cpu
        used = etcd_counters(self._endpoint) - before
        print(
            f"  {name}: all at work after {seconds:.1f} s. For each node,",
            f"{used['requests'] / self._nodes:.1f} requests and",
            f"{used['events'] / self._nodes:.1f} events. etcd took {cpu:.1f} CPU seconds",
            flush=True,
        )
        return seconds

    def calm(self, seconds: float) -> bool:
        """Whether etcd stays under its floor."""
        before, cpu, began = etcd_counters(self._endpoint), self._cpu(), time.monotonic()
        time.sleep(seconds)
        cores = (self._cpu() - cpu) / (time.monotonic() - began)
        used = etcd_counters(self._endpoint) - before
        print(
            f"  calm: {used['requests'] / seconds:.0f} requests a second, {used['writes']} writes,",
            f"etcd at {cores:.3f} cores",
            against(f"floor {CALM_CORES}", cores < CALM_CORES),
            flush=True,
        )
        return cores < CALM_CORES

    def slow(self, seconds: float) -> bool:
        """Whether all workers live through it."""
        before, end = sum(self._parts.ask("stops")), time.monotonic() + seconds
        while time.monotonic() < end:
            self._etcd.suspend()
            try:
                time.sleep(PAUSED)
            finally:
                self._etcd.resume()
            time.sleep(RUNNING)
        time.sleep(5)  # For a lease that has run out to have its effect.
        stops = sum(self._parts.ask("stops")) - before
        print(
            f"  etcd stopped for {PAUSED} s of every {PAUSED + RUNNING}, for {seconds:g} s:",
            f"{stops} nodes stopped their workers",
            against("floor 0", not stops),
            flush=True,
        )
        return not stops

    def finish(self) -> None:
        """Lets the workers succeed."""
        before, began = etcd_counters(self._endpoint), time.monotonic()
        self._parts.ask("tell", "success")
        self._parts.until(lambda: not any(self._parts.ask("running")), "the end of the run")
        errors = [error for part in self._parts.ask("errors") for error in part]
        if errors != ["this node is lost"]:
            raise CommandError(f"{len(errors)} launchers have failed: {errors[:3]}")
        seconds, used = time.monotonic() - began, etcd_counters(self._endpoint) - before
        print(
            f"  success: all have left after {seconds:.1f} s, with",
            f"{used['requests'] / self._nodes:.1f} requests for each node.",
            f"etcd holds {etcd_counters(self._endpoint)['bytes'] / 1e6:.1f} MB",
            flush=True,
        )

    def _cpu(self) -> float:
        times = self._etcd.cpu_times()
        return times.user + times.system


def measure(nodes: int, folder: Path, args: argparse.Namespace) -> bool:
    """Takes one job through all phases, and returns whether it has met the floors."""
    print(f"{nodes} launchers and {SPARES} spares", flush=True)
    with Cluster(folder) as cluster, Processes(folder / "log") as parts:
        (option,) = (each for each in cluster.start_etcd() if "endpoint" in each)
        (etcd,) = psutil.Process().children()
        endpoint = option.rpartition("/")[2]

        def is_up() -> bool:
            with contextlib.suppress(OSError):
                return bool(etcd_counters(endpoint))
            return False

        parts.until(is_up, "etcd")
        job = Job(nodes, endpoint, etcd, parts)
        job.generation("start", job.start)
        time.sleep(2)
        is_met = job.calm(args.calm) if args.calm else True
        seconds = [
            job.generation("killed worker", lambda: parts.ask("tell", "worker", nodes // 2)),
            job.generation("first node lost", lambda: parts.ask("tell", "node", 0)),
        ]
        is_fast = max(seconds) < GENERATION_SECONDS
        print("  a new generation", against(f"floor {GENERATION_SECONDS} s", is_fast), flush=True)
        if args.slow and not job.slow(args.slow):
            return False
        job.finish()
        return is_met and is_fast


class C10dNodes:
    """PyTorch's own c10d rendezvous, in threads. It has no consensus and keeps no history."""

    def __init__(self, nodes: int) -> None:
        endpoint = f"127.0.0.1:{free_port()}"
        self._store = ParallelStore("127.0.0.1", int(endpoint.split(":")[1]), is_server=True)
        parameters = RendezvousParameters(
            "c10d", endpoint, "peer", nodes, nodes, "127.0.0.1", is_host=False
        )
        self._handlers = [registry.get_rendezvous_handler(parameters) for _ in range(nodes)]

    def meet(self) -> tuple[float, float]:
        """The seconds until all have a new round, and the CPU seconds with the store's."""
        began, cpu = time.monotonic(), time.process_time()
        with ThreadPoolExecutor(len(self._handlers)) as pool:
            list(pool.map(lambda handler: handler.next_rendezvous(), self._handlers))
        return time.monotonic() - began, time.process_time() - cpu


def measure_peer(nodes: int, folder: Path) -> None:
    """Prints how long PyTorch's rendezvous takes for a round, and for the next."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or it listens on every interface.
    with Processes(folder / "peer.log") as parts:
        parts.start(partial(C10dNodes, nodes))
        name = f"{nodes} nodes on PyTorch's c10d rendezvous"
        for which in ("first", "second"):
            try:
                ((seconds, cpu),) = parts.ask("meet")
            except CommandError:
                print(f"{name}: no {which} round in {LIMIT} s")
                return
            print(f"{name}: the {which} round takes {seconds:.1f} s, and {cpu:.1f} CPU seconds")


def main() -> bool:
    """Prints the figures for each size."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--nodes", type=options.positive_int, nargs="+", default=[100, 1000])
    parser.add_argument("--calm", type=float, default=80, help="seconds, or 0 to leave it out")
    parser.add_argument("--slow", type=float, default=150, help="seconds, or 0 to leave it out")
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch's rendezvous out")
    args = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    print(f"On {len(os.sched_getaffinity(0))} cores, with the default ttl", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure(n, Path(scratch, str(n)), args) for n in dict.fromkeys(args.nodes)]
        for nodes in () if args.no_peer else PEER_NODES:
            measure_peer(nodes, Path(scratch))
    return all(results)


if __name__ == "__main__":
    run_benchmark(main)
