"""Measure the monitors' traffic when calm, and the time to a verdict, in a simulated large job.

Each node has 8 made-up ranks and a real monitor, which talks to the others over TCP on loopback.
Two processes run all of them. The exit status is 1 if a floor is missed.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import time
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.outcome import against, run_benchmark
from benchmarks.watchdog.simulation import RANKS_PER_NODE, Simulation, make_nodes
from torch_npu_watchdog.board.records import Node
from torch_npu_watchdog.cli import options
from torch_npu_watchdog.cli.errors import CommandError
from torch_npu_watchdog.settings import Settings

FAULTS = "dead", "stalled", "mismatch"
PROCESSES = 2
CALM_SECONDS = 4
STALL_LEAD = 20  # A stall is timed from its limit, and simulated from this long before.
VERDICT_FLOOR = 5
TRAFFIC_GROWTH = 1.25  # What counts as not growing: a window catches one digest more or less.


def simulate(nodes: list[Node], part: int, fault: str, culprit: int, parent: Connection) -> None:
    # The judge has a machine of its own in a real job, so its process has fewer of the others.
    split = len(nodes) * 3 // 8
    simulation = Simulation(nodes, range(split, len(nodes)) if part else range(split))
    own = list(simulation.nodes.values())
    faulty = [node.states_after(fault, culprit) for node in own]
    gc.freeze()
    simulation.run(120, lambda: all(node.monitor.is_connected for node in own))
    simulation.run(CALM_SECONDS)
    before = [node.bytes_moved() for node in own]
    simulation.run(CALM_SECONDS)
    moved = [node.bytes_moved() - old for node, old in zip(own, before, strict=True)]
    parent.send([each / CALM_SECONDS for each in moved])
    simulation.run(120, parent.poll)
    due_at = parent.recv()
    for node, states in zip(own, faulty, strict=True):
        node.states = states
        node.waits_since = due_at - Settings().stall_limit if fault == "stalled" else 0
    simulation.run(60, lambda: all(node.incidents for node in own))
    told = [node.incidents[0] for node in own if node.incidents]
    parent.send([(each.kind, tuple(each.culprit_ranks), moment) for each, moment in told])
    simulation.run(120, parent.poll)


def measure(count: int, fault: str) -> tuple[list[float], float]:
    """Each node's bytes per second, and the seconds until the last node has the verdict."""
    nodes, reserved = make_nodes(count)
    culprit = count * RANKS_PER_NODE * 3 // 4 + 1
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(PROCESSES)]
    children = [
        context.Process(target=simulate, args=(nodes, part, fault, culprit, theirs), daemon=True)
        for part, (_, theirs) in enumerate(pipes)
    ]

    def gather() -> list[Any]:
        if not all(ours.poll(300) for ours, _ in pipes):
            raise CommandError("a part of the simulation does not answer")
        return [each for ours, _ in pipes for each in ours.recv()]

    try:
        for child in children:
            child.start()
        rates, began = gather(), time.monotonic() + STALL_LEAD * (fault == "stalled")
        for ours, _ in pipes:
            ours.send(began)
        told = gather()
    finally:
        for child in children:
            child.kill()
            child.join()
        for each in reserved:
            each.close()
    verdicts = {(kind, culprits) for kind, culprits, _ in told}
    if len(told) < count or verdicts != {(fault, (culprit,))}:
        raise CommandError(f"{fault} of rank {culprit}: {len(told)} nodes were told {verdicts}")
    return rates, max(moment for _, _, moment in told) - began


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--nodes", type=options.positive_int, default=2048, help="of the large job")
    parser.add_argument("--small", type=options.positive_int, default=512, help="of the small one")
    args = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    print(f"On {len(os.sched_getaffinity(0))} cores, {RANKS_PER_NODE} ranks a node", flush=True)
    busiest: dict[int, float] = {}
    is_timely = True
    for count, fault in [(args.small, FAULTS[0]), *((args.nodes, fault) for fault in FAULTS)]:
        rates, seconds = measure(count, fault)
        busiest[count] = max(busiest.get(count, 0), *rates)
        is_timely &= seconds < VERDICT_FLOOR
        print(
            f"{count:5} nodes, calm: {sum(rates) / count:6,.0f} B/s a node, {max(rates):7,.0f} the"
            f" busiest. {fault:<8} told to all after {seconds:.2f} s",
            against(f"floor {VERDICT_FLOOR} s", seconds < VERDICT_FLOOR),
            flush=True,
        )
    growth = busiest[args.nodes] / busiest[args.small]
    print(
        f"Traffic grows {growth:.2f}x", against(f"floor {TRAFFIC_GROWTH}x", growth < TRAFFIC_GROWTH)
    )
    return is_timely and growth < TRAFFIC_GROWTH


if __name__ == "__main__":
    run_benchmark(main)
