"""Time a cold build beside the release's, and the builds that follow an edit of one C++ file.

Each build is `pip wheel` without ccache. The exit status is 1 if a floor is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE = "c2bcf1c"
TIMEOUT_SECONDS = 1800
MOST_OF_RELEASE = 2 / 3
EDIT_LIMIT_SECONDS = 30
# One file from each of the largest units in CMakeLists.txt.
EDITED = (
    "csrc/python/device.cpp",
    "csrc/python/distributed/store.cpp",
    "csrc/distributed/backend/work.cpp",
    "csrc/distributed/watchdog/watchdog.cpp",
    "csrc/ops/cann/kernels/attention.cpp",
    "csrc/ops/cann/kernels/layers.cpp",
    "csrc/core/runtime/stream.cpp",
)


def git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, timeout=TIMEOUT_SECONDS)


def export(commit: str, folder: Path) -> Path:
    archive = folder.with_suffix(".tar")
    archive.write_bytes(git("archive", commit))
    shutil.unpack_archive(archive, folder)
    return folder


def build_seconds(source: Path) -> float:
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-build-isolation", "--no-deps"]
    # The environment's cmake and ninja must be found even if it is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    jobs = str(len(os.sched_getaffinity(0)))
    env = os.environ | {"CCACHE_DISABLE": "1", "PATH": path, "CMAKE_BUILD_PARALLEL_LEVEL": jobs}
    start = time.perf_counter()
    command = [*pip, "--config-settings=build-dir=build", "--wheel-dir=dist", "."]
    subprocess.run(command, cwd=source, env=env, check=True, timeout=TIMEOUT_SECONDS)
    return time.perf_counter() - start


def compare_cold_builds(sources: dict[str, Path], rounds: int) -> bool:
    times: dict[str, list[float]] = {name: [] for name in sources}
    for number in range(rounds):
        for name in in_turn(sources, number):
            shutil.rmtree(sources[name] / "build", ignore_errors=True)
            times[name].append(build_seconds(sources[name]))
            print(f"cold build of {name}: {times[name][-1]:.0f} s", flush=True)
    ratio = statistics.median(times["HEAD"]) / statistics.median(times["release"])
    is_met = ratio <= MOST_OF_RELEASE
    print(f"{ratio:.2f} of the release's time", against(f"limit {MOST_OF_RELEASE:.2f}", is_met))
    return is_met


def time_edit(source: Path, name: str) -> bool:
    (source / name).touch()
    seconds = build_seconds(source)
    is_met = seconds < EDIT_LIMIT_SECONDS
    print(f"{name}: {seconds:.0f} s", against(f"limit {EDIT_LIMIT_SECONDS} s", is_met), flush=True)
    return is_met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2, help="default: 2")
    parser.add_argument("--release", default=RELEASE, help=f"a commit; default: {RELEASE}")
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as folder:
        commits = {"HEAD": "HEAD", "release": args.release}
        sources = {name: export(commit, Path(folder, name)) for name, commit in commits.items()}
        results = [compare_cold_builds(sources, args.rounds)]
        results += [time_edit(sources["HEAD"], name) for name in EDITED]
    return all(results)


if __name__ == "__main__":
    run_benchmark(main)
