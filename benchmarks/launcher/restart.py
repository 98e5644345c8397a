"""Time from a killed worker to the next training step, for torch_npu_run and plain torchrun.

The job is the FSDP2 example on 2 nodes of 2 ranks, which resumes from its checkpoint. The clock
starts at SIGKILL and stops when the restarted job has printed its first step.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.example_job import EXAMPLE
from benchmarks.launcher.job import LAYOUT, OURS, TORCHRUN, Cluster, free_port

SETUPS = {
    "etcd-v3": "torch_npu_run, etcd-v3",
    "static": "torch_npu_run, static",
    "c10d": "torch_npu_run, c10d",
    "cold": "torch_npu_run, static, TORCH_NPU_WARM_START=0",
    "torchrun": "torchrun, c10d",
}


def start(cluster: Cluster, setup: str) -> None:
    """Starts the two nodes of a job, with the launcher and rendezvous of `setup`."""
    port = free_port()
    etcd = cluster.start_etcd() if setup == "etcd-v3" else []
    script = [str(EXAMPLE), "--steps=1000000", "--log-every=1", "--save-every=5"]
    script += [f"--checkpoints={cluster.folder}/checkpoints"]
    env = {"TORCH_NPU_WARM_START": str(int(setup != "cold"))}
    if setup == "torchrun":  # Or its restarted workers would read the last attempt's keys.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    for node in range(2):
        if setup in ("c10d", "torchrun"):
            rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
            rendezvous += [f"--rdzv-conf=is_host={node == 0}"]
        else:
            rendezvous = etcd or [f"--master-port={port}", f"--node-rank={node}"]
        launcher = TORCHRUN if setup == "torchrun" else OURS
        cluster.start_node([*launcher, *LAYOUT, *rendezvous, "--max-restarts=9", *script], **env)


def a_worker(launcher: int) -> psutil.Process:
    """Interpreters that stand by hold no device memory."""
    children = psutil.Process(launcher).children()
    return next(each for each in children if any("memfd" in m.path for m in each.memory_maps()))


def measure(folder: Path, setup: str, kills: int, steady: float) -> list[float]:
    """The seconds from each kill to the next training step."""
    seconds: list[float] = []
    with Cluster(folder) as cluster:

        def has_stepped(resumes: int) -> bool:
            parts = cluster.log().split("Resumed after step")
            return len(parts) > resumes and "tokens/s" in parts[-1]

        start(cluster, setup)
        cluster.wait_until(lambda: has_stepped(0), 300)
        for kill in range(kills):
            time.sleep(steady)
            cluster.wait_until(lambda: any(folder.glob("checkpoints/step-*[0-9]")), 300)
            victim = a_worker(cluster.nodes[1 - kill % 2].pid)
            killed_at = time.monotonic()
            victim.kill()
            cluster.wait_until(lambda: has_stepped(len(seconds) + 1), 300)
            seconds.append(time.monotonic() - killed_at)
    return seconds


def main() -> None:
    """Prints the time of a restart for each setup."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    # With more, a node would be excluded.
    parser.add_argument("--kills", type=int, choices=range(1, 5), default=3)
    parser.add_argument("--steady", type=float, default=25, help="seconds of training before each")
    args = parser.parse_args()
    print("| Launcher | Median | Each |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for setup in args.setups:
            seconds = measure(Path(folder, setup), setup, args.kills, args.steady)
            each = ", ".join(f"{value:.1f}" for value in seconds)
            print(f"| {SETUPS[setup]} | {statistics.median(seconds):.1f} s | {each} |", flush=True)


if __name__ == "__main__":
    main()
