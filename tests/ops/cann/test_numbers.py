"""Numbers that go into arithmetic are not rounded to the tensors' dtype."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.cann_only

# Each is given a function that makes tensors. Their values are exact in fp16 and bf16.
CASES = {
    "mul": lambda t: t(0.5, 2**-10) * 65536.0,
    "mul by a tiny number": lambda t: t(32768, 1024).mul_(1e-8),
    "mul by an integer": lambda t: t(0.75, 0.375) * 257,
    "mul by a number on the host": lambda t: torch.tensor(1e5) * t(0.5, 0.25),
    "mul by a number on the device": lambda t: t(0.5, 0.25) * t(1).float().sum().mul(1e5),
    "div": lambda t: t(1024, 3) / 65536,
    "div by an integer": lambda t: t(1, 3, 5, 7) / 257,
    "div of a number": lambda t: torch.div(torch.tensor(1e5), t(4, 8)),
    "add": lambda t: t(-32768, -49152) + 70001.0,
    "sub": lambda t: t(1, 2) - 0.9999,
    "rsub": lambda t: 1.0001 - t(1, 2),
    "add with alpha": lambda t: t(1, 2).add_(t(1, 2), alpha=-0.9999),
    "add of a number with alpha": lambda t: torch.add(t(0, 1), 1024, alpha=1e-8),
    "sub with alpha": lambda t: torch.sub(t(1, 2), t(0.25, 0.5), alpha=1e5),
    "addcmul": lambda t: t(0, 1).addcmul_(t(1024, 2048), t(1024, 2), value=1e-8),
    "addcmul that cancels": lambda t: torch.addcmul(t(1, 4), t(1, 2), t(1, 2), value=-0.9999),
    "addcdiv": lambda t: torch.addcdiv(t(0, 1), t(1, 2), t(8, 16), value=1e5),
    "addcdiv that cancels": lambda t: t(1, 2).addcdiv_(t(2, 4), t(2, 2), value=-0.9999),
    "lerp": lambda t: t(1024, 64).lerp_(t(0, 1), 0.9999),
    "foreach": lambda t: torch._foreach_div([t(1024, 3)], 65536)[0],
    "dropout's gradient": lambda t: torch.ops.aten.native_dropout_backward(
        t(0.25, 0.5), t(1, 0).bool(), 1e5
    ),
    "addmm": lambda t: torch.addmm(t(0), t(4096)[None], t(4096)[None], alpha=1e-8),
    "addmm with beta": lambda t: torch.addmm(t(4096), t(0)[None], t(0)[None], beta=1e-8),
    "baddbmm": lambda t: torch.baddbmm(t(1), *[t(512)[None, None]] * 2, alpha=0.125),
    "addmv": lambda t: torch.addmv(t(1), t(512)[None], t(512), alpha=0.125),
}


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_half_precision_is_rounded_once(name, dtype):
    found = CASES[name](lambda *values: torch.tensor(values, dtype=dtype, device="npu"))
    expected = CASES[name](lambda *values: torch.tensor(values, dtype=torch.float32))
    assert_close(found.cpu(), expected.to(dtype), rtol=0, atol=0)


def test_the_gradient_of_a_long_fp16_mean_is_not_zero():
    x = torch.ones(70_000, dtype=torch.float16, device="npu", requires_grad=True)
    (x.mean() * 1024).backward()
    assert_close(x.grad.cpu(), torch.full_like(x, 1024 / 70_000, device="cpu"))


@pytest.mark.filterwarnings("ignore:The operator")
@pytest.mark.parametrize(("dtype", "alpha"), [(torch.int32, 2**24 + 1), (torch.float64, 1 + 1e-10)])
def test_alpha_is_not_rounded_to_fp32(dtype, alpha, monkeypatch):
    monkeypatch.delenv("TORCH_NPU_FALLBACK_CPU_DISABLE")
    x = torch.ones(1, dtype=dtype, device="npu")
    assert (x.add(x, alpha=alpha).item(), x.sub(x, alpha=alpha).item()) == (1 + alpha, 1 - alpha)
