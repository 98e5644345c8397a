"""Compare hccl's collectives with three MPIs', Gloo's, a bare loop and a backend that does nothing.

All are called from Python. In each case they take turns of a few milliseconds, while the others'
ranks sleep, and the median of the rounds counts. Needs a C++ compiler, Debian's Open MPI and
mpi4py, and matplotlib for --plot. It installs the other MPIs under build/. The exit status is 1 if
a result is wrong or a job fails, not if a floor is missed.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import statistics
import sys
from collections import defaultdict

import torch

import torch_npu
from benchmarks.distributed.collectives import floors
from benchmarks.distributed.collectives.contenders import CONTENDERS, MPIS, TWO_NODES
from benchmarks.distributed.collectives.job import CORES, OPERATIONS, Job
from benchmarks.distributed.collectives.plot import plot
from benchmarks.load import busy_loops
from benchmarks.outcome import run_benchmark
from benchmarks.turns import in_turn
from torch_npu.cli import _options
from torch_npu.cli._bench.cases import Case
from torch_npu_watchdog.cli.errors import CommandError

SIZES = (64, 64 << 10, 1 << 20, 16 << 20)
DTYPES = ("float32", "bfloat16")


def time_case(case: Case, jobs: dict[str, Job], args: argparse.Namespace) -> dict[str, list[float]]:
    """Return every round's microseconds per call, by contender."""
    times = defaultdict(list)
    for job in jobs.values():
        job.prepare(case, args.time_ms / 1000)
    for number in range(args.rounds):
        for name in in_turn(jobs, number):
            times[name].append(jobs[name].time())
    for name, job in jobs.items():
        if wrong := job.count_wrong():
            raise CommandError(f"{name} gets {wrong} elements wrong in {case}")
    return times


def take_turns(args: argparse.Namespace) -> dict[Case, dict[str, list[float]]]:
    """Return every round's microseconds per call, by case and contender."""
    samples: dict[Case, dict[str, list[float]]] = {}
    for ranks in args.ranks:
        cases = [
            Case.of_size(op, size, getattr(torch, dtype), ranks)
            for dtype, size, op in itertools.product(args.dtypes, args.sizes, args.ops)
        ]
        with contextlib.ExitStack() as stack:
            print(f"{ranks} ranks", file=sys.stderr)
            jobs = {
                name: stack.enter_context(CONTENDERS[name].start(ranks))
                for name in args.contenders
                if any(map(CONTENDERS[name].takes, cases))
            }
            for case in cases:
                if names := [name for name in jobs if CONTENDERS[name].takes(case)]:
                    samples[case] = time_case(case, {name: jobs[name] for name in names}, args)
    if not samples:
        raise CommandError("none of those contenders takes any of those cases")
    return samples


def dtype_of(case: Case) -> str:
    """As the options name it."""
    return str(case.dtype).removeprefix("torch.")


def print_cases(times: floors.Times) -> None:
    """Print a row of times for each case."""
    names = [name for name in CONTENDERS if any(name in row for row in times.values())]
    print(f"ranks {'operation':<15}{'dtype':<9}{'size':>7}", *(f"{name:>12}" for name in names))
    for case, row in times.items():
        print(
            f"{case.ranks:>5} {case.op:<15}{dtype_of(case):<9}{_options.format_size(case.size):>7}",
            *(f"{row[name]:12.1f}" if name in row else f"{'-':>12}" for name in names),
        )


def parse_args() -> argparse.Namespace:
    """Read the options, and refuse those that this machine cannot serve."""
    parser = argparse.ArgumentParser(description=__doc__)
    for option, item, default in (
        ("--contenders", _options.one_of(CONTENDERS), tuple(CONTENDERS)),
        ("--ranks", _options.positive_int, (2, 4, 8)),
        ("--ops", _options.one_of(OPERATIONS), OPERATIONS),
        ("--sizes", _options.byte_size, SIZES),
        ("--dtypes", _options.one_of(DTYPES), DTYPES),
    ):
        shown = f"default: {','.join(map(str, default))}"
        parser.add_argument(option, action=_options.ListOf, item=item, default=default, help=shown)
    parser.add_argument("--rounds", type=_options.positive_int, default=9, help="default: 9")
    parser.add_argument(
        "--time-ms", type=_options.positive_int, default=10, help="per timed loop (default: 10)"
    )
    parser.add_argument(
        "--busy-loops", type=int, default=0, help="neighbours that keep a core busy (default: 0)"
    )
    parser.add_argument("--json", type=_options.output_file, metavar="FILE", help="write all times")
    parser.add_argument("--plot", type=_options.output_file, metavar="FILE", help=".svg or .png")
    args = parser.parse_args()

    if MPIS.keys() & args.contenders and not importlib.util.find_spec("mpi4py"):
        parser.error("install mpi4py, or leave the MPIs out of --contenders")
    if args.plot and args.plot.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--plot {args.plot} must end in .svg or .png")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    return args


def main() -> None:
    """Measure all contenders, and report them against the floors."""
    args = parse_args()
    with busy_loops(args.busy_loops):
        samples = take_turns(args)
    times = {
        case: {name: statistics.median(values) for name, values in row.items()}
        for case, row in samples.items()
    }
    driver = torch_npu.driver_name() if {"hccl", TWO_NODES} & {*args.contenders} else None
    setting = f"{CORES} cores" + (f", hccl on the {driver} driver" if driver else "")
    print(f"Microseconds per call, median of {args.rounds} rounds ({setting})")
    print_cases(times)
    summary = floors.report(times)
    if args.json:
        cases = [
            {"ranks": case.ranks, "op": case.op, "dtype": dtype_of(case), "size_bytes": case.size}
            | {"median_us": times[case], "rounds_us": rounds}
            for case, rounds in samples.items()
        ]
        report = {"driver": driver, "cores": CORES, "summary": summary, "cases": cases}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.plot:
        shown = {case: row for case, row in times.items() if dtype_of(case) == args.dtypes[0]}
        title = f"Time per call from Python, lower is better ({args.dtypes[0]}, {setting})"
        plot(shown, title, args.plot)


if __name__ == "__main__":
    run_benchmark(main)
