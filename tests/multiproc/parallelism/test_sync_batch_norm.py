"""nn.SyncBatchNorm against BatchNorm on the whole batch."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from multiproc.harness import run_ranks

pytestmark = [pytest.mark.both_drivers, pytest.mark.filterwarnings("ignore:The operator")]


def statistics(module):
    return module.running_mean.cpu().clone(), module.running_var.cpu().clone()


def test_batches_with_few_samples_or_none():
    def body(me):
        torch.manual_seed(0)
        ours, whole = nn.SyncBatchNorm(3).npu(), nn.BatchNorm1d(3)
        for sizes in (3, 2), (4, 0), (0, 0), (1, 1):
            x, grad = torch.randn(sum(sizes), 3, requires_grad=True), torch.randn(sum(sizes), 3)
            mine = x.detach().split(sizes)[me.rank].npu().requires_grad_()
            found, expected = ours(mine), whole(x)
            found.backward(grad.split(sizes)[me.rank].npu())
            expected.backward(grad)
            assert_close(found.cpu(), expected.split(sizes)[me.rank])
            assert_close(statistics(ours), statistics(whole))
            if sizes[me.rank]:
                assert_close(mine.grad.cpu(), x.grad.split(sizes)[me.rank], rtol=1e-3, atol=1e-4)

        # One sample in all moves the mean, and says nothing about the variance.
        ours(torch.ones(me.rank, 3, device="npu"))
        whole.running_mean.lerp_(torch.ones(3), 0.1)
        assert_close(statistics(ours), statistics(whole))
        assert_close(ours.eval()(x.npu()).cpu(), whole.eval()(x))

    run_ranks(body, 2)


def test_a_rank_without_samples_need_not_be_filtered_out():
    means, invstds = torch.tensor([[2.0], [0.0]]).npu(), torch.tensor([[0.5], [0.0]]).npu()
    counts = torch.tensor([4.0, 0.0]).npu()
    found = torch.batch_norm_gather_stats_with_counts(
        means, means, invstds, None, None, 0.1, 1e-5, counts
    )
    assert_close(found, (means[0], invstds[0]))


def test_half_precision_with_an_empty_rank_or_more_samples_than_fp16_counts():
    def body(me):
        torch.manual_seed(0)
        for sizes, dtype in ((4, 0), torch.float32), ((70_000, 10), torch.float16):
            ours, whole = nn.SyncBatchNorm(2).to("npu", dtype), nn.BatchNorm1d(2)
            x = (torch.randn(sum(sizes), 2) * 2 + 1).half()
            found = ours(x.split(sizes)[me.rank].npu().requires_grad_())
            found.sum().backward()
            expected = whole(x.float()).half().split(sizes)[me.rank]
            assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-3)
            assert_close(statistics(ours), statistics(whole.to(dtype)))

    run_ranks(body, 2)
