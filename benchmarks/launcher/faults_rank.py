"""The FSDP2 example, with the next fault of a plan and a log of events. Started by planned.py."""

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import time
import urllib.request
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp

# isort: split
import psutil

from torch_npu.distributed._checkpoint import snapshot
from torch_npu.distributed.checkpoint import CheckpointFolder

FOLDER = Path(os.environ["LAUNCHER_BENCHMARK_FOLDER"])
RANK = int(os.environ["RANK"])
# The timeout, for faults that only a timeout makes fatal.
_WAIT_SECONDS = int(os.environ.get("TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC", "10"))
_OPERATIONS_BEFORE_UCE = 1500


def note(event: str, **fields: object) -> None:
    """Add a line to the job's events."""
    line = {"event": event, "time": time.monotonic(), "rank": RANK, "pid": os.getpid(), **fields}
    with (FOLDER / "events").open("ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")


def trigger(kind: str, actor: int) -> None:
    """Make this rank or its node fail now, in the way that `kind` names."""
    match kind:
        case "kill" | "segfault" | "freeze":
            number = {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV, "freeze": signal.SIGSTOP}
            os.kill(os.getpid(), number[kind])
        case "exception":
            raise ValueError("a bad sample")
        case "stall":
            time.sleep(3600)
        case "nan":
            dist.all_reduce(torch.full((8,), torch.nan, device="npu"))
        case "mismatch":
            dist.broadcast(torch.ones(8, device="npu"), 0)
        case "deadlock":
            dist.recv(torch.ones(8, device="npu"), actor ^ 1)
        case "node_sigterm":
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(3600)
        case "node_kill" | "node_freeze":
            launcher, own = psutil.Process(os.getppid()), psutil.Process()
            others = [
                each for each in (launcher, *launcher.children(recursive=True)) if each != own
            ]
            for process in others:  # All are stopped first, so that none sees another go.
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            for process in (*others, own):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill() if kind == "node_kill" else process.suspend()


class Attempt:
    """One call of the example's restartable function, with the first fault that has not fired."""

    def __init__(self) -> None:
        plan: list[Any] = [*json.loads((FOLDER / "plan.json").read_text()), ("", 0, 0, "")]
        self.number = len(list(FOLDER.glob("fired-*")))
        self.kind, self.actor, self.step, self.phase = plan[self.number]
        self.done, self.begun_at = 0, time.monotonic()
        if self.kind == "uce" and self.actor == RANK:  # Only a new process reads it.
            device = os.environ["LOCAL_RANK"]
            os.environ["TORCH_NPU_FAULTS"] = f"uce:device={device},after={_OPERATIONS_BEFORE_UCE}"

    def reach(self, phase: str) -> None:
        """Fail, if this is the fault's moment. A recovery's phases come before any step."""
        is_due = phase in ("join", "load") or self.done >= self.step
        if phase != self.phase or not is_due or (self.kind == "uce" and self.actor != RANK):
            return
        self.phase = ""
        if self.kind in ("stall", "deadlock"):
            for group in dist.distributed_c10d._world.pg_map:  # A folder has one of its own.
                group.set_timeout(timedelta(seconds=_WAIT_SECONDS))
        if self.actor == RANK:
            (FOLDER / f"fired-{self.number}").touch()
            note("fault", kind=self.kind)
            trigger(self.kind, self.actor)
        elif self.kind == "deadlock" and self.actor ^ 1 == RANK:
            trigger(self.kind, RANK)
        if self.kind in ("nan", "mismatch", "deadlock"):
            dist.all_reduce(torch.ones(8, device="npu"))


def usage(process: psutil.Process) -> list[int]:
    """Its private memory and its descriptors."""
    memory = process.memory_info()
    return [memory.rss - memory.shared, process.num_fds()]


def useful_seconds() -> float:
    """This node's metric, or 0 if the launcher has none."""
    url = f"http://127.0.0.1:{os.environ['TORCH_NPU_LAUNCHER_METRICS_PORT']}/metrics"
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), without_proxy.open(url, timeout=30) as page:
        for line in page.read().decode().splitlines():
            if line.startswith("torch_npu_launcher_useful_seconds_total"):
                return float(line.split()[-1])
    return 0


def main() -> None:
    """Run the example, with its functions wrapped."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    example = importlib.import_module("train_fsdp2")
    attempt = Attempt()

    def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        original = getattr(owner, name)
        return lambda new: setattr(
            owner, name, lambda *a, **k: new(functools.partial(original, *a, **k))
        )

    @wraps(example, "join_and_train")
    def _(call: Callable[[], None]) -> None:
        nonlocal attempt
        attempt = Attempt()
        note("join", own=usage(psutil.Process()), launcher=usage(psutil.Process(os.getppid())))
        attempt.reach("join")
        call()
        note("end", useful=useful_seconds())

    @wraps(example, "resume")
    def _(call: Callable[[], int]) -> int:
        attempt.reach("load")
        attempt.done = call()
        return attempt.done

    @wraps(example, "train_step")
    def _(call: Callable[[], float]) -> float:
        attempt.done += 1
        if attempt.done == attempt.step - 3:  # Not right before it, or every save would be over.
            time.sleep(float(os.environ.get("LAUNCHER_BENCHMARK_STEADY", "0")))
        attempt.reach("step")
        loss = call()
        note("step", step=attempt.done, begun_at=attempt.begun_at)
        return loss

    @wraps(snapshot.Snapshot, "write")
    def _(call: Callable[[], None]) -> None:
        attempt.reach("save")  # The older step's slot has been given up by now.
        call()
        attempt.reach("copy")

    @wraps(CheckpointFolder, "load")
    def _(call: Callable[[], int]) -> int:
        note("disk", begun_at=attempt.begun_at)
        return call()

    example.main()


if __name__ == "__main__":
    main()
