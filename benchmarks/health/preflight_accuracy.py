"""How often `torch-npu preflight` places a seeded fault exactly, and raises a false alarm.

Each run is the command's own `main` with its default options, on 8 host devices. The runs share one
import of torch. Every other run has the cores loaded by processes that compute and copy memory.
"""

import argparse
import contextlib
import io
import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.load import busy_loops

os.environ.update(TORCH_NPU_DRIVER="host", TORCH_NPU_HOST_DEVICES="8")
os.environ["TORCH_NPU_NODE_ID"] = f"preflight-benchmark-{os.getpid()}"

from torch_npu import cli

KINDS = ("bitflip", "slow_device", "bad_link", "slow_link")


@dataclass
class Case:
    """A value of TORCH_NPU_FAULTS, and the devices and links that must be blamed for it."""

    kind: str = "healthy"
    setting: str = ""
    devices: list[int] = field(default_factory=list)
    links: list[list[int]] = field(default_factory=list)


def seeded_fault(seed: int) -> Case:
    """Two faults in five are the weakest that must be found: rate 0.05, or 3 times slower."""
    choice = random.Random(seed)
    kind = KINDS[seed // 2 % len(KINDS)]
    strength = 0 if choice.random() < 0.4 else choice.random()
    option = (
        f"factor={3 * 10**strength:.3g}" if "slow" in kind else f"rate={0.05 * 20**strength:.3g}"
    )
    option += f",after={choice.randrange(10)}"
    if "link" in kind:
        a, b = sorted(choice.sample(range(8), 2))
        return Case(kind, f"{kind}:devices={a}-{b},{option}", links=[[a, b]])
    device = choice.randrange(8)
    return Case(kind, f"{kind}:device={device},{option}", devices=[device])


def is_judged_right(case: Case) -> bool:
    """Run the preflight with the case's fault, and compare its findings with the truth."""
    os.environ["TORCH_NPU_FAULTS"] = case.setting
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["preflight", "--json"])
    report = json.loads(output.getvalue())
    found = (status, report["faulty_devices"], report["faulty_links"])
    is_right = found == (2 if case.setting else 0, case.devices, case.links)
    outcome = f"{'right' if is_right else 'WRONG'} in {report['seconds']:.1f} s"
    print(f"{outcome}: {case.setting or 'no fault'}: {report['summary']}", file=sys.stderr)
    return is_right


def main() -> None:
    """Print the share of right verdicts, by fault and load."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--healthy", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the first fault")
    parser.add_argument(
        "--hogs", type=int, default=len(os.sched_getaffinity(0)), help="default: one per core"
    )
    args = parser.parse_args()
    cases = [seeded_fault(args.seed + number) for number in range(args.faults)]
    right: Counter[tuple[str, bool]] = Counter()
    seconds: dict[tuple[str, bool], list[float]] = {}
    for number, case in enumerate(cases + [Case()] * args.healthy):
        key = (case.kind, number % 2 == 1 and args.hogs > 0)
        with busy_loops(args.hogs * key[1]):
            start = time.monotonic()
            right[key] += is_judged_right(case)
        seconds.setdefault(key, []).append(time.monotonic() - start)
    print("| Fault | Added load | Judged right | Median s | Longest s |\n|---|---|---|---|---|")
    for key, times in sorted(seconds.items()):
        print(
            f"| {key[0]} | {'yes' if key[1] else 'no'} | {right[key]} of {len(times)} "
            f"| {statistics.median(times):.1f} | {max(times):.1f} |"
        )


if __name__ == "__main__":
    main()
