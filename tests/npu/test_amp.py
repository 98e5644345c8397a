"""Autocast and loss scaling."""

import pytest
import torch
import torch.nn.functional as F
from multiproc.harness import run_ranks
from programs import run_python
from torch import nn

HALVES = [torch.float16, torch.bfloat16]


def ones(dtype=torch.float32):
    return torch.ones(2, 2, device="npu", dtype=dtype)


@pytest.mark.parametrize("half", HALVES)
def test_each_kind_of_operator_gets_its_precision(half):
    assert half in torch.npu.get_amp_supported_dtype() and torch.npu.is_bf16_supported()
    wide, narrow = ones(), ones(half)
    with torch.autocast("npu", half):
        lowered = [
            wide @ wide,
            F.linear(wide, narrow, wide[0]),
            torch.einsum("ij,jk", wide, wide),
            F.conv1d(wide[None], wide[..., None]),
            F.scaled_dot_product_attention(*[wide[None, None]] * 3),
            nn.LSTMCell(2, 2).npu()(wide, (narrow, narrow))[0],
            narrow.relu(),
            F.rms_norm(narrow, [2]),
            F.interpolate(narrow[None], scale_factor=2),
            narrow.sum(dtype=half),
            torch.addcmul(narrow, narrow, narrow),
        ]
        widened = [
            narrow.exp(),
            narrow.sum(),
            narrow.softmax(0),
            narrow.norm(),
            torch.ops.aten.norm.Scalar(narrow),
            F.layer_norm(narrow, [2]),
            F.cross_entropy(narrow, ones(torch.int64)[0]),
            torch.dot(narrow[0], wide[0]),
            torch.ones(2, 2) @ torch.ones(2, 2),
        ]
        assert (wide.double() @ wide.double()).dtype == torch.float64
        assert ones(torch.int64).sum().dtype == torch.int64
    assert [each.dtype for each in lowered] == [half] * len(lowered)
    assert [each.dtype for each in widened] == [torch.float32] * len(widened)


def test_the_device_module_reads_and_sets_the_state():
    with torch.npu.amp.autocast():
        assert torch.npu.is_autocast_enabled() and torch.npu.get_autocast_dtype() == torch.float16
        torch.npu.set_autocast_dtype(torch.bfloat16)
        assert (ones() @ ones()).dtype == torch.bfloat16
        torch.npu.set_autocast_enabled(False)
        assert (ones() @ ones()).dtype == torch.float32


def test_control_flow_runs_under_autocast():
    with torch.autocast("npu"):
        assert (
            torch.cond(ones().all(), lambda x: x @ x, lambda x: -x @ x, (ones(),)).dtype
            == torch.float16
        )


def test_a_loss_that_would_overflow_is_refused():
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(ones(), ones())


def test_custom_functions_run_backward_as_they_ran_forward():
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.npu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append((x @ x).dtype)
            return x @ x

        @staticmethod
        @torch.npu.amp.custom_bwd
        def backward(ctx, gradient):
            seen.append((gradient @ gradient).dtype)
            return gradient

    with torch.autocast("npu"):
        Square.apply(ones(torch.float16).requires_grad_()).sum().backward()
    assert seen == [torch.float32] * 2


def test_fake_tensors_are_cast_before_any_device_is_used():
    program = """
        import torch
        with torch._subclasses.FakeTensorMode(), torch.autocast("npu"):
            x = torch.ones(2, 2, device="npu:0")
            print((x @ x).dtype)
    """
    assert run_python(program).stdout == "torch.float16\n"


def scaled_step(scaler, optimizer, weight, factor):
    optimizer.zero_grad()
    with torch.autocast("npu"):
        loss = (ones() @ weight).sum() * factor
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return weight[0, 0].item(), scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dynamic", "scales"), [(True, [8, 4, 4, 8]), (False, [8] * 4)])
def test_a_step_that_overflows_is_skipped(dynamic, scales, fused):
    weight = nn.Parameter(ones())
    optimizer = torch.optim.SGD([weight], lr=0.5, fused=fused)
    scaler = torch.npu.amp.GradScaler(8.0, growth_interval=2, dynamic=dynamic)
    steps = [scaled_step(scaler, optimizer, weight, factor) for factor in (1, 1e5, 1, 1)]
    assert steps == list(zip([0, 0, -1, -2], scales, strict=True))
    restored = torch.amp.GradScaler("npu")
    restored.load_state_dict(scaler.state_dict())
    assert restored.get_scale() == 8


def test_the_sharded_scaler_skips_on_every_rank_when_one_overflows():
    def body(me):
        from torch_npu.npu.amp.sharded_grad_scaler import ShardedGradScaler

        weight = nn.Parameter(ones())
        optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ShardedGradScaler(8.0, device="npu")
        return [scaled_step(scaler, optimizer, weight, factor) for factor in (1e5**me.rank, 1)]

    assert run_ranks(body, 2) == [[(1, 4), (0, 4)]] * 2
