"""Plant seeded faults in real jobs, and score the watchdog's verdicts and their delays.

Half of the jobs use hccl and half Gloo. One in ten runs under torchrun, with an agent per node, and
in the others rank 0 hosts the store. Gloo then meets some of the same faults with no watchdog, and
without torchrun, whose SIGTERM would hide its errors.
The exit status is 1 if a floor is missed.
"""

import argparse
import json
import math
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

from benchmarks.outcome import against, run_benchmark
from benchmarks.watchdog import drill_rank
from benchmarks.watchdog.drill_rank import UNWATCHED_TIMEOUT_SECONDS, Drill
from benchmarks.watchdog.job import START_SECONDS, Job, start_job, wait_until
from torch_npu.cli import _options

VARIANTS = {
    "dead": ("kill", "segfault", "exception", "exit", "kill_node"),
    "mismatch": ("operation", "count", "dtype", "reduction", "root"),
    "stalled": ("gil", "sleep", "new_group"),
    "frozen": ("stop",),
    "unreachable": ("stop_node",),
    "deadlock": ("recv", "send"),
    "nonfinite": ("nan",),
    "straggler": ("slow",),
}
PROVABLE = ("dead", "mismatch", "nonfinite")
BACKENDS = ("hccl", "gloo")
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
    *("aa", "aaa", "aaa", "aaaa", "aaaaaa", "aaaaaaaa"),
    *("aabb", "abab", "aaabbb", "abc", "aabbcc", "abcd", "aabcd", "aabbccdd"),
)
MARGIN_SECONDS = 8  # Beyond the limit.
ONE_NODE, ACROSS_NODES, AFTER_LIMIT = 1, 2, 2  # The floors of the 95th percentile, in seconds.


@dataclass
class Result:
    drill: Drill
    is_right: bool
    delay: float | None  # None if somebody was never told.
    details: str = ""

    @property
    def floor(self) -> float:
        if self.drill.kind not in PROVABLE:
            return AFTER_LIMIT
        return ONE_NODE if len(set(self.drill.nodes)) == 1 else ACROSS_NODES

    @property
    def is_timely(self) -> bool:
        return self.delay is not None and self.delay <= self.floor


def plan(number: int, seed: int, kinds: list[str]) -> Drill:
    choices = random.Random(f"{seed}/{number}")
    turns = kinds + [kind for kind in kinds if kind in ("dead", "mismatch")]  # They have more ways.
    turn, place = divmod(number, len(turns))
    kind, backend = turns[place], BACKENDS[(turn + place) % 2]
    variant, torchrun = choices.choice(VARIANTS[kind]), choices.random() < 0.1
    while True:
        nodes = choices.choice(TORCHRUN_LAYOUTS if torchrun else FORKED_LAYOUTS)
        culprit = 0 if choices.random() < 0.2 else choices.randrange(len(nodes))
        mates = [rank for rank, node in enumerate(nodes) if node == nodes[culprit]]
        if not variant.endswith("_node") or len(mates) < len(
            nodes
        ):  # Somebody must be left to miss it.
            break
    actors = mates if variant.endswith("_node") else [culprit]
    if kind == "deadlock":
        actors = sorted([culprit, choices.choice([r for r in range(len(nodes)) if r != culprit])])
    ways = ["item", "synchronize"] + ["chain"] * (kind not in ("mismatch", "straggler"))
    step, waiting = choices.randrange(3, 10), choices.choice(ways)
    return Drill(number, backend, kind, variant, nodes, torchrun, actors, step, waiting)


def culprits_of(drill: Drill) -> list[int]:
    is_tie = drill.kind == "mismatch" and len(drill.nodes) == 2
    return [0, 1] if is_tie else drill.actors


def survivors_of(drill: Drill) -> list[int]:
    actors_go_on = drill.kind in ("mismatch", "nonfinite", "deadlock", "straggler")
    return [rank for rank in range(len(drill.nodes)) if actors_go_on or rank not in drill.actors]


def describe(drill: Drill) -> str:
    return (
        f"drill {drill.number}: {drill.kind} ({drill.variant}) of {drill.actors} in {drill.nodes},"
        f" {drill.backend}, {'torchrun' if drill.torchrun else 'forked'}, waits in {drill.waiting}"
    )


def command_of(drill: Drill) -> list[str]:
    return [drill_rank.__file__, json.dumps(asdict(drill))]


def await_fault(job: Job) -> float | None:
    wait_until(lambda: job.notes("fault") or job.has_ended(), START_SECONDS)
    return min((each["time"] for each in job.notes("fault")), default=None)


def run_watched(drill: Drill) -> Result:
    settings = {
        "TORCH_NPU_WATCHDOG": "all",
        "TORCH_HCCL_STALL_WARN_SEC": str(STALL_SECONDS),
        "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": str(HEARTBEAT_SECONDS),
        "TORCH_HCCL_NAN_CHECK": str(int(drill.kind == "nonfinite")),
    }
    with start_job(command_of(drill), drill.nodes, drill.torchrun, settings) as job:
        if await_fault(job) is None:
            return Result(drill, False, None, f"The job never reached its fault.\n{job.output()}")
        limit = LIMITS.get(drill.kind, 0)
        wait_until(lambda: None not in told(job, drill) or job.has_ended(), limit + MARGIN_SECONDS)
        times, incidents, errors = told(job, drill), incidents_of(job), job.notes("error")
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
            (each["kind"], each["culprit_ranks"]) == (drill.kind, culprits) for each in incidents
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


def incidents_of(job: Job) -> list[dict[str, Any]]:
    """Without the true warnings about ranks that a busy machine has started late."""
    late_start = "not joined the creation of group '0'"
    return [each for each in job.incidents() if each["fatal"] or late_start not in each["summary"]]


def told(job: Job, drill: Drill) -> list[float | None]:
    """When each survivor had the verdict.

    A fatal one must be raised. A warning counts once it is in the node's incident file, and so does
    a fatal one for a rank that torchrun has ended with its SIGTERM, or that Gloo has aborted.
    """
    raised = {each["rank"]: each["time"] for each in job.notes("error")}
    written: dict[str, float] = {}
    for each in sorted(incidents_of(job), key=lambda each: each["written"]):
        may_be_ended = drill.torchrun or (drill.backend, drill.kind) == ("gloo", "mismatch")
        if not each["fatal"] or (may_be_ended and job.has_ended(each["node"])):
            written.setdefault(each["node"], each["written"])
    return [raised.get(rank, written.get(drill.nodes[rank])) for rank in survivors_of(drill)]


def run_unwatched(drill: Drill) -> Result:
    drill = replace(drill, backend="gloo", torchrun=False)
    survivors = survivors_of(drill)

    def errors() -> list[dict[str, Any]]:
        return [each for each in job.notes("error") if each["rank"] in survivors]

    with start_job(command_of(drill), drill.nodes, False, {"TORCH_NPU_WATCHDOG": "0"}) as job:
        fault = await_fault(job)
        timeout = 2 * UNWATCHED_TIMEOUT_SECONDS
        wait_until(lambda: len(errors()) == len(survivors) or job.has_ended(), timeout)
        got = errors()
    named = {int(rank) for each in got for rank in re.findall(r"\b[Rr]ank (\d+)", each["text"])}
    all_told = fault is not None and len(got) == len(survivors)
    delay = max(each["time"] for each in got) - fault if all_told else None
    return Result(drill, named == set(culprits_of(drill)), delay)


def run_and_tell(drill: Drill, verbose: bool) -> Result:
    result = run_watched(drill)
    delay = "not all told" if result.delay is None else f"{result.delay:+.2f} s"
    outcome = "WRONG" if not result.is_right else "right" if result.is_timely else "LATE"
    details = f"\n{result.details}" if verbose or outcome != "right" else ""
    print(f"{describe(drill)}: {outcome}, {delay}{details}", file=sys.stderr, flush=True)
    return result


def percentile_95(results: list[Result]) -> float:
    values = sorted(math.inf if each.delay is None else each.delay for each in results)
    return values[math.ceil(0.95 * len(values)) - 1]


def delays(results: list[Result]) -> str:
    values = [math.inf if each.delay is None else each.delay for each in results]
    return f"{statistics.median(values):6.2f} {percentile_95(results):6.2f} {max(values):6.2f}"


def print_table(ours: list[Result], unwatched: list[Result]) -> bool:
    """Returns whether every row meets its floor, and every survivor was told."""

    def label(result: Result) -> str:
        drill = result.drill
        where = ", one node" if len(set(drill.nodes)) == 1 else ", across nodes"
        return drill.kind + where * (drill.kind in PROVABLE)

    print("Seconds until every survivor is told: from a provable fault, or else from the limit.\n")
    print(f"{'':<30}{'right':>9} median    p95    max")
    met = []
    for name, backend in sorted({(label(each), each.drill.backend) for each in ours}):
        rows = [each for each in ours if (label(each), each.drill.backend) == (name, backend)]
        right = f"{sum(each.is_right for each in rows)}/{len(rows)}"
        all_told = all(each.delay is not None for each in rows)
        met.append(all_told and percentile_95(rows) <= rows[0].floor)
        floor = against(f"floor {rows[0].floor} s", met[-1])
        print(f"{name:<25}{backend:<5}{right:>9} {delays(rows)} {floor}")
    print(f"\nGloo with no watchdog, and a timeout of {UNWATCHED_TIMEOUT_SECONDS} s")
    print(f"{'':<14}every survivor has an error, after (median); culprit named")
    for kind in sorted({each.drill.kind for each in unwatched}):
        rows = [each for each in unwatched if each.drill.kind == kind]
        times = [each.delay for each in rows if each.delay is not None]
        after = f"{statistics.median(times):.2f} s" if times else "-"
        named = sum(each.is_right for each in rows)
        print(f"{kind:<14}{len(times)}/{len(rows)}, {after}; {named}/{len(rows)}")
    return all(met)


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--count", type=_options.positive_int, default=1000, help="drills")
    parser.add_argument("--seed", type=int, default=0, help="seed of the faults")
    parser.add_argument(
        "--kinds",
        action=_options.ListOf,
        item=_options.one_of(VARIANTS),
        default=list(VARIANTS),
        help="kinds of fault",
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="repeat just these drills")
    parser.add_argument("--unwatched", type=int, default=40, help="how many Gloo meets alone")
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
        gloo = list(pool.map(run_unwatched, drills[: max(args.unwatched, 0)]))
    finally:
        pool.shutdown(cancel_futures=True)

    print(
        f"{len(drills)} drills with seed {args.seed} in {time.monotonic() - start:.0f} s, on"
        f" {len(os.sched_getaffinity(0))} cores, {args.at_once} at a time:"
        f" {sum(drill.torchrun for drill in drills)} under torchrun,"
        f" {sum(len(set(drill.nodes)) > 1 for drill in drills)} across nodes,"
        f" {sum(0 in drill.actors for drill in drills)} with rank 0 at fault"
    )
    is_timely = print_table(ours, gloo)
    right = sum(result.is_right for result in ours)
    print(f"\nRight kind and culprit: {right} of {len(ours)}", end=" ")
    print(against("floor 100%", right == len(ours)))
    misses = [result for result in ours if not (result.is_right and result.is_timely)]
    for result in misses:
        print(f"{'Late' if result.is_right else 'Wrong'}: {describe(result.drill)}")
    return is_timely and right == len(ours)


if __name__ == "__main__":
    run_benchmark(main)
