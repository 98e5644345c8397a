"""A job for torchrun, with no code for the watchdog: job_with_a_fault.py BACKEND FAULT.

It needs only torch, and for `hccl` Huawei's torch_npu. Rank 1 is at fault.
"""

import os
import signal
import sys
import time
from datetime import timedelta

if sys.argv[1] == "hccl":
    import torch_npu  # noqa: F401  (before torch, as some scripts have it)

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

backend, fault = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = {"gloo": "cpu", "hccl": "npu", "nccl": "cuda"}[backend]
if fault == "none":  # Loaded at its first use, it would keep the faster ranks waiting.
    import torch._dynamo
if device != "cpu":
    torch.get_device_module(device).set_device(rank)
dist.init_process_group(backend, timeout=timedelta(seconds=120))


def full(value, count=6, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype).to(device)


def reduce(op=dist.ReduceOp.SUM, dtype=torch.float32, **options):
    work = dist.all_reduce(data := full(1, dtype=dtype), op, **options)
    if work:
        work.wait()
    return data.cpu()[0].item()


def use_everything():
    assert reduce(async_op=True) == size
    dist.broadcast(data := full(rank), 1)
    assert data.tolist() == [1] * 6
    dist.all_gather_into_tensor(whole := full(0, 6 * size), full(rank))
    assert whole.tolist()[::6] == list(range(size))
    dist.reduce_scatter_tensor(part := full(0), whole)
    assert part.tolist()[0] == rank * size
    dist.all_to_all_single(received := full(0), full(rank))
    assert set(received.tolist()) == set(range(size))
    total = functional.all_reduce(full(1), "sum", dist.group.WORLD)
    assert functional.wait_tensor(total).tolist()[0] == size
    ring = [
        dist.P2POp(dist.isend, full(rank), (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.tolist()[0] == (rank - 1) % size
    pair = dist.new_group([0, 1])
    assert rank > 1 or reduce(group=pair) == 2
    if device == "cpu":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
    if device != "npu":  # Huawei's barrier needs an operator that the test double lacks.
        dist.barrier()


def step(is_faulty):
    if is_faulty and fault == "dead":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_faulty and fault == "stalled":
        time.sleep(120)  # Until torchrun ends it.
    if is_faulty and fault == "mismatch":
        return dist.broadcast(full(1), 0)
    time.sleep(0.09 if fault == "straggler" and rank == 1 else 0.03)  # The step's work.
    if is_faulty and fault == "completed":
        return reduce(dtype=torch.int32) if device == "cpu" else reduce(dist.ReduceOp.MAX)
    return reduce(group=group)


assert reduce(dist.ReduceOp.MAX) == 1 and reduce() == size
use_everything()
if fault == "none":
    time.sleep(1.5)  # A call that was left open would now pass for a hung one.
group = None
if fault == "stalled":  # Not every release can shorten the timeout of a group that exists.
    group = dist.new_group(timeout=timedelta(seconds=8))
for number in range(40 if fault == "straggler" else 6):
    step(rank == 1 and number == 5)
dist.destroy_process_group()
