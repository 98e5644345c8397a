"""Strict mode refuses what a card would, and nothing else."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_npu
from multiproc.harness import run_ranks

STRICT = {"TORCH_NPU_HOST_STRICT": " On "}


def ones(*size, dtype=torch.float32):
    return torch.ones(size, dtype=dtype).npu()


def attention(heads, width):
    return F.scaled_dot_product_attention(*[ones(1, heads, 1, width)] * 3)


def fused_attention(heads, width):
    return torch_npu.npu_fusion_attention(*[ones(1, heads, 1, width)] * 3, heads, "BNSD")[0]


def rotate(width, dtype=torch.float32):
    return torch_npu.npu_rotary_mul(ones(1, 1, 1, width, dtype=dtype), *[ones(1, 1, 1, width)] * 2)


def norm_gradient(*size):
    x, gamma = ones(*size), ones(size[-1])
    return torch_npu.npu_rms_norm_backward(x, x, gamma, torch_npu.npu_rms_norm(x, gamma)[1])[0]


def reduce(dtype, op=dist.ReduceOp.SUM):
    dist.all_reduce(ones(2, dtype=dtype), op)


def scatter_unevenly(dtype, op=dist.ReduceOp.SUM):
    output = ones(dist.get_rank() + 1, dtype=dtype)
    torch_npu.distributed.reduce_scatter_tensor_uneven(output, ones(3, dtype=dtype), [1, 2], op)


def send_to_self():
    pair = [dist.P2POp(op, ones(1), dist.get_rank()) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()


PRODUCT = dist.ReduceOp.PRODUCT
REFUSED = [
    ("aten::mm.*but got float64", lambda: torch.mm(*[ones(2, 2, dtype=torch.float64)] * 2)),
    ("aten::matmul.*but got int64", lambda: torch.matmul(*[ones(2, dtype=torch.int64)] * 2)),
    ("aten::addmm.*float64", lambda: torch.nn.Linear(2, 2).double().npu()(ones(1, 2).double())),
    ("aten::bmm.*complex64", lambda: torch.bmm(*[ones(1, 2, 2, dtype=torch.complex64)] * 2)),
    ("at most 6 dimensions", lambda: ones(*[1] * 7) @ ones(1, 1)),
    ("at most 6 dimensions", torch.inference_mode()(lambda: ones(*[1] * 7) @ ones(1, 1))),
    ("aten::add.*at most 8 dimensions", lambda: ones(*[1] * 9) + 1),
    ("aten::copy_.*at most 8 dimensions", lambda: ones(*[2] * 9).mT.contiguous()),
    ("at most 8 dimensions", lambda: torch._foreach_neg([ones(*[1] * 9)])),
    ("no dtype float8_e4m3fnuz", lambda: ones(1).to(torch.float8_e4m3fnuz)),
    ("256 heads", lambda: attention(257, 2)),
    ("768 elements", lambda: attention(1, 769)),
    ("256 heads", lambda: fused_attention(257, 2)),
    ("768 elements", lambda: fused_attention(1, 770)),
    ("at most 894", lambda: rotate(896)),
    ("one dtype", lambda: rotate(2, torch.bfloat16)),
    ("at least 2 dimensions", lambda: norm_gradient(2)),
    ("no sparse", lambda: ones(2).to_sparse()),
    ("no sparse", lambda: torch.ones(2).to_sparse().npu().coalesce()),
    ("cannot reduce float64", lambda: reduce(torch.float64)),
    ("cannot reduce uint32", lambda: reduce(torch.uint32)),
    ("no PRODUCT of bfloat16", lambda: reduce(torch.bfloat16, PRODUCT)),
    ("no PRODUCT of int16", lambda: reduce(torch.int16, PRODUCT)),
    ("cannot reduce uint8", lambda: scatter_unevenly(torch.uint8)),
    ("uneven", lambda: scatter_unevenly(torch.int64)),
    ("uneven", lambda: scatter_unevenly(torch.float32, PRODUCT)),
    ("cannot move float8_e5m2", lambda: dist.broadcast(ones(1, dtype=torch.float8_e5m2), 0)),
    ("send to itself", send_to_self),
]


@pytest.mark.parametrize("env", [STRICT, {}], ids=["strict", "lenient"])
def test_each_limit_holds_only_in_strict_mode(env):
    def body(me):
        for reason, attempt in REFUSED:
            if env:
                explained = rf"(?s){reason}.*TORCH_NPU_HOST_STRICT.*ERR0[12]007"
                with pytest.raises(NotImplementedError, match=explained):
                    attempt()
            else:
                attempt()
        total = ones(1)
        dist.all_reduce(total)
        return total.item()

    assert run_ranks(body, 2, env=env) == [2, 2]


def test_what_a_card_runs_gives_the_same_results():
    def body(me):
        for dtype in (torch.bool, torch.uint8, torch.int64, torch.complex64):
            reduce(dtype)
        dist.broadcast(ones(1, dtype=torch.float64), 0)
        dist.all_gather_object([None] * 2, me.rank)
        dist.barrier()
        scatter_unevenly(torch.float32)
        results = [
            ones(*[1] * 8) + 1,
            ones(*[1] * 9).clone(),
            ones(*[2] * 5).repeat(*[2] * 5),
            ones(*[1] * 6) @ ones(1, 1),
            ones(2).double().sum(),
            attention(256, 768),
            fused_attention(256, 768),
            rotate(894),
            norm_gradient(1, 2),
        ]
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 8, device="npu")
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            results.append(model(torch.randn(3, 2, 8, device="npu")).square().mean())
            results[-1].backward()
            optimizer.step()
        return [each.tolist() for each in results]

    assert run_ranks(body, 2, env=STRICT) == run_ranks(body, 2)
