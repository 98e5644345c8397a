"""AVG, which some drivers make of a sum and a division."""

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers


def test_an_average_of_fp16_is_finite_where_the_sum_is_not():
    def body(me):
        data = torch.full((2,), 40_000 + 64 * me.rank, dtype=torch.float16, device="npu")
        dist.reduce_scatter_single(share := data.new_empty(1), data, dist.ReduceOp.AVG)
        dist.all_reduce(data, dist.ReduceOp.AVG)
        return share.tolist() + data.tolist()

    assert run_ranks(body, 2) == [[40_032] * 3] * 2
