"""Loops on `all_reduce` until the file `finish` exists. Arguments: a fault for each generation."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from idle_worker import FOLDER, note, stall_until_killed

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
fault = dict(enumerate(sys.argv[1:])).get(int(os.environ["TORCH_NPU_GENERATION"]))


def start_stubborn_child():
    """It leaves the worker's session and its parent, ignores SIGTERM, and holds device memory."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        held = torch.ones(1024, device="npu")
        note("child", sum=held.sum().item())
        os.write(writer, b"x")
        stall_until_killed()
    os.close(writer)
    os.read(reader, 1)


def misbehave(data):
    if fault == "exit":
        sys.exit(1)
    elif fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "stalled":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stall_until_killed()
    elif fault == "mismatch":
        dist.all_reduce(data[:1])
    elif fault == "nan":
        dist.all_reduce(data * torch.nan)
    elif fault == "deadlock":
        dist.recv(data, 0)


if os.environ.get("STUBBORN_CHILDREN"):
    earlier = [int(pid) for pid in os.listdir(FOLDER / "pids")]
    note("starting", alive=[pid for pid in earlier if os.path.exists(f"/proc/{pid}")])
    start_stubborn_child()
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
store = dist.distributed_c10d._get_default_store()
visits = store.add(f"visits of rank {rank}", 1)
total = torch.tensor([rank + 1.0], device="npu")
dist.all_reduce(total)
note("working", sum=total.item(), visits=visits)
if fault in ("stalled", "deadlock"):
    dist.group.WORLD._get_backend(total.device)._set_default_timeout(timedelta(seconds=6))

while True:
    data = torch.tensor([float((FOLDER / name).exists()) for name in ("finish", "go")]).npu()
    try:
        dist.all_reduce(data)
        finish, go = data.tolist()
        if fault and go and rank == size - 1:
            misbehave(data)
        elif fault == "deadlock" and go and rank == 0:
            dist.recv(data, size - 1)
    except dist.DistBackendError:
        if fault in ("frozen", "stalled"):
            stall_until_killed()  # So no worker exits, and only the verdict can end the attempt.
        raise
    if finish and not fault:
        break
    time.sleep(0.05)  # A step's work.
dist.destroy_process_group()
