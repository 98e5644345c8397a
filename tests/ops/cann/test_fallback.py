"""The CPU fallback on the double, and strict mode's forecast of it on the host driver."""

import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from npu.memory.allocations import in_fresh_process
from torch.testing import assert_close

import torch_npu

on_cann = pytest.mark.cann_only
both = pytest.mark.both_drivers


def in_a_process(body, **env):
    """Warnings and counts are per process. The cann driver ignores strict mode."""
    return in_fresh_process(body, **{"TORCH_NPU_HOST_STRICT": "1", **env})


def mixed_work():
    x = torch.rand(4, 4, device="npu", requires_grad=True)
    y = x.erfinv() + x.erfinv() + x.sort().values + x.detach().median()
    y = F.conv1d(y[None], x[..., None], stride=64)[0] + x.double().tanh().float()
    y = F.scaled_dot_product_attention(*[y.view(1, 1, 4, 4)] * 3, is_causal=True)
    y = torch_npu.npu_fusion_attention(y, y, y, 1, "BNSD")[0]
    F.layer_norm(F.dropout(y.repeat(1, 2, 1, 1)), [4]).sum().backward()
    torch._foreach_tan_([x.grad, x.grad.clone()])
    torch._foreach_mul_([x.grad], 2)
    x.grad.to(torch.complex64)
    x[:0].erfinv()  # It copies nothing.


@both
def test_each_operator_warns_once_and_is_counted():
    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mixed_work()
        return [str(each.message) for each in caught], torch_npu.npu.cpu_fallback_counts()

    messages, counts = in_a_process(body)
    assert counts == {
        "aten::erfinv": 4,  # Its gradient calls it again.
        "aten::median": 1,
        "aten::convolution": 1,
        "aten::convolution_backward": 1,
        "aten::tanh": 1,
        "aten::tanh_backward": 1,
        "aten::tan_": 2,
        "aten::copy_": 1,
    }
    assert sorted(re.search(r"aten::\w+", each)[0] for each in messages) == sorted(counts)
    assert any("aten::tanh with these arguments (float64[4, 4])" in each for each in messages)
    assert all(("would fall" in each) == (torch_npu.driver_name() == "host") for each in messages)


@both
def test_the_fallback_can_be_silenced_or_forbidden():
    def body():
        x = torch.full((2,), 0.5, device="npu")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            x.erfinv()
        os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = " True "
        with pytest.raises(NotImplementedError, match=r"(?s)aten::erfinv_ .*DISABLE.*ERR01007"):
            x.erfinv_()
        os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "perhaps"
        with pytest.raises(RuntimeError, match="TORCH_NPU_FALLBACK_CPU_DISABLE='perhaps'"):
            x.erfinv_()
        return x.tolist(), torch_npu.npu.cpu_fallback_counts()

    assert in_a_process(body, TORCH_NPU_WARNING_DISABLE="1") == ([0.5, 0.5], {"aten::erfinv": 1})


def test_without_strict_mode_the_host_driver_names_nothing():
    def body():
        mixed_work()
        return torch_npu.npu.cpu_fallback_counts()

    assert in_a_process(body, TORCH_NPU_HOST_STRICT="0", TORCH_NPU_FALLBACK_CPU_DISABLE="1") == {}


def through_a_view(x):
    x[:, 1::2].tan_()
    return x


def into_outputs(x):
    outputs = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    assert torch.kthvalue(x, 2, out=outputs).values is outputs[0]
    return outputs


def with_statistics(x):
    x = x.double()
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return F.batch_norm(x, mean, variance, training=True), mean, variance


@on_cann
@pytest.mark.filterwarnings("ignore:The operator")
@pytest.mark.parametrize(
    "compute",
    [
        through_a_view,
        into_outputs,
        with_statistics,
        lambda x: x.unique(dim=0),
        lambda x: x.double() @ x.double().T,
        lambda x: torch.complex(x, x).conj() @ torch.complex(x, -x).T,
        lambda x: torch.complex(x, x).conj().imag.T.contiguous(),
        lambda x: x.view(3, 2, 2, *[1] * 7).transpose(0, 1).contiguous() + 1,
        lambda x: torch.logspace(0, 1, 5, device=x.device),
        lambda x: torch.tril_indices(3, 3, device=x.device),
    ],
)
def test_the_fallback_behaves_as_the_cpu(compute):
    x = torch.randn(3, 4)
    found = compute(x.npu())
    assert all(each.is_npu for each in (found if isinstance(found, tuple) else [found]))
    assert_close(found, compute(x.clone()), check_device=False)


@on_cann
@pytest.mark.filterwarnings("ignore:The operator")
def test_the_fallback_draws_from_the_devices_generator():
    state = torch.get_rng_state()
    torch.npu.manual_seed(3)
    draw = torch.empty(50, device="npu").geometric_
    first, second = (draw(0.1).tolist() for _ in range(2))
    assert draw(0.1, generator=torch.Generator("npu").manual_seed(3)).tolist() == first != second
    assert torch.equal(torch.get_rng_state(), state)
