"""Time training steps with the sanitizer and without, beside PyTorch's own way of watching kernels.

PyTorch's CUDA sanitizer cannot run without CUDA. It is a dispatch mode, so one that does nothing is
a lower bound of its cost. The exit status is 1 if a limit is missed.
"""

import argparse
import contextlib
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.example_job import TIMEOUT, WIDTHS, run_example
from benchmarks.npu import device_step
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn, median_seconds
from torch_npu._local_job import Member
from torch_npu.cli import _launch, _options

LIMIT = 2


class _EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def transformer_seconds(width: int, contender: str) -> float:
    def rank_main(_: Member) -> float:
        os.environ["TORCH_NPU_SANITIZER"] = str(int(contender == "on"))
        step = device_step.training_step(width, "npu")
        with _EmptyMode() if contender == "empty mode" else contextlib.nullcontext():
            return median_seconds({"": step}, 30)[""]

    return _launch.run_ranks(rank_main, 1, TIMEOUT, 1)


def example_seconds(width: int, contender: str) -> float:
    options = [f"--dim={width}", "--steps=15"]
    report = run_example("npu", 2, options, TORCH_NPU_SANITIZER=str(int(contender == "on")))
    return float(statistics.median(report["step_seconds"][5:]))


def compare(name: str, run: Callable[[str], float], contenders: list[str], rounds: int) -> bool:
    times: dict[str, list[float]] = {each: [] for each in contenders}
    for number in range(rounds):
        for each in in_turn(contenders, number):
            times[each].append(run(each))
    ms = {each: 1000 * statistics.median(times[each]) for each in contenders}
    figures = (f"{each} {ms[each]:.1f} ms ({ms[each] / ms['off']:.2f}x)" for each in contenders)
    is_met = ms["on"] <= LIMIT * ms["off"]
    print(f"{name}:", ", ".join(figures), against(f"limit {LIMIT}x", is_met), flush=True)
    return is_met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=3, help="default: 3")
    rounds = parser.parse_args().rounds
    os.environ["TORCH_NPU_DRIVER"] = "host"
    results = [
        compare(
            f"transformer of width {width}",
            partial(transformer_seconds, width),
            ["off", "on", "empty mode"],
            rounds,
        )
        for width in device_step.LIMITS
    ]
    example = partial(example_seconds, WIDTHS["example"])
    return all([*results, compare("FSDP2 example on 2 ranks", example, ["off", "on"], rounds)])


if __name__ == "__main__":
    run_benchmark(main)
