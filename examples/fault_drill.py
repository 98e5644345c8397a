"""Plant a fault in a small training job, and read the watchdog's verdict.

    torchrun --nproc_per_node=4 examples/fault_drill.py mismatch
    torchrun --nproc_per_node=4 examples/fault_drill.py stalled --rank 0
    torch-npu explain                                   # the verdict again, afterwards

The job needs no code for the watchdog. It only shortens the limits, so that nobody has to wait.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

FAULTS = {
    "dead": "is killed, as if memory had run out",
    "mismatch": "calls broadcast where the others call all_reduce",
    "stalled": "waits for a batch that never comes",
    "frozen": "is stopped, as if by a debugger",
    "deadlock": "and its neighbour both receive before they send",
    "nonfinite": "computes a NaN gradient",
    "straggler": "becomes three times as slow",
}
STEPS = 50
FAULTY_STEP = 5
STEP_SECONDS = 0.04
TIMEOUT_SECONDS = 7
LIMITS = {
    "TORCH_HCCL_STALL_WARN_SEC": "4",
    "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": "3",
    "TORCH_HCCL_NAN_CHECK": "1",
}


def load_batch(fault: str | None) -> torch.Tensor:
    """Stand in for a data loader, which may hang, be slow or deliver NaN."""
    if fault == "stalled":
        time.sleep(3 * TIMEOUT_SECONDS)
    time.sleep(STEP_SECONDS * (3 if fault == "straggler" else 1))
    return torch.full((1024,), torch.nan if fault == "nonfinite" else 1.0, device="npu")


def freeze() -> None:
    """Stop this process for a few seconds."""
    # torchrun would wait 30 s for a stopped rank to answer its SIGTERM. This helper wakes the
    # rank once the verdict is out.
    wake = "import os, signal, sys, time; time.sleep(6); os.kill(int(sys.argv[1]), signal.SIGCONT)"
    helper = subprocess.Popen(
        [sys.executable, "-c", wake, str(os.getpid())], start_new_session=True
    )
    os.kill(os.getpid(), signal.SIGSTOP)
    helper.wait()


def train_step(fault: str | None) -> None:
    """Reduce one gradient, unless the fault gets in the way."""
    gradient = load_batch(fault)
    if fault == "dead":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "frozen":
        freeze()
    if fault == "mismatch":
        dist.broadcast(gradient, src=0)
    else:
        dist.all_reduce(gradient)
    gradient.sum().item()


def swap_in_the_wrong_order(peer: int) -> None:
    """Receive before sending. If the peer does the same, both wait for ever."""
    activations = torch.ones(1024, device="npu")
    dist.recv(activations, src=peer)
    dist.send(activations, dst=peer)


def train(fault: str, culprit: int) -> None:
    """Take the steps, with the fault on the culprit from FAULTY_STEP on."""
    rank = dist.get_rank()
    neighbour = (culprit + 1) % dist.get_world_size()
    for step in range(STEPS):
        if step == FAULTY_STEP and rank == 0:
            print(f"Step {step}: rank {culprit} {FAULTS[fault]}.", flush=True)
        if step == FAULTY_STEP and fault == "deadlock" and rank in (culprit, neighbour):
            swap_in_the_wrong_order(neighbour if rank == culprit else culprit)
        train_step(fault if rank == culprit and step >= FAULTY_STEP else None)


def parse_args() -> argparse.Namespace:
    """Read the options, and check them against the job's size."""
    parser = argparse.ArgumentParser(
        description="Plant a fault in a small training job, and read the watchdog's verdict.",
        epilog="\n".join(f"{name:<11}The rank {effect}." for name, effect in FAULTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("fault", choices=FAULTS, help="what goes wrong")
    parser.add_argument("--rank", type=int, default=1, help="the rank at fault (default: 1)")
    args = parser.parse_args()

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks < 2:
        parser.error(f"needs several ranks: torchrun --nproc_per_node=4 {sys.argv[0]} {args.fault}")
    if not 0 <= args.rank < ranks:
        parser.error(f"--rank must be from 0 to {ranks - 1}, not {args.rank}")
    return args


def main() -> None:
    """Train until the watchdog raises its verdict."""
    args = parse_args()
    os.environ.update(LIMITS)
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))  # type: ignore[attr-defined]
    dist.init_process_group("hccl", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    try:
        train(args.fault, args.rank)
    except dist.DistBackendError as error:
        # Every surviving rank gets the whole verdict. The watchdog has printed it once already.
        # One write with its line end, so that the ranks' lines do not run into each other.
        sys.stderr.write(f"Rank {dist.get_rank()} was told: {str(error).splitlines()[0]}\n")
        sys.exit(1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
