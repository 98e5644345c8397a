"""Compare the step time of examples/train_fsdp2.py on npu with hccl and on the CPU with Gloo.

The two take turns over several rounds. Options not listed here are passed to the example.
"""

import argparse
import os
import statistics
import sys

from example_job import run_example

import torch_npu
from torch_npu.cli import _options
from torch_npu.cli._errors import CommandError

CONTENDERS = {"npu": "npu, hccl", "cpu": "cpu, Gloo"}
WARM_UP_STEPS = 5
FLOOR = 1.5
LOSS_TOLERANCE = 1e-4


def median_and_range(values: list[float], unit: str) -> str:
    return (
        f"{statistics.median(values):7.2f}{unit} (rounds: {min(values):.2f} to {max(values):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--ranks", type=_options.positive_int, default=8, help="ranks in a run")
    parser.add_argument("--rounds", type=_options.positive_int, default=3, help="runs of each")
    parser.add_argument("--steps", type=_options.positive_int, default=25, help="timed per run")
    args, options = parser.parse_known_args()
    options.append(f"--steps={WARM_UP_STEPS + args.steps}")

    step_ms: dict[str, list[float]] = {device: [] for device in CONTENDERS}
    loss_gaps = []
    for number in range(args.rounds):
        losses = {}
        # Alternate the order, so that a drifting machine favours neither.
        for device in reversed(CONTENDERS) if number % 2 else CONTENDERS:
            report = run_example(device, args.ranks, options)
            seconds = statistics.median(report["step_seconds"][WARM_UP_STEPS:])
            losses[device] = report["losses"]
            step_ms[device].append(seconds * 1000)
            print(f"round {number + 1}: {device} {seconds * 1000:.1f} ms", file=sys.stderr)
        loss_gaps += [abs(npu - cpu) for npu, cpu in zip(*losses.values(), strict=True)]

    cores = len(os.sched_getaffinity(0))
    print(f"Median step at {args.ranks} ranks ({cores} cores, {torch_npu.driver_name()} driver)")
    for device, label in CONTENDERS.items():
        print(f"{label:<10}{median_and_range(step_ms[device], ' ms')}")
    ratios = [cpu / npu for cpu, npu in zip(step_ms["cpu"], step_ms["npu"], strict=True)]
    verdict = "met" if statistics.median(ratios) >= FLOOR else "MISSED"
    print(f"{'speed-up':<10}{median_and_range(ratios, 'x  ')}  (floor {FLOOR}x: {verdict})")
    print(f"The losses differ by {max(loss_gaps):.1e} at most")
    if not all(gap <= LOSS_TOLERANCE for gap in loss_gaps):
        raise CommandError(f"the losses on npu are not within {LOSS_TOLERANCE} of the CPU's")


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
