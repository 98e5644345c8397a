"""Trains the FSDP2 example through 20 seeded faults, and compares it with an undisturbed run.

The job has 2 nodes of 2 ranks and one spare, on etcd, with --preflight. This script does only what
a scheduler would: it starts a node for each that has gone, and powers off one that stays frozen.
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.launcher.job import LAYOUT, OURS, Cluster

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
MODEL = ["--layers=1", "--dim=32", "--heads=2", "--seq-len=16", "--save-every=3"]
STEPS_PER_FAULT = 5
POWER_OFF_SECONDS = 40
Fault = tuple[str, int, int]  # Kind, rank and step.


def make_plan(seed: int, count: int) -> list[Fault]:
    """Every kind once, and the rest at random."""
    rng = random.Random(seed)
    kinds = rng.sample(list(EXPECTED), min(count, len(EXPECTED)))
    kinds += rng.choices([kind for kind in EXPECTED if kind not in ONCE], k=count - len(kinds))
    rng.shuffle(kinds)
    return [
        (kind, rng.randrange(4), STEPS_PER_FAULT * number + rng.randint(1, STEPS_PER_FAULT))
        for number, kind in enumerate(kinds)
    ]


def train(folder: Path, plan: list[Fault], steps: int) -> tuple[dict[str, Any], str, int]:
    """Returns the example's report, the nodes' log, and how many nodes it took."""
    with Cluster(folder) as cluster:
        (folder / "plan.json").write_text(json.dumps(plan))
        report = folder / "report.json"
        command = [*OURS, *LAYOUT, *cluster.start_etcd(), "--preflight"]
        command += [f"--max-restarts={len(plan)}"]
        command += [str(Path(__file__).with_name("faults_rank.py")), *MODEL]
        command += [f"--steps={steps}", f"--checkpoints={folder}/checkpoints", f"--report={report}"]
        env = {"LAUNCHER_BENCHMARK_FOLDER": str(folder), "TORCH_HCCL_NAN_CHECK": "1"}
        env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] = "10"
        seen_running: dict[int, float] = {}

        def schedule() -> bool:
            alive = [node for node in cluster.nodes if node.poll() is None]
            for node in alive:
                process = psutil.Process(node.pid)
                if process.status() != psutil.STATUS_STOPPED:
                    seen_running[node.pid] = time.monotonic()
                elif time.monotonic() > seen_running[node.pid] + POWER_OFF_SECONDS:
                    for each in (*process.children(recursive=True), process):
                        each.kill()
                    node.wait(30)
            if "the run has failed" in (log := cluster.log()):
                raise SystemExit(f"{log[-6000:]}\nerror: the run has failed")
            if len(alive) < 2 + bool(plan) and not report.exists():
                cluster.start_node(command, **env)
            time.sleep(0.5)
            return any(node.returncode == 0 for node in cluster.nodes)

        cluster.wait_until(schedule, 300 * (len(plan) + 1))
        return json.loads(report.read_text()), cluster.log(), len(cluster.nodes)


def causes(log: str) -> list[str]:
    """What ended each generation, in the launchers' words."""
    pattern = r"torch_npu_run: generation (\d+) has ended\. (?:Root cause: (\w+))?"
    found = {int(number): cause or "membership" for number, cause in re.findall(pattern, log)}
    return [found[number] for number in sorted(found)]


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
        calm, _, _ = train(folder / "undisturbed", [], steps)
        begun = time.monotonic()
        disturbed, log, nodes = train(folder / "disturbed", plan, steps)
        seconds = time.monotonic() - begun
        fired = len(list(folder.glob("disturbed/fired-*")))

    found = causes(log)
    print("| Fault | Rank | Root cause |\n|---|---|---|")
    for (kind, rank, _), cause in zip(plan, found, strict=False):
        print(f"| {kind} | {rank} | {cause}{'' if cause in EXPECTED[kind] else ' (wrong)'} |")
    last = disturbed["first_step"] + len(disturbed["losses"]) - 1
    print(
        f"\n{fired} faults, {len(found)} restarts, {nodes} nodes, {seconds:.0f} s. "
        f"Loss at step {last} of {steps}: {disturbed['losses'][-1]!r}; undisturbed: "
        f"{calm['losses'][-1]!r}."
    )
    if (fired, last, disturbed["losses"][-1]) != (len(plan), steps, calm["losses"][-1]):
        raise SystemExit("error: the two runs differ")


if __name__ == "__main__":
    main()
