"""Launches, host synchronisations and host time of a training step, beside Huawei's package.

Both run on the test double of CANN, so this says nothing about the time that kernels take.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import WARM_UP, in_turn
from tests import beside, cann_double
from torch_npu_watchdog.cli.errors import CommandError

WORKER = Path(__file__).with_name("cann_launches_worker.py")
TIMEOUT_SECONDS = 300
OURS, HUAWEI = "ours", "Huawei's"
# Copies and fills on a stream count, or a package could hide launches in them.
LAUNCHES = "aclnn", "aclrtMemcpyAsync", "aclrtMemsetAsync"

Step = Callable[[str], dict[str, Any]]


@contextlib.contextmanager
def worker(python: Path, optimizer: str, **settings: object) -> Iterator[Step]:
    """Gives a function that takes one step of the named model in another process."""
    env = cann_double.huawei_environment(CANN_DOUBLE_LATENCY=0, OMP_NUM_THREADS=1, **settings)
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "errors"), "w+", errors="replace") as errors,
        subprocess.Popen(
            [python, WORKER, optimizer],
            env=os.environ | env,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        def step(model: str) -> dict[str, Any]:
            assert process.stdin and process.stdout
            print(model, file=process.stdin, flush=True)
            is_ready = select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
            if not is_ready or not (line := process.stdout.readline()):
                errors.seek(0)
                raise CommandError(f"{python} did not finish a step of {model}:\n{errors.read()}")
            return dict(json.loads(line))

        try:
            yield step
        finally:
            process.kill()


def launches(calls: list[str]) -> Counter[str]:
    return Counter(call.split()[0] for call in calls if call.startswith(LAUNCHES))


def synchronisations(calls: list[str]) -> int:
    # Our long waits look at the idle default stream now and then, which makes no new wait.
    calls = [call for call in calls if "default=1" not in call]
    return sum(
        # A blocking copy straight after a synchronisation is the same wait.
        "blocks=1" in call and not (call.startswith("aclrtMemcpy") and "Synchronize" in before)
        for before, call in itertools.pairwise(["", *calls])
    )


def calls_of_a_step(python: Path, optimizer: str, models: list[str]) -> dict[str, list[str]]:
    """Of the second step, since the first makes the optimizer's state."""
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(python, optimizer, CANN_DOUBLE_LOG=f"{folder}/log") as step,
    ):
        return {model: [step(model) for _ in range(2)][-1]["calls"] for model in models}


def host_seconds(steps: dict[str, Step], model: str, rounds: int) -> dict[str, tuple[float, float]]:
    """The median CPU time of a step in the calling threads, and with a task queue's too."""
    taken: dict[str, list[dict[str, Any]]] = {package: [] for package in steps}
    for number in range(WARM_UP + rounds):
        for package in in_turn(steps, number):
            taken[package].append(steps[package](model))
    return {
        package: (
            statistics.median(each["calling_seconds"] for each in found[WARM_UP:]),
            statistics.median(
                each["calling_seconds"] + each["queue_seconds"] for each in found[WARM_UP:]
            ),
        )
        for package, found in taken.items()
    }


def compare(label: str, figures: dict[str, float], digits: int = 0, is_floor: bool = True) -> bool:
    is_met = figures[OURS] <= figures[HUAWEI]
    note = against("no more than Huawei's", is_met) if is_floor else ""
    print(f"  {label:44}{figures[OURS]:9.{digits}f}{figures[HUAWEI]:9.{digits}f}  {note}".rstrip())
    return is_met


def report(
    calls: dict[str, list[str]], seconds: dict[str, tuple[float, float]], by_function: bool
) -> bool:
    counts = {package: launches(each) for package, each in calls.items()}
    verdicts = [compare("launches", {package: each.total() for package, each in counts.items()})]
    if by_function:
        for name, _ in (counts[OURS] | counts[HUAWEI]).most_common():
            figures: dict[str, float] = {package: each[name] for package, each in counts.items()}
            compare(f"  {name}", figures, is_floor=False)
    waits: dict[str, float] = {package: synchronisations(each) for package, each in calls.items()}
    verdicts.append(compare("host synchronisations", waits))
    for index, threads in enumerate(["calling threads", "with the task queue"]):
        step = {package: each[index] * 1e3 for package, each in seconds.items()}
        launch = {package: each * 1e3 / counts[package].total() for package, each in step.items()}
        compare(f"host ms a step, {threads}", step, 1, is_floor=False)
        # The floor is on all of the host's time, in whichever thread.
        is_floor = index == 1
        verdicts.append(
            compare(f"host us a launch, {threads}", launch, 1, is_floor) or not is_floor
        )
    return all(verdicts)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "mixtral"])
    parser.add_argument("--optimizer", default="foreach AdamW", help="as workloads.py names it")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--by-function", action="store_true", help="list the launches")
    options = parser.parse_args()
    transformers = f"transformers=={importlib.metadata.version('transformers')}"
    pythons = {
        OURS: Path(sys.executable),
        HUAWEI: beside.install("huawei", [*beside.HUAWEI, transformers]) / "python",
    }
    # Writing the log takes time, so other processes are timed.
    calls = {
        package: calls_of_a_step(python, options.optimizer, options.models)
        for package, python in pythons.items()
    }
    verdicts = []
    with contextlib.ExitStack() as stack:
        steps = {
            package: stack.enter_context(worker(python, options.optimizer))
            for package, python in pythons.items()
        }
        for model in options.models:
            seconds = host_seconds(steps, model, options.rounds)
            print(f"{f'{model}, bf16 autocast, {options.optimizer}':46}{OURS:>9}{HUAWEI:>9}")
            of_model = {package: each[model] for package, each in calls.items()}
            verdicts.append(report(of_model, seconds, options.by_function))
    return all(verdicts)


if __name__ == "__main__":
    run_benchmark(main)
