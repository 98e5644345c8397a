"""Measure what autoloading torch_npu adds to `import torch`, and how long a cold build takes."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn
from torch_npu.cli import _launch, _options
from torch_npu_watchdog.cli.errors import CommandError

CHECKOUT = Path(__file__).resolve().parents[1]
IMPORT_LIMIT_MS = 100
BUILD_LIMIT_SECONDS = 300
BUILD_TIMEOUT = timedelta(minutes=30)
PROBE = """
import sys, time
start = time.perf_counter()
import torch
print(time.perf_counter() - start, "torch_npu" in sys.modules)
"""


def output_of(command: list[str], folder: Path, **env: str) -> str:
    """Run ``command`` in ``folder`` and return its stdout. Raise if it fails."""
    done = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        raise CommandError(f"{command[0]} exited with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def import_ms(autoload: bool, folder: Path) -> float:
    """Time `import torch` in a new interpreter, in a folder that holds no package."""
    setting = str(int(autoload))
    output = output_of([sys.executable, "-c", PROBE], folder, TORCH_DEVICE_BACKEND_AUTOLOAD=setting)
    seconds, loaded = output.split()[-2:]
    if autoload and loaded != "True":
        raise CommandError("`import torch` did not load torch_npu: install it in this environment")
    return float(seconds) * 1000


def report_import(rounds: int, folder: Path) -> None:
    """Print the time of `import torch` with and without autoloading."""
    import_ms(True, folder)  # Fills the page cache and the bytecode caches.
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(rounds):
        for autoload in in_turn(times, number):
            times[autoload].append(import_ms(autoload, folder))
    for label, values in (("off", times[False]), ("on", times[True])):
        print(
            f"import torch, autoload {label:<3} {statistics.median(values):6.0f} ms"
            f" (median of {rounds}, {min(values):.0f} to {max(values):.0f})"
        )
    added = statistics.median(on - off for on, off in zip(times[True], times[False], strict=True))
    verdict = against(f"limit {IMPORT_LIMIT_MS} ms", added < IMPORT_LIMIT_MS)
    print(f"median difference          {added:+6.0f} ms {verdict}")


def report_build(folder: Path) -> None:
    """Print the time to build a wheel from a clean copy of the checkout."""
    source = folder / "source"
    # Only what git does not ignore, so that no earlier build comes along.
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in output_of(listing, CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    # The environment's cmake and ninja must be found even if it is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    env = {"CCACHE_DISABLE": "1", "PATH": path}
    start = time.perf_counter()
    _launch.run_command([*pip, f"--wheel-dir={folder}", str(source)], BUILD_TIMEOUT, env)
    seconds = time.perf_counter() - start
    verdict = against(f"limit {BUILD_LIMIT_SECONDS} s", seconds < BUILD_LIMIT_SECONDS)
    print(f"cold build                 {seconds:6.0f} s  {verdict}")


def main() -> None:
    """Measure the import, and the build if asked to."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=15, help="default: 15")
    parser.add_argument("--build", action="store_true", help="also build a wheel, without ccache")
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as folder:
        report_import(args.rounds, Path(folder))
        if args.build:
            report_build(Path(folder))


if __name__ == "__main__":
    run_benchmark(main)
