"""Compare hccl's collectives with Gloo's and Open MPI's, all called from Python.

The contenders take turns over several rounds, and the median counts. A turn is a job of its own,
so the others have no process that could use the CPU. Needs Open MPI and mpi4py, and matplotlib
for --plot. The exit status is 1 if a result is wrong or a job fails, not if a floor is missed.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

import torch_npu
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn
from torch_npu._local_job import Member
from torch_npu.cli import _launch, _options
from torch_npu.cli._bench.cases import Case
from torch_npu.cli._bench.measure import Communicator, Result, measure
from torch_npu.cli._bench.process_group import process_group
from torch_npu_watchdog.cli.errors import CommandError

TWO_NODES = "hccl-2-nodes"
TWO_NODE_RANKS = 8
CONTENDERS = {
    "hccl": "hccl",
    "gloo": "Gloo",
    "mpi": "Open MPI",
    TWO_NODES: f"hccl, 2 nodes of {TWO_NODE_RANKS // 2}",
}
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
SIZES = (64, 64 << 10, 1 << 20, 16 << 20)
TIMEOUT = timedelta(seconds=60)
CORES = len(os.sched_getaffinity(0))

# Microseconds per call, by case and contender.
Times = dict[Case, dict[str, float]]


@dataclass(frozen=True)
class Target:
    """A floor for a contender's speed over a peer's, in the cases from ``min_size`` up."""

    name: str
    contender: str
    peer: str
    floor: float
    combine: Callable[[list[float]], float] = statistics.geometric_mean
    min_size: int = 0

    def speedups(self, times: Times) -> list[float]:
        """The peer's time over the contender's, in each case that both have run."""
        return [
            row[self.peer] / row[self.contender]
            for case, row in times.items()
            if case.size >= self.min_size and self.peer in row and self.contender in row
        ]


TARGETS = (
    Target("hccl over Gloo, geometric mean", "hccl", "gloo", 15),
    Target("hccl over Gloo, minimum", "hccl", "gloo", 2, combine=min),
    Target("hccl over Open MPI from 1 MiB, geometric mean", "hccl", "mpi", 1.5, min_size=1 << 20),
    Target("hccl on 2 nodes over flat Gloo, geometric mean", TWO_NODES, "gloo", 2),
)


class MpiCommunicator:
    """MPI_COMM_WORLD through mpi4py's buffer API, as a ``Communicator``."""

    def __init__(self) -> None:
        # Importing this module starts MPI, which only MPI's own ranks may do.
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank: int = self._world.rank
        self.ranks: int = self._world.size

    def copy_in(self, values: torch.Tensor) -> torch.Tensor:
        # NumPy's own memory, with the huge pages that an mpi4py user would get.
        return torch.from_numpy(values.numpy().copy())

    def bind(self, op: str, output: torch.Tensor, source: torch.Tensor) -> Callable[[], object]:
        # Naming the type spares mpi4py from working it out at every call.
        send, receive = ([tensor.numpy(), self._mpi.FLOAT] for tensor in (source, output))
        # Open MPI 4.1 is much slower at large sizes with Reduce_scatter_block than with shares.
        shares = [output.numel()] * self.ranks
        return {
            "all_reduce": partial(self._world.Allreduce, self._mpi.IN_PLACE, receive),
            "all_gather": partial(self._world.Allgather, send, receive),
            "reduce_scatter": partial(self._world.Reduce_scatter, send, receive, shares),
            "all_to_all": partial(self._world.Alltoall, send, receive),
        }[op]

    def barrier(self) -> None:
        self._world.Barrier()

    def synchronize(self) -> None:
        """MPI's blocking calls leave nothing to wait for."""

    def share(self, value: float) -> list[float]:
        return list(self._world.allgather(value))


def cases_for(args: argparse.Namespace, ranks: int) -> list[Case]:
    """Every operation at every size that the options name."""
    return [Case.of_size(op, size, torch.float32, ranks) for op in args.ops for size in args.sizes]


def measure_all(args: argparse.Namespace, comm: Communicator, ranks: int) -> list[Result]:
    """Do one rank's part of a turn."""
    return [measure(comm, case, args.time_ms / 1000) for case in cases_for(args, ranks)]


def torch_rank(args: argparse.Namespace, contender: str, member: Member) -> list[Result]:
    """One rank of a turn of hccl or Gloo."""
    if contender == TWO_NODES:
        os.environ["TORCH_NPU_NODE_ID"] = str(member.rank // (TWO_NODE_RANKS // 2))
    with process_group("gloo" if contender == "gloo" else "hccl", member, TIMEOUT) as comm:
        return measure_all(args, comm, member.ranks)


def mpi_rank(args: argparse.Namespace) -> None:
    """One rank of a turn of Open MPI. Rank 0 writes the results to a file."""
    comm = MpiCommunicator()
    results = measure_all(args, comm, comm.ranks)
    if comm.rank == 0:
        args.mpi_output.write_text(json.dumps([asdict(result) for result in results]))


def mpi_turn(ranks: int, timeout: timedelta) -> list[Result]:
    """Run this script again under mpirun, and return what it has measured."""
    mpirun = ["mpirun", "-n", str(ranks), "--host", f"localhost:{CORES}"]
    if ranks > CORES:
        # Otherwise ranks that wait spin on the cores that the others need.
        mpirun += ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    if os.geteuid() == 0:
        mpirun.append("--allow-run-as-root")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        # Under `-m mpi4py` an exception on one rank ends the job instead of hanging it.
        script = [sys.executable, "-m", "mpi4py", "-m", __spec__.name, *sys.argv[1:]]
        script.append(f"--mpi-output={output}")
        _launch.run_command([*mpirun, *script], timeout, _launch.ONE_MACHINE_ENV)
        return [Result(**fields) for fields in json.loads(output.read_text())]


def take_turns(args: argparse.Namespace) -> dict[Case, dict[str, list[float]]]:
    """Return every round's microseconds per call, by case and contender."""
    samples: dict[Case, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, ranks in itertools.product(range(args.rounds), args.ranks):
        cases = cases_for(args, ranks)
        timeout = TIMEOUT + timedelta(milliseconds=2 * args.time_ms)
        order = [name for name in args.contenders if name != TWO_NODES or ranks == TWO_NODE_RANKS]
        for contender in in_turn(order, number):
            print(f"round {number + 1}/{args.rounds}: {contender}, {ranks} ranks", file=sys.stderr)
            if contender == "mpi":
                results = mpi_turn(ranks, timeout * len(cases))
            else:
                work = partial(torch_rank, args, contender)
                results = _launch.run_ranks(work, ranks, timeout, steps=len(cases))
            for case, result in zip(cases, results, strict=True):
                if result.wrong:
                    raise CommandError(f"{contender} got {result.wrong} elements wrong in {case}")
                samples[case][contender].append(result.time_us)
    return samples


def print_cases(times: Times, contenders: list[str]) -> None:
    """Print a row of times and speed-ups for each case."""
    pairs = dict.fromkeys((target.peer, target.contender) for target in TARGETS)
    ratios = {
        f"{peer}/{ours}": (peer, ours) for peer, ours in pairs if {peer, ours} <= {*contenders}
    }
    widths = {name: max(len(name), 9) + 2 for name in (*contenders, *ratios)}
    print(f"ranks {'operation':<15}{'size':>9}", *(name.rjust(widths[name]) for name in widths))
    for case, row in times.items():
        cells = {name: f"{time:.1f}" for name, time in row.items()}
        for name, (peer, ours) in ratios.items():
            if peer in row and ours in row:
                cells[name] = f"{row[peer] / row[ours]:.2f}x"
        print(
            f"{case.ranks:>5} {case.op:<15}{_options.format_size(case.size):>9}",
            *(cells.get(name, "-").rjust(width) for name, width in widths.items()),
        )


def summarize(times: Times) -> list[dict[str, object]]:
    """Print and return the figures for the targets whose contenders both ran."""
    summary = []
    for target in TARGETS:
        if speedups := target.speedups(times):
            value = target.combine(speedups)
            print(
                f"{target.name:<48}{value:7.2f}x over {len(speedups):2} cases",
                against(f"floor {target.floor:g}x", value >= target.floor),
            )
            summary.append({"name": target.name, "speedup": value, "floor": target.floor})
    return summary


def plot(times: Times, title: str, path: Path) -> None:
    """Draw one panel per rank count and operation, of time against size."""
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    ranks = sorted({case.ranks for case in times})
    ops = list(dict.fromkeys(case.op for case in times))
    figure = Figure(figsize=(max(2.7 * len(ops), 8), 2.6 * len(ranks) + 0.9), layout="constrained")
    panels = figure.subplots(len(ranks), len(ops), sharey=True, squeeze=False)
    # Colours that colour-blind readers can tell apart, and markers for those who print.
    colors = ("#0072b2", "#d55e00", "#009e73", "#56b4e9")
    styles = dict(zip(CONTENDERS, zip(("o-", "s-", "^-", "D--"), colors, strict=True), strict=True))
    lines = {}
    for (count, op), panel in zip(itertools.product(ranks, ops), panels.flat, strict=True):
        rows = {
            case.size: row for case, row in times.items() if (case.ranks, case.op) == (count, op)
        }
        sizes = sorted(rows)
        for name in rows[sizes[0]]:
            shape, color = styles[name]
            values = [rows[size][name] for size in sizes]
            (lines[CONTENDERS[name]],) = panel.semilogy(values, shape, color=color, markersize=5)
        panel.set_title(f"{op}, {count} ranks", fontsize=11)
        panel.set_xticks(range(len(sizes)), map(_options.format_size, sizes), fontsize=9)
        panel.yaxis.set_major_formatter(
            lambda us, _: f"{us:g} µs" if us < 1000 else f"{us / 1000:g} ms"
        )
        panel.tick_params(which="minor", left=False)
        panel.grid(axis="y", alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=150)


def parse_args() -> argparse.Namespace:
    """Read the options, and refuse those that this machine cannot serve."""
    parser = argparse.ArgumentParser(description=__doc__)
    for option, item, default in (
        ("--contenders", _options.one_of(CONTENDERS), tuple(CONTENDERS)),
        ("--ranks", _options.positive_int, (2, 8)),
        ("--ops", _options.one_of(OPERATIONS), OPERATIONS),
        ("--sizes", _options.byte_size, SIZES),
    ):
        shown = f"default: {','.join(map(str, default))}"
        parser.add_argument(option, action=_options.ListOf, item=item, default=default, help=shown)
    parser.add_argument("--rounds", type=_options.positive_int, default=3, help="default: 3")
    parser.add_argument(
        "--time-ms", type=_options.positive_int, default=100, help="per timed loop (default: 100)"
    )
    parser.add_argument("--json", type=_options.output_file, metavar="FILE", help="write all times")
    parser.add_argument("--plot", type=_options.output_file, metavar="FILE", help=".svg or .png")
    parser.add_argument("--mpi-output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if "mpi" in args.contenders and not (
        shutil.which("mpirun") and importlib.util.find_spec("mpi4py")
    ):
        parser.error("install Open MPI and mpi4py, or leave mpi out of --contenders")
    if list(args.contenders) == [TWO_NODES] and TWO_NODE_RANKS not in args.ranks:
        parser.error(f"{TWO_NODES} runs at {TWO_NODE_RANKS} ranks only: add that to --ranks")
    if args.plot and args.plot.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--plot {args.plot} must end in .svg or .png")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    return args


def main() -> None:
    """Measure all contenders, and report them against the floors."""
    args = parse_args()
    if args.mpi_output:
        mpi_rank(args)
        return
    samples = take_turns(args)
    times = {
        case: {name: statistics.median(values) for name, values in row.items()}
        for case, row in samples.items()
    }
    contenders = [name for name in CONTENDERS if any(name in row for row in times.values())]
    driver = torch_npu.driver_name() if {"hccl", TWO_NODES} & {*contenders} else None
    setting = f"float32, {CORES} cores" + (f", hccl on the {driver} driver" if driver else "")
    print(f"Microseconds per call, median of {args.rounds} rounds ({setting})")
    print_cases(times, contenders)
    summary = summarize(times)
    if args.json:
        cases = [
            {"ranks": case.ranks, "op": case.op, "size_bytes": case.size}
            | {"median_us": times[case], "rounds_us": rounds}
            for case, rounds in samples.items()
        ]
        report = {"driver": driver, "cores": CORES, "summary": summary, "cases": cases}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.plot:
        plot(times, f"Time per call from Python, lower is better ({setting})", args.plot)


if __name__ == "__main__":
    run_benchmark(main)
