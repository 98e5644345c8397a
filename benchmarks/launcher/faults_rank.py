"""The FSDP2 example, with the next fault of a plan. Started by faults.py."""

import importlib
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp

FOLDER = Path(os.environ["LAUNCHER_BENCHMARK_FOLDER"])
RANK = int(os.environ["RANK"])
_WAIT_SECONDS = 10  # The timeout, for faults that only a timeout makes fatal.
_OPERATIONS_BEFORE_UCE = 3000


def trigger(kind: str, actor: int) -> None:
    """Make this rank or its node fail now, in the way that `kind` names."""
    data = torch.ones(8, device="npu")
    match kind:
        case "kill" | "segfault" | "freeze":
            number = {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV, "freeze": signal.SIGSTOP}
            os.kill(os.getpid(), number[kind])
        case "exception":
            raise ValueError("a bad sample")
        case "stall":
            time.sleep(3600)
        case "nan":
            dist.all_reduce(data * torch.nan)
        case "mismatch":
            dist.broadcast(data, 0)
        case "deadlock":
            dist.recv(data, actor ^ 1)
        case "node_kill" | "node_sigterm":
            os.kill(os.getppid(), signal.SIGKILL if kind == "node_kill" else signal.SIGTERM)
            time.sleep(3600)
        case "node_freeze":
            import psutil

            launcher = psutil.Process(os.getppid())
            for process in (launcher, *launcher.children()):
                if process.pid != os.getpid():
                    process.suspend()
            os.kill(os.getpid(), signal.SIGSTOP)


def inject(example: Any, number: int, kind: str, actor: int, step: int) -> None:
    """Wrap the example's functions, so that rank `actor` fails at `step`."""
    resume, train_step = example.resume, example.train_step
    done = 0
    mark = FOLDER / f"fired-{number}"
    if kind == "uce" and actor == RANK:
        device = os.environ["LOCAL_RANK"]
        os.environ["TORCH_NPU_FAULTS"] = f"uce:device={device},after={_OPERATIONS_BEFORE_UCE}"

    def counting_resume(*arguments: Any) -> int:
        nonlocal done
        done = int(resume(*arguments))
        if kind == "uce":
            mark.touch()
        return done

    def faulty_step(*arguments: Any) -> Any:
        nonlocal done
        done += 1
        if done >= step and kind != "uce":
            if kind in ("stall", "deadlock"):
                world: Any = dist.group.WORLD
                backend = world._get_backend(torch.device("npu"))
                backend._set_default_timeout(timedelta(seconds=_WAIT_SECONDS))
            if actor == RANK:
                mark.touch()
                trigger(kind, actor)
            elif kind == "deadlock" and actor ^ 1 == RANK:
                trigger(kind, RANK)
            dist.all_reduce(torch.ones(8, device="npu"))
        return train_step(*arguments)

    example.resume, example.train_step = counting_resume, faulty_step


def main() -> None:
    """Run the example, with the first fault that has not fired yet."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    example = importlib.import_module("train_fsdp2")
    plan = json.loads((FOLDER / "plan.json").read_text())
    if (number := len(list(FOLDER.glob("fired-*")))) < len(plan):
        inject(example, number, *plan[number])
    example.main()


if __name__ == "__main__":
    main()
