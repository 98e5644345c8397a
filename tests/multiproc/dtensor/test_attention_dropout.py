"""Dropout in `npu_fusion_attention` on DTensors."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import torch_npu
from multiproc.harness import run_ranks

pytestmark = [pytest.mark.both_drivers, pytest.mark.filterwarnings("ignore:The operator")]


def test_backward_drops_what_forward_did_however_the_gradient_is_sharded():
    def body(me):
        mesh = init_device_mesh("npu", (2,))
        eye = torch.eye(16).repeat(2, 2, 1, 1)
        for forward, backward in (Replicate(), Shard(1)), (Shard(0), Shard(1)):
            query, value, grad = (
                distribute_tensor(each, mesh, [placement], src_data_rank=None)
                for each, placement in ((eye * 0, forward), (eye, forward), (eye, backward))
            )
            value.requires_grad_()
            out = torch_npu.npu_fusion_attention(query, query, value, 2, "BNSD", keep_prob=0.5)[0]
            out.backward(grad)
            weights = out.full_tensor().cpu()
            torch.testing.assert_close(value.grad.full_tensor().cpu(), weights.mT)
            assert not torch.equal(weights[0, 0], weights[1, 1])

    run_ranks(body, 2)
