"""Plant seeded faults in real jobs, and score the watchdog's verdicts and their delays.

Half of the jobs run under torchrun, with an agent per node. In the others rank 0 hosts the store.
Gloo then meets some of the same faults, without torchrun, whose SIGTERM would hide its errors.
The exit status is 1 if a floor is missed.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import watchdog_drill_rank
from outcome import against, run_benchmark
from watchdog_drill_rank import TIMEOUT_SECONDS, Drill
from watchdog_job import START_SECONDS, Job, start_job, wait_until

from torch_npu.cli import _options

VARIANTS = {
    "dead": ("kill", "segfault", "exception", "exit"),
    "mismatch": ("operation", "count", "dtype", "reduction", "root"),
    "stalled": ("gil", "sleep", "new_group"),
    "frozen": ("stop",),
    "unreachable": ("vanish",),
    "deadlock": ("recv", "send"),
    "nonfinite": ("nan",),
    "straggler": ("slow",),
}
AT_ONCE = ("dead", "mismatch")
STALL_SECONDS, HEARTBEAT_SECONDS, WARNING_SECONDS = 3, 2, 5
# When a report is due, after the fault. A straggler notes the end of its twentieth slow step.
LIMITS = {
    "stalled": STALL_SECONDS,
    "frozen": HEARTBEAT_SECONDS,
    "unreachable": HEARTBEAT_SECONDS,
    "deadlock": WARNING_SECONDS,
}
TORCHRUN_LAYOUTS = ("aa", "aaa", "aaa", "aaaa", "ab", "aab", "abb", "aabb")
FORKED_LAYOUTS = (
    "aa",
    "aaa",
    "aaaa",
    "aaaaaa",
    "aaaaaaaa",
    "aabb",
    "abab",
    "abc",
    "aaabbb",
    "aabbcc",
)
PATIENCE_SECONDS = 8  # Beyond the limit.
ONE_NODE, ACROSS_NODES, AFTER_LIMIT = 1, 3, 2  # The floors, in seconds.


@dataclass
class Result:
    drill: Drill
    is_right: bool
    delay: float | None  # None if somebody was never told.
    details: str = ""

    @property
    def floor(self) -> float:
        if self.drill.kind not in AT_ONCE:
            return AFTER_LIMIT
        return ONE_NODE if len(set(self.drill.nodes)) == 1 else ACROSS_NODES

    @property
    def is_timely(self) -> bool:
        return self.delay is not None and self.delay <= self.floor


def plan(number: int, seed: int, kinds: list[str]) -> Drill:
    choices = random.Random(f"{seed}/{number}")
    # Each kind comes up with and without torchrun, and those with floors of their own twice.
    turns = kinds + [kind for kind in kinds if kind in AT_ONCE]
    turn, place = divmod(number, len(turns))
    kind, torchrun = turns[place], (turn + place) % 2 == 1
    variant = VARIANTS[kind][(turn // 2 + place // len(kinds) * 2) % len(VARIANTS[kind])]
    while True:
        nodes = choices.choice(TORCHRUN_LAYOUTS if torchrun else FORKED_LAYOUTS)
        culprit = 0 if choices.random() < 0.2 else choices.randrange(len(nodes))
        mates = [rank for rank, node in enumerate(nodes) if node == nodes[culprit]]
        # A node whose only rank stops has vanished, and one node alone has nobody to miss it.
        if not (kind == "frozen" and mates == [culprit]) and not (
            kind == "unreachable" and len(mates) == len(nodes)
        ):
            break
    actors = mates if kind == "unreachable" else [culprit]
    if kind == "deadlock":
        actors = sorted([culprit, choices.choice([r for r in range(len(nodes)) if r != culprit])])
    ways = ["item", "synchronize"] + ["chain"] * (kind not in ("mismatch", "straggler"))
    step, waiting = choices.randrange(3, 10), choices.choice(ways)
    return Drill(number, kind, variant, nodes, torchrun, actors, step, waiting)


def culprits_of(drill: Drill) -> list[int]:
    is_tie = drill.kind == "mismatch" and len(drill.nodes) == 2
    if silences_store(drill) and not drill.torchrun:
        return [0]  # From outside, its node's other ranks may be fine.
    return [0, 1] if is_tie else drill.actors


def silences_store(drill: Drill) -> bool:
    """Then the other nodes can tell only that the store's host is unreachable."""
    stops_host = drill.kind == "unreachable" or (drill.kind == "frozen" and not drill.torchrun)
    return stops_host and 0 in drill.actors and len(set(drill.nodes)) > 1


def kind_on(node: str, drill: Drill) -> str:
    return "unreachable" if silences_store(drill) and node != drill.nodes[0] else drill.kind


def limit_of(drill: Drill) -> float:
    # Losing the store ends no job by itself, so the heartbeat limit does not apply.
    return WARNING_SECONDS if silences_store(drill) else LIMITS.get(drill.kind, 0)


def survivors_of(drill: Drill) -> list[int]:
    actors_go_on = drill.kind in ("mismatch", "nonfinite", "deadlock", "straggler")
    return [rank for rank in range(len(drill.nodes)) if actors_go_on or rank not in drill.actors]


def describe(drill: Drill) -> str:
    return (
        f"drill {drill.number}: {drill.kind} ({drill.variant}) of {drill.actors} in {drill.nodes},"
        f" {'torchrun' if drill.torchrun else 'forked'}, waiting in {drill.waiting}"
    )


def command_of(drill: Drill, backend: str) -> list[str]:
    return [watchdog_drill_rank.__file__, json.dumps(asdict(drill)), backend]


def await_fault(job: Job) -> float | None:
    wait_until(lambda: job.notes("fault") or job.has_ended(), START_SECONDS)
    return min((each["time"] for each in job.notes("fault")), default=None)


def run_hccl(drill: Drill) -> Result:
    settings = {
        "TORCH_HCCL_STALL_WARN_SEC": str(STALL_SECONDS),
        "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": str(HEARTBEAT_SECONDS),
        "TORCH_HCCL_NAN_CHECK": str(int(drill.kind == "nonfinite")),
    }
    with start_job(command_of(drill, "hccl"), drill.nodes, drill.torchrun, settings) as job:
        if await_fault(job) is None:
            return Result(drill, False, None, f"The job never reached its fault.\n{job.output()}")
        limit = limit_of(drill)
        wait_until(
            lambda: None not in told(job, drill) or job.has_ended(), limit + PATIENCE_SECONDS
        )
        times, incidents, errors = told(job, drill), job.incidents(), job.notes("error")
        due = max(each["time"] for each in job.notes("limit") or job.notes("fault")) + limit
        if drill.kind == "straggler" and not job.notes("limit"):
            due = time.time()  # Named before its twentieth step.
        output = job.output()

    culprits = culprits_of(drill)
    plural = "s" * (len(culprits) > 1)
    headline = re.compile(rf"{drill.kind}: culprit rank{plural} {', '.join(map(str, culprits))}\b")
    is_right = (
        bool(incidents)
        and all(
            (each["kind"], each["culprit_ranks"]) == (kind_on(each["node"], drill), culprits)
            for each in incidents
        )
        and all(each["type"] == "DistBackendError" for each in errors)
        and all(headline.match(each["text"]) for each in errors)
    )
    delay = None if None in times else max(moment or 0 for moment in times) - due
    lines = [f"node {each['node']}: {each['summary']}" for each in incidents]
    lines += [f"rank {each['rank']} got {each['type']}: {each['text'][:200]!r}" for each in errors]
    for rank, moment in zip(survivors_of(drill), times, strict=True):
        lines.append(f"rank {rank} told: {'never' if moment is None else f'{moment - due:+.2f} s'}")
    return Result(drill, is_right, delay, "\n".join([*lines, output[-4000:]]))


def told(job: Job, drill: Drill) -> list[float | None]:
    """When each survivor had the verdict.

    A fatal one must be raised. A warning counts once it is in the node's incident file, and so does
    a fatal one for a rank that torchrun has ended with its SIGTERM.
    """
    raised = {each["rank"]: each["time"] for each in job.notes("error")}
    written: dict[str, float] = {}
    for each in sorted(job.incidents(), key=lambda each: each["written"]):
        if not each["fatal"] or (drill.torchrun and job.has_ended(each["node"])):
            written.setdefault(each["node"], each["written"])
    return [raised.get(rank, written.get(drill.nodes[rank])) for rank in survivors_of(drill)]


def run_gloo(drill: Drill) -> Result:
    drill = replace(drill, torchrun=False)
    survivors = survivors_of(drill)

    def errors() -> list[dict[str, Any]]:
        return [each for each in job.notes("error") if each["rank"] in survivors]

    with start_job(command_of(drill, "gloo"), drill.nodes, False, {}) as job:
        fault = await_fault(job)
        patience = 2 * TIMEOUT_SECONDS["gloo"]
        wait_until(lambda: len(errors()) == len(survivors) or job.has_ended(), patience)
        got = errors()
    named = {int(rank) for each in got for rank in re.findall(r"\b[Rr]ank (\d+)", each["text"])}
    all_told = fault is not None and len(got) == len(survivors)
    delay = max(each["time"] for each in got) - fault if all_told else None
    return Result(drill, named == set(culprits_of(drill)), delay)


def run_and_tell(drill: Drill, verbose: bool) -> Result:
    result = run_hccl(drill)
    delay = "not all told" if result.delay is None else f"{result.delay:+.2f} s"
    outcome = "WRONG" if not result.is_right else "right" if result.is_timely else "LATE"
    details = f"\n{result.details}" if verbose or outcome != "right" else ""
    print(f"{describe(drill)}: {outcome}, {delay}{details}", file=sys.stderr, flush=True)
    return result


def delays(results: list[Result]) -> str:
    values = [result.delay for result in results if result.delay is not None]
    return (
        f"{statistics.median(values):6.2f} {max(values):6.2f}" if values else f"{'-':>6} {'-':>6}"
    )


def print_table(ours: list[Result], gloo: list[Result]) -> None:
    def label(result: Result) -> str:
        where = {ONE_NODE: ", one node", ACROSS_NODES: ", across nodes"}.get(int(result.floor), "")
        return result.drill.kind + where

    print(
        "Seconds until every survivor is told: from the fault for dead and mismatch, else from the"
        "\nlimit. For Gloo, from the fault until every survivor has an error, with a timeout of"
        f" {TIMEOUT_SECONDS['gloo']} s.\n"
    )
    print(f"{'':<24}{'right':>7} median    max{'':<21}| Gloo: error   named median    max")
    for name in sorted({label(result) for result in ours}):
        rows, peers = ([each for each in side if label(each) == name] for side in (ours, gloo))
        right = f"{sum(each.is_right for each in rows)}/{len(rows)}"
        floor = against(f"floor {rows[0].floor} s", all(each.is_timely for each in rows))
        errors = f"{sum(each.delay is not None for each in peers)}/{len(peers)}"
        named = f"{sum(each.is_right for each in peers)}/{len(peers)}"
        print(f"{name:<24}{right:>7} {delays(rows)} {floor:<20}", end="| ")
        print(f"{errors:>11} {named:>7} {delays(peers)}")


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--count", type=_options.positive_int, default=100, help="drills")
    parser.add_argument("--seed", type=int, default=0, help="seed of the faults")
    parser.add_argument(
        "--kinds",
        action=_options.ListOf,
        item=_options.one_of(VARIANTS),
        default=list(VARIANTS),
        help="kinds of fault",
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="repeat just these drills")
    parser.add_argument("--gloo", type=int, default=30, help="how many of them Gloo meets too")
    parser.add_argument("--at-once", type=_options.positive_int, default=3, help="jobs at a time")
    parser.add_argument("--verbose", action="store_true", help="show details of hits too")
    args = parser.parse_args()

    start = time.monotonic()
    drills = [
        plan(number, args.seed, list(args.kinds)) for number in args.only or range(args.count)
    ]
    pool = ThreadPoolExecutor(args.at_once)
    try:
        ours = list(pool.map(partial(run_and_tell, verbose=args.verbose), drills))
        gloo = list(pool.map(run_gloo, drills[: max(args.gloo, 0)]))
    finally:
        pool.shutdown(cancel_futures=True)

    print(
        f"{len(drills)} drills with seed {args.seed} in {time.monotonic() - start:.0f} s, on"
        f" {len(os.sched_getaffinity(0))} cores, {args.at_once} at a time:"
        f" {sum(drill.torchrun for drill in drills)} under torchrun,"
        f" {sum(len(set(drill.nodes)) > 1 for drill in drills)} across nodes,"
        f" {sum(0 in drill.actors for drill in drills)} with rank 0 at fault,"
        f" {sum(map(silences_store, drills))} of which silence the store"
    )
    print_table(ours, gloo)
    right = sum(result.is_right for result in ours)
    print(f"\nRight kind and culprit: {right / len(ours):.0%}", end=" ")
    print(against("floor 100%", right == len(ours)))
    misses = [result for result in ours if not (result.is_right and result.is_timely)]
    for result in misses:
        print(f"{'Late' if result.is_right else 'Wrong'}: {describe(result.drill)}")
    return not misses


if __name__ == "__main__":
    run_benchmark(main)
