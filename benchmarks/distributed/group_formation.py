"""How long a large group takes to form on a TCPStore over loopback, and what it asks of the store.

Light ranks run the two rendezvous of `init_process_group` on the cann driver: the watchdog's join
and hccl's. They run neither PyTorch's own part, which connects to the store, nor what follows the
rendezvous: the board, the monitors, the driver and HCCL's set-up. Each rank waits on a connection
of its own, as a real one does, but a node's 8 ranks share one for their other requests.

The peers are Gloo's whole set-up at a size that it can do, and PyTorch's counting barrier, which
signs nothing and is misled by a leftover key. The kernel counts the store's replies and bytes.
Requests and their longest chain are counted in another pass, on a store in memory. It needs
`unshare` and `ip`.
"""

import argparse
import concurrent.futures
import contextlib
import ctypes
import functools
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic.utils.store import barrier

from benchmarks.distributed import light_ranks
from benchmarks.distributed.light_ranks import RANKS_PER_NODE, LightRank
from benchmarks.distributed.traced_store import Trace, TracedStore
from benchmarks.outcome import against, run_benchmark
from benchmarks.shared_process import drop_costs_of_sharing
from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._torch_private import PrefixStore, TCPStore
from torch_npu.distributed import ParallelStore
from torch_npu_watchdog.rank.signed_store import SignedStore

FLOOR_SECONDS, FLOOR_RANKS = 30, 16_384
MOST_GLOO_RANKS = 64  # Each has a socket for every other.
MOST_TRACED_RANKS = 2048  # Each has a thread, and all share one GIL.
PROCESSES = 16
TIMEOUT = timedelta(seconds=120)
SECRET = b"0" * 32
PORTS, WIDEST_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range"), ["1024", "65535"]

# Given the store's port, its ranks and the size, it connects, and returns what is timed.
Way = Callable[[int, range, int], Callable[[], object]]


def connect(port: int) -> PrefixStore:
    """As `init_process_group` gives it to a backend."""
    return PrefixStore("default_pg/0/npu", TCPStore("127.0.0.1", port, timeout=TIMEOUT))


def ours(is_first: bool, port: int, ranks: range, size: int) -> Callable[[], object]:
    """A job's first group joins the watchdog, and opens the connections on which ranks wait."""
    everyone, spares = list(range(size)), _c10d._SpareConnections
    stores = {node: connect(port) for node in {rank // RANKS_PER_NODE for rank in ranks}}
    kept_by_groups = [spares.of(each) for each in stores.values()]
    if not is_first:
        opened = [spares.clone(stores[rank // RANKS_PER_NODE]) for rank in ranks]
        opened.clear()

    def form(rank: int) -> LightRank[str]:
        store = stores[node := rank // RANKS_PER_NODE]
        if is_first:
            signed = SignedStore(store, SECRET, spares.clone)
            assignment = yield from light_ranks.join_watchdog(signed, everyone, rank)
            assert assignment.node == node
            del assignment  # One process has no room for the rosters of hundreds of nodes.
        return (yield from light_ranks.meet(store, rank, size))

    def form_all() -> object:
        (token,) = set(light_ranks.play({rank: form(rank) for rank in ranks}).values())
        assert token
        return kept_by_groups

    return form_all


def on_threads(
    call: Callable[[Any, int, int], object], port: int, ranks: range, size: int
) -> Callable[[], object]:
    """For a peer, whose calls block."""
    stores = [connect(port) for _ in ranks]
    pool = concurrent.futures.ThreadPoolExecutor(len(ranks))
    return lambda: list(pool.map(call, stores, ranks, [size] * len(ranks)))


def form_gloo(store: Any, rank: int, size: int) -> object:
    """With its connections between all pairs."""
    return dist.ProcessGroupGloo(store, rank, size, TIMEOUT)


def count_in(store: Any, rank: int, size: int) -> None:
    """The least that a rendezvous on a store can do."""
    barrier(store, size, "barrier", TIMEOUT.total_seconds())


WAYS: dict[str, Way] = {
    "init_process_group": functools.partial(ours, True),
    "new_group": functools.partial(ours, False),
    "PyTorch's barrier": functools.partial(on_threads, count_in),
    "Gloo": functools.partial(on_threads, form_gloo),
}


@contextlib.contextmanager
def child(function: Callable[..., None], *arguments: object) -> Iterator[tuple[int, Connection]]:
    """Its pid, and a pipe whose other end is its first argument."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=function, args=(far, *arguments))
    process.start()
    far.close()
    try:
        yield process.pid or 0, near
    finally:
        process.kill()
        process.join()


def serve(pipe: Connection) -> None:
    """Hosts the store."""
    store = ParallelStore("127.0.0.1", 0, is_server=True, wait_workers=False)
    pipe.send(store.port)
    pipe.poll(10 * TIMEOUT.total_seconds())


def take_part(pipe: Connection, way: Way, port: int, ranks: range, size: int) -> None:
    """Plays some of the ranks, once the pipe says so."""
    drop_costs_of_sharing()
    form = way(port, ranks, size)
    pipe.send("ready")
    if pipe.poll(TIMEOUT.total_seconds()):
        pipe.recv()
        _groups = form()
        pipe.send("formed")
        pipe.poll(TIMEOUT.total_seconds())


def measure(way: Way, size: int) -> tuple[float, int, int]:
    """The seconds until all ranks have returned, and the store's replies and bytes."""
    with contextlib.ExitStack() as stack:
        pid, pipe = stack.enter_context(child(serve))
        port, share = pipe.recv(), -(-size // PROCESSES)
        parts = [range(size)[first : first + share] for first in range(0, size, share)]
        pipes = [stack.enter_context(child(take_part, way, port, each, size))[1] for each in parts]
        for each in pipes:
            each.recv()
        before, begun = psutil.Process(pid).io_counters(), time.perf_counter()
        for each in pipes:
            each.send("go")
        for each in pipes:
            each.recv()
        seconds, after = time.perf_counter() - begun, psutil.Process(pid).io_counters()
    moved = after.read_chars + after.write_chars - before.read_chars - before.write_chars
    return seconds, after.write_count - before.write_count, moved


def trace_requests(pipe: Connection, size: int) -> None:
    """Of `init_process_group`. Time stands still, so no rank repairs its keys."""
    trace, everyone = Trace(), list(range(size))

    def form(rank: int) -> LightRank[None]:
        store = TracedStore(trace)
        yield from light_ranks.join_watchdog(SignedStore(store, SECRET), everyone, rank, float)
        yield from light_ranks.meet(store, rank, size, float)

    light_ranks.play({rank: form(rank) for rank in everyone})
    pipe.send((trace.requests, trace.longest_chain))


def enter_own_network() -> None:
    """Starts this program again in a network namespace that has more ports.

    A cluster's ranks come from many addresses. These have one, and once half of its ports are
    taken the kernel searches that half for each connection.
    """
    if PORTS.read_text().split() != WIDEST_PORTS:
        setup = f'ip link set lo up && echo {" ".join(WIDEST_PORTS)} > {PORTS} && exec "$@"'
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh", *sys.orig_argv]
        os.execvp(command[0], command)


def main() -> bool:
    """Prints a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [MOST_GLOO_RANKS, FLOOR_RANKS // 10, FLOOR_RANKS]
    parser.add_argument("--ranks", type=int, nargs="+", default=sizes)
    args = parser.parse_args()
    needed, limit = max(args.ranks) * 9 // 8 + 100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if min(args.ranks) < 2 or needed > limit:
        parser.error(f"--ranks must be 2 or more, and the store needs {needed} of {limit} files")
    enter_own_network()
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    # PyTorch looks up a name for each connection, which would flood a name server and time that.
    ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", b"files")
    os.environ |= {"TORCH_NPU_JOB_SECRET": SECRET.decode(), "GLOO_SOCKET_IFNAME": "lo"}

    is_met = True
    for size in args.ranks:
        print(f"{size} ranks", flush=True)
        for name, way in WAYS.items():
            if name == "Gloo" and size > MOST_GLOO_RANKS:
                continue
            seconds, replies, moved = measure(way, size)
            note = ""
            if name == "init_process_group" and size == FLOOR_RANKS:
                is_met = seconds < FLOOR_SECONDS
                note = against(f"floor {FLOOR_SECONDS} s", is_met)
            print(
                f"  {name:20}{seconds:7.2f} s  {replies / size:6.1f} replies and "
                f"{moved / size / 1000:5.1f} kB a rank  {note}".rstrip(),
                flush=True,
            )
        if size > MOST_TRACED_RANKS:
            continue
        with child(trace_requests, size) as (_, pipe):
            requests, chain = pipe.recv()
        print(
            f"  init_process_group makes {requests / size:.1f} requests a rank, {chain} in a chain"
        )
    return is_met


if __name__ == "__main__":
    run_benchmark(main)
