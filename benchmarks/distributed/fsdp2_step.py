"""Compare examples/train_fsdp2.py's tokens per second on npu with hccl and on the CPU with Gloo.

The two take turns over several rounds. Options not listed here are passed to the example.
"""

import argparse
import os
import statistics

import torch_npu
from benchmarks.example_job import WIDTHS, run_example
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import in_turn
from torch_npu.cli import _options
from torch_npu_watchdog.cli.errors import CommandError

DEVICES = ("npu", "cpu")
WARM_UP_STEPS = 3
TIMED_STEPS = {"example": 15, "large": 5}
FLOORS = {("example", 8): 2.0}  # Otherwise 1.
LOSS_TOLERANCE = 1e-4


def measure(ranks: int, options: list[str], rounds: int) -> dict[str, list[float]]:
    """Return each device's tokens per second in the median step, by round."""
    speeds: dict[str, list[float]] = {device: [] for device in DEVICES}
    for number in range(rounds):
        losses = []
        for device in in_turn(DEVICES, number):
            report = run_example(device, ranks, options)
            seconds = statistics.median(report["step_seconds"][WARM_UP_STEPS:])
            speeds[device].append(report["tokens_per_step"] / seconds)
            losses.append(report["losses"])
        if not all(abs(one - other) <= LOSS_TOLERANCE for one, other in zip(*losses, strict=True)):
            raise CommandError(f"the losses on npu are not within {LOSS_TOLERANCE} of the CPU's")
    return speeds


def main() -> None:
    """Print the speed-up for each model and number of ranks."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    count = _options.positive_int
    parser.add_argument("--ranks", type=count, nargs="+", default=[2, 4, 8], help="ranks in a run")
    parser.add_argument("--models", choices=WIDTHS, nargs="+", default=list(WIDTHS), help="sizes")
    parser.add_argument("--rounds", type=count, default=3, help="runs of each")
    parser.add_argument("--steps", type=count, help="timed per run, if not the model's default")
    args, options = parser.parse_known_args()

    cores = len(os.sched_getaffinity(0))
    print(f"Tokens per second, median of {args.rounds} ({cores} cores, {torch_npu.driver_name()})")
    print("model   ranks  npu, hccl  cpu, Gloo  speed-up (range)")
    for model in args.models:
        steps = f"--steps={WARM_UP_STEPS + (args.steps or TIMED_STEPS[model])}"
        for ranks in args.ranks:
            speeds = measure(ranks, [f"--dim={WIDTHS[model]}", *options, steps], args.rounds)
            ratios = [npu / cpu for npu, cpu in zip(*speeds.values(), strict=True)]
            ratio, floor = statistics.median(ratios), FLOORS.get((model, ranks), 1.0)
            print(
                f"{model:<8}{ranks:5}",
                *(f"{statistics.median(each):10,.0f}" for each in speeds.values()),
                f"{ratio:8.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
                against(f"floor {floor}x", ratio >= floor),
                flush=True,
            )


if __name__ == "__main__":
    run_benchmark(main)
