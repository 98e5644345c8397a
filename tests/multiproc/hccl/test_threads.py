"""Many threads in one rank at once. `make test-threads` runs this under ThreadSanitizer."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks
from torch_npu.distributed import watchdog

pytestmark = pytest.mark.both_drivers

THREADS = 3
STEPS = 60


def train(rank, group):
    torch.npu.set_device(rank)
    side = torch.npu.Stream()
    for step in range(STEPS):
        data = torch.full((1 + 500 * step,), rank + step).pin_memory().to("npu", non_blocking=True)
        side.wait_stream(torch.npu.current_stream())
        data.record_stream(side)
        with torch.npu.stream(side):
            if work := dist.all_reduce(data, group=group, async_op=step % 2 == 0):
                work.wait()
            done = side.record_event()
        done.synchronize()
        assert data.min().item() == data.max().item() == 2 * step + 1


def test_threads_with_a_group_each_while_another_looks_on_and_makes_groups():
    def body(me):
        groups = [dist.new_group() for _ in range(THREADS)]
        with ThreadPoolExecutor(THREADS) as pool:
            trainings = [pool.submit(train, me.rank, group) for group in groups]
            for _ in range(5):
                group = dist.new_group()
                dist.barrier(group)
                torch.npu.empty_cache()
                torch.npu.memory_snapshot()
                assert not watchdog.status()["incident"]
                dist.destroy_process_group(group)
            for training in trainings:
                training.result()
        torch.npu.synchronize()
        return torch.npu.memory_allocated()

    assert run_ranks(body, 2) == [0, 0]


def test_threads_connect_their_groups_in_any_order():
    def connect(rank, group):
        torch.npu.set_device(rank)
        with torch.npu.stream(torch.npu.Stream()):
            for bits in range(12):  # On a card, each size connects anew.
                dist.all_reduce(data := torch.ones(1 << bits, device="npu"), group=group)
                assert data[-1].item() == 2
            (dist.recv if rank else dist.send)(data := data + rank, 1 - rank, group)
            return data[-1].item()

    def body(me):
        groups = [dist.new_group() for _ in range(6)]
        with ThreadPoolExecutor(len(groups)) as pool:
            return list(pool.map(partial(connect, me.rank), groups[::-1] if me.rank else groups))

    assert run_ranks(body, 2) == [[2] * 6] * 2
