"""Trains the FSDP2 example through 200 seeded faults, with MemoryCheckpoint and restartable.

The job has nodes of 2 ranks and one spare, on etcd. The last node is spared, so that its processes
live through every recovery, and any growth of their memory or descriptors shows.
"""

import argparse
import collections
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.launcher.job import LAYOUT, OURS, Cluster
from benchmarks.launcher.planned import SMALL_MODEL, Fault, Run, train
from benchmarks.outcome import against, run_benchmark
from torch_npu_watchdog import files

# When each kind can strike. "join" and "load" are in the recovery from the fault before.
PHASES = {
    "kill": ["step", "save", "copy", "join", "load"],
    "freeze": ["step", "save", "copy", "load"],
    "stall": ["step", "save", "copy"],
    "uce": ["step"],
    "node_kill": ["step", "save", "copy", "join", "load"],
    "node_freeze": ["step", "save", "copy", "load"],
}
WEIGHTS = [4, 2, 2, 2, 1, 1]
STEPS_PER_FAULT = 5
MEMORY_TOLERANCE = 0.03  # What malloc's heap varies by.


def make_plan(seed: int, count: int, ranks: int) -> list[Fault]:
    """Faults of the first `ranks`."""
    rng = random.Random(seed)
    plan = [Fault("kill", 0, STEPS_PER_FAULT)]
    for number in range(1, count):
        (kind,) = rng.choices(list(PHASES), WEIGHTS)
        # A device error is planted when a process starts, so it goes to the one that is new.
        rank = plan[-1].rank if kind == "uce" else rng.randrange(ranks)
        step = 0 if kind == "uce" else STEPS_PER_FAULT * number + rng.randint(1, STEPS_PER_FAULT)
        plan.append(Fault(kind, rank, step, rng.choice(PHASES[kind])))
    return plan


def has_no_growth(name: str, samples: list[list[int]]) -> bool:
    """Prints and compares the medians of the second quarter and the last."""
    quarter = max(len(samples) // 4, 1)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter:][:quarter] or samples, samples[-quarter:])
    )
    is_flat: bool = late[0] <= early[0] * (1 + MEMORY_TOLERANCE) and late[1] <= early[1] + 1
    print(
        f"{name}, over {len(samples)} generations: {early[0] / 2**20:.0f} to "
        f"{late[0] / 2**20:.0f} MiB, {early[1]:g} to {late[1]:g} descriptors",
        against("no growth", is_flat),
    )
    return is_flat


def boards() -> set[Path]:
    """The watchdog's, which are all that a job keeps in shared memory under a name."""
    return set(files.private_root("/dev/shm").glob("boards/*"))


def report(run: Run, plan: list[Fault], expected: float, witness: int) -> bool:
    """Prints the outcome, and returns whether it meets the floors."""
    for title, names in (
        ("Faults", [each["kind"] for each in run.of("fault")]),
        ("Phases", [each.phase for each in plan]),
        ("Root causes", run.causes()),
    ):
        print(
            f"{title}:", ", ".join(f"{n} {k}" for k, n in collections.Counter(names).most_common())
        )
    (end,) = (each for each in run.of("end") if each["rank"] == witness)
    seconds, faults = end["time"] - run.of("step")[0]["time"], len(run.of("fault"))
    useful = end["useful"]
    from_disk = {each["begun_at"] for each in run.of("disk") if each["rank"] == witness}
    print(f"{faults} faults on {run.nodes} nodes in {seconds:.0f} s.")
    print(f"Useful time: {useful / seconds:.1%}. A fault cost {(seconds - useful) / faults:.1f} s.")
    print(f"Resumes from the folder: {len(from_disk)}")
    is_equal = run.loss == expected and faults == len(plan)
    print(f"Loss {run.loss!r}, undisturbed {expected!r}", against("equal", is_equal))
    print(f"Processes left: {len(run.survivors)}", against("none", not run.survivors))
    joins = [each for each in run.of("join") if each["rank"] == witness]
    lives = collections.Counter(each["pid"] for each in joins)
    print(f"The spared rank {witness} was replaced {len(lives) - 1} times.")
    oldest = [each["own"] for each in joins if each["pid"] == lives.most_common(1)[0][0]]
    is_flat = has_no_growth("Its longest-lived process", oldest)
    is_flat &= has_no_growth("Its launcher", [each["launcher"] for each in joins])
    return is_equal and is_flat and not run.survivors


def main() -> bool:
    """Train with and without faults."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--nodes", type=int, choices=(2, 3, 4), default=2)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs")
    args = parser.parse_args()
    witness = 2 * (args.nodes - 1)
    plan = make_plan(args.seed, args.faults, witness)
    options = [*SMALL_MODEL, "--batch-size=24", f"--steps={STEPS_PER_FAULT * (args.faults + 4)}"]

    def launcher(cluster: Cluster) -> Callable[[int], list[str]]:
        command = [*OURS, *LAYOUT, f"--nnodes={args.nodes}", *cluster.start_etcd()]
        return lambda _: [*command, f"--max-restarts={2 * args.faults}"]

    before = boards()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        calm = train(folder / "undisturbed", launcher, [*options, "--no-recovery"], [], args.nodes)
        env = {"TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": "6"}
        run = train(folder / "disturbed", launcher, options, plan, args.nodes + 1, 20, **env)
    is_met, left = report(run, plan, calm.loss, witness), boards() - before
    print(f"Status boards left: {len(left)}", against("none", not left))
    return is_met and not left


if __name__ == "__main__":
    run_benchmark(main)
