"""Compare the step time of examples/train_fsdp2.py on npu with hccl and on the CPU with Gloo.

The two take turns over several rounds. Options not listed here are passed to the example.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch_npu
from torch_npu.cli import _launch, _options
from torch_npu.cli._errors import CommandError

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "train_fsdp2.py"
CONTENDERS = {"npu": "npu, hccl", "cpu": "cpu, Gloo"}
WARM_UP_STEPS = 5
FLOOR = 1.5
LOSS_TOLERANCE = 1e-4
TIMEOUT = timedelta(minutes=10)


def run_example(device: str, ranks: int, options: list[str]) -> tuple[float, list[float]]:
    """Return the median seconds of a step after the warm-up, and the losses."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # With port 0 the system picks a free one.
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={_launch.LOOPBACK}:0"]
    torchrun += [f"--local-addr={_launch.LOOPBACK}"]
    # The peer is stock PyTorch, so that any cost of loading torch_npu counts against npu only.
    env = {**_launch.ONE_MACHINE_ENV, "TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(device == "npu"))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        script = [str(EXAMPLE), *options, f"--device={device}", f"--report={path}"]
        _launch.run_command([*torchrun, *script], TIMEOUT, env)
        report = json.loads(path.read_text())
    return statistics.median(report["step_seconds"][WARM_UP_STEPS:]), report["losses"]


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
            seconds, losses[device] = run_example(device, args.ranks, options)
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
