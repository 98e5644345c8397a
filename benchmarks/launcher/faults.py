"""Trains the FSDP2 example through 20 seeded faults, and compares it with an undisturbed run.

The job has 2 nodes of 2 ranks and one spare, on etcd, with --preflight. Each restart replaces all
workers, which resume from a folder.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.launcher.job import LAYOUT, OURS, Cluster
from benchmarks.launcher.planned import SMALL_MODEL, Fault, Run, train

# Each fault, with the causes that describe it rightly.
EXPECTED = {
    "kill": ["dead"],
    "segfault": ["dead"],
    "exception": ["dead"],
    "freeze": ["frozen", "unreachable"],
    "stall": ["stalled"],
    "nan": ["nonfinite"],
    "uce": ["device_error"],
    "node_kill": ["dead", "lost", "unreachable"],
    "node_freeze": ["unreachable", "lost"],
    "node_sigterm": ["membership"],
    "mismatch": ["mismatch"],
    "deadlock": ["deadlock"],
}
ONCE = ("mismatch", "deadlock")  # A second would stop the run, as it should.
STEPS_PER_FAULT = 5


def make_plan(seed: int, count: int) -> list[Fault]:
    """Every kind once, and the rest at random."""
    rng = random.Random(seed)
    kinds = rng.sample(list(EXPECTED), min(count, len(EXPECTED)))
    kinds += rng.choices([kind for kind in EXPECTED if kind not in ONCE], k=count - len(kinds))
    rng.shuffle(kinds)
    return [
        Fault(kind, rng.randrange(4), STEPS_PER_FAULT * number + rng.randint(1, STEPS_PER_FAULT))
        for number, kind in enumerate(kinds)
    ]


def train_through(folder: Path, plan: list[Fault], steps: int) -> Run:
    """Runs the job to its end."""

    def launcher(cluster: Cluster) -> Callable[[int], list[str]]:
        command = [*OURS, *LAYOUT, *cluster.start_etcd(), "--preflight"]
        return lambda _: [*command, f"--max-restarts={len(plan)}"]

    options = [*SMALL_MODEL, "--save-every=3", "--no-recovery", f"--steps={steps}"]
    env = {"TORCH_HCCL_NAN_CHECK": "1", "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": "10"}
    return train(folder, launcher, options, plan, 2 + bool(plan), 40, **env)


def main() -> None:
    """Train with and without faults, and print the cause that was named for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs")
    args = parser.parse_args()
    plan, steps = make_plan(args.seed, args.faults), STEPS_PER_FAULT * (args.faults + 3)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        calm = train_through(folder / "undisturbed", [], steps)
        begun = time.monotonic()
        disturbed = train_through(folder / "disturbed", plan, steps)
        seconds = time.monotonic() - begun

    found, fired = disturbed.causes(), len(disturbed.of("fault"))
    print("| Fault | Rank | Root cause |\n|---|---|---|")
    for (kind, rank, *_), cause in zip(plan, found, strict=False):
        print(f"| {kind} | {rank} | {cause}{'' if cause in EXPECTED[kind] else ' (wrong)'} |")
    last = disturbed.of("step")[-1]["step"]
    print(
        f"\n{fired} faults, {len(found)} restarts, {disturbed.nodes} nodes, {seconds:.0f} s. "
        f"Loss at step {last} of {steps}: {disturbed.loss!r}; undisturbed: "
        f"{calm.loss!r}."
    )
    if (fired, last, disturbed.loss) != (len(plan), steps, calm.loss):
        raise SystemExit("error: the two runs differ")


if __name__ == "__main__":
    main()
