"""What a killed worker or a lost node costs, with recovery, with a plain restart and with torchrun.

The job is the FSDP2 example on 2 nodes of 2 ranks, which writes to a folder every 5 steps. The
clock starts at the fault and stops when the job has finished its next step.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.launcher.job import LAYOUT, OURS, TORCHRUN, Cluster, free_port
from benchmarks.launcher.planned import Fault, Run, train
from benchmarks.outcome import against, run_benchmark

SETUPS = {
    "recovery": "torch_npu_run, etcd-v3, with MemoryCheckpoint and restartable",
    "etcd-v3": "torch_npu_run, etcd-v3",
    "static": "torch_npu_run, static",
    "c10d": "torch_npu_run, c10d",
    "cold": "torch_npu_run, static, TORCH_NPU_WARM_START=0",
    "torchrun": "torchrun, c10d, or etcd-v3 for a lost node",
}
FAULTS = {"worker": "kill", "node": "node_kill", "silent-node": "node_freeze"}
STEPS_PER_FAULT = 10
NODE_SECONDS = 20


class Cost(NamedTuple):
    """Of one fault."""

    seconds: float
    repeated: int  # Steps that had been finished.
    kept: int  # Processes.


def launcher(setup: str, loses_nodes: bool, cluster: Cluster) -> Callable[[int], list[str]]:
    """The command of each node, with the launcher and rendezvous of `setup`."""
    port, on_etcd = free_port(), loses_nodes or setup in ("recovery", "etcd-v3")
    etcd = [*cluster.start_etcd(), "--rdzv-conf=ttl=30"] if on_etcd else []  # The default lease.

    def command(node: int) -> list[str]:
        rendezvous = [f"--master-port={port}", f"--node-rank={node}"]
        if setup in ("c10d", "torchrun"):
            rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
            rendezvous += [f"--rdzv-conf=is_host={node == 0}"]
        program = TORCHRUN if setup == "torchrun" else OURS
        return [*program, *LAYOUT, *(etcd or rendezvous), "--max-restarts=9"]

    return command


def measure(folder: Path, setup: str, plan: list[Fault], args: argparse.Namespace) -> Run:
    """Trains through the plan."""
    loses_nodes = bool(plan) and args.fault != "worker"
    options = [f"--steps={STEPS_PER_FAULT * (args.kills + 1)}", "--save-every=5"]
    options += ["--recovery" if setup == "recovery" else "--no-recovery"]
    env = {"TORCH_NPU_WARM_START": str(int(setup != "cold"))}
    env["LAUNCHER_BENCHMARK_STEADY"] = str(args.steady)
    if setup == "torchrun":  # Or its restarted workers would read the last attempt's keys.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    start = functools.partial(launcher, setup, loses_nodes)
    # A frozen node is replaced too late for the next fault, so each of those has its own spare.
    spares = len(plan) if args.fault == "silent-node" else loses_nodes
    return train(folder, start, options, plan, 2 + spares, 90, **env)


def cost_of(fault_at: float, run: Run) -> Cost:
    """From the steps before and after a fault."""
    before = [each for each in run.of("step") if each["begun_at"] < fault_at]
    after = [each for each in run.of("step") if each["begun_at"] > fault_at]
    first = {each["pid"] for each in after[:4]}
    repeated = before[-1]["step"] - after[0]["step"] + 1
    return Cost(after[0]["time"] - fault_at, repeated, len(first & {e["pid"] for e in before}))


def main() -> bool:
    """Prints the cost of a fault for each setup, and whether the recovery meets its floors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS, default="worker")
    default = ["recovery", "etcd-v3", "torchrun"]
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=default)
    # With more, a node would be excluded.
    parser.add_argument("--kills", type=int, choices=range(1, 5), default=3)
    parser.add_argument("--steady", type=float, default=12, help="seconds of calm before each")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs")
    args = parser.parse_args()
    if args.fault != "worker" and not set(args.setups) <= set(default):
        parser.error(f"only {', '.join(default)} can lose their first node")
    # The first node and the second in turn, in the middle between two writes to the folder.
    steps = range(STEPS_PER_FAULT - 2, STEPS_PER_FAULT * args.kills, STEPS_PER_FAULT)
    plan = [Fault(FAULTS[args.fault], 3 * (at % 2), step) for at, step in enumerate(steps)]
    medians, slowest, is_met = {}, {}, True
    print("| Launcher | Median | Each | Steps repeated | Processes kept | Reads the disk | Loss |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        expected = measure(folder / "undisturbed", "cold", [], args).loss
        for setup in args.setups:
            run = measure(folder / setup, setup, plan, args)
            seconds, repeated, kept = zip(
                *(cost_of(e["time"], run) for e in run.of("fault")), strict=True
            )
            medians[setup], slowest[setup] = statistics.median(seconds), max(seconds)
            each = ", ".join(f"{value:.1f}" for value in seconds)
            print(
                f"| {SETUPS[setup]} | {medians[setup]:.1f} s | {each} | {max(repeated)} "
                f"| {min(kept)} of 4 | {'yes' if run.of('disk') else 'no'} "
                f"| {'equal' if run.loss == expected else 'DIFFERS'} |",
                flush=True,
            )
            if setup == "recovery":
                most, least = (1, 3) if args.fault == "worker" else (2, 2)
                is_met = max(repeated) <= most and min(kept) >= least
                is_met = is_met and run.loss == expected and not run.of("disk")
    if "recovery" in medians and (args.fault != "worker" or "etcd-v3" in medians):
        limit = medians["etcd-v3"] / 2 if args.fault == "worker" else NODE_SECONDS
        is_fast = slowest["recovery"] <= limit
        print("\nTime of the slowest recovery", against(f"at most {limit:.1f} s", is_fast))
        print("Its steps, processes, disk and loss", against("floors", is_met))
        return is_met and is_fast
    return is_met


if __name__ == "__main__":
    run_benchmark(main)
