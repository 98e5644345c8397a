"""The callbacks of futures, of which DDP's communication hooks are made."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from multiproc.verdicts import ones

pytestmark = pytest.mark.both_drivers


@pytest.mark.cann_only  # The host driver's kernels wait for their stream.
def test_a_callback_may_use_the_callers_tensors_and_holds_nobody_up():
    def body(me):
        late, first, second = dist.new_group(), ones(), ones()
        assert_group_works()
        assert_group_works(late)
        if me.rank == 1:
            me.wait_for("reused")
            dist.all_reduce(first, async_op=True).wait()
            me.wait_for("chained")
            return dist.all_reduce(second, group=late)

        # Freed while the callback's kernels are still queued.
        def hook(alone, listed):
            future = dist.all_reduce(first, async_op=True).get_future()
            return future.then(lambda done: torch.cat([done.value()[0] + alone, listed]))

        future = hook(ones() * 10, ones() * 20)
        others = [torch.full((4,), -1.0, device="npu") for _ in range(16)]
        assert others[-1].tolist() == [-1] * 4
        me.announce("reused")
        assert future.wait().tolist() == [12] * 4 + [20] * 4

        # Written by the caller's stream, long after the future's own work.
        dist.all_reduce(second, group=late)
        future = future.then(lambda done: done.value()[:4] + second)
        me.announce("chained")
        assert future.wait().tolist() == [14] * 4

    run_ranks(body, 2)


def test_power_sgd_gives_what_it_gives_with_synchronization():
    hook = powerSGD_hook.powerSGD_hook

    def gradients(rank, is_synchronized, **options):
        def synchronized(state, bucket):
            future = hook(state, bucket)
            torch.npu.synchronize()
            return future

        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        model = DistributedDataParallel(layers.npu(), bucket_cap_mb=0.001)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, **options)
        model.register_comm_hook(state, synchronized if is_synchronized else hook)
        batches = torch.randn(5, 8, 16, generator=torch.Generator().manual_seed(rank))
        for batch in batches.npu():
            model(batch).square().mean().backward()
        return [each.grad.cpu() for each in model.parameters()]

    def body(me):
        for options in ({}, {"warm_start": False}, {"batch_tensors_with_same_shape": True}):
            actual, expected = (gradients(me.rank, way, **options) for way in (False, True))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    run_ranks(body, 2)
