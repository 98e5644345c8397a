"""Time what the profiler costs while it is off, after it has been used, and while it records."""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import torch_npu
from benchmarks.npu.device_step import training_step
from benchmarks.outcome import against
from torch_npu.cli import _options
from torch_npu.testing import Rank, run_ranks

LIMIT = 0.01  # Of the cheapest kernel and collective, for the hooks while they are off.
HERE = Path(__file__).parent
Samples = dict[str, dict[str, float]]


def hook_nanoseconds() -> list[float]:
    """From Python they would vanish in the noise, so a C++ loop calls them."""
    theirs, ours = Path(torch.__path__[0]), Path(torch_npu._C.__file__).parent / "lib"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "hooks")
        command = ["c++", "-std=c++20", "-O2"]
        command += [f"-I{HERE.parents[1] / 'csrc'}", f"-I{theirs}/include"]
        command += [str(HERE / "hooks.cpp"), "-o", str(program)]
        command += ["-Wl,--no-as-needed"]  # In a checkout, ours cannot find torch by itself.
        for libraries in (ours, theirs / "lib"):
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        subprocess.run([*command, "-ltorch_npu", "-ltorch_cpu", "-lc10"], check=True)
        return [float(each) for each in subprocess.check_output([program]).split()]


def microseconds(call: Callable[[], object], count: int) -> float:
    batches = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(count):
            call()
        batches.append(1e6 * (time.perf_counter() - start) / count)
    return min(batches)


def measure(me: Rank) -> Samples:
    torch.set_num_threads(1)
    one = torch.ones(1, device="npu")
    cases: dict[str, tuple[Callable[[], object], int]] = {
        "kernel": (one.neg_, 1000),
        "all_reduce": (lambda: dist.all_reduce(one), 300),
        "training step": (training_step(64, "npu"), 2),
    }
    activity = torch.profiler.ProfilerActivity
    states: dict[str, contextlib.AbstractContextManager[object]] = {
        "warm-up": contextlib.nullcontext(),
        "never used": contextlib.nullcontext(),
        "CPU only": torch.profiler.profile(activities=[activity.CPU]),
        "CPU and NPU": torch.profiler.profile(activities=[activity.CPU, activity.PrivateUse1]),
        "after use": contextlib.nullcontext(),
    }
    samples = {}
    for state, context in states.items():
        with context:
            samples[state] = {name: microseconds(*case) for name, case in cases.items()}
    del samples["warm-up"]
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=5, help="default: 5")
    rounds = parser.parse_args().rounds
    runs = [run for _ in range(rounds) for run in run_ranks(measure, 1) if run is not None]
    print(f"Microseconds, median (least to most) of {rounds} processes with one rank")
    for state, cases in runs[0].items():
        cells = []
        for name in cases:
            times = [run[state][name] for run in runs]
            cells.append(
                f"{name} {statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
            )
        print(f"{state:>12}: {', '.join(cells)}")
    for name, hook in zip(("kernel", "all_reduce"), hook_nanoseconds(), strict=True):
        share = hook / 1000 / statistics.median(run["never used"][name] for run in runs)
        print(
            f"hooks of one {name}, off: {hook:.1f} ns, {share:.2%} of it",
            against(f"limit {LIMIT:.0%}", share <= LIMIT),
        )


if __name__ == "__main__":
    main()
