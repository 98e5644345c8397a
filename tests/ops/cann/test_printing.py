"""A tensor on the double prints as it does on the CPU, with the CPU fallback disabled."""

import re

import pytest
import torch

pytestmark = [pytest.mark.cann_only, pytest.mark.usefixtures("on_the_card")]

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def assert_prints_alike(tensor, view=lambda tensor: tensor):
    twin = tensor.detach().npu().requires_grad_(tensor.requires_grad)
    # The device's name moves the line breaks.
    found, expected = (re.sub(r"\s+", " ", repr(view(each))) for each in (twin, tensor))
    assert ", device='npu:0'" in found
    assert found.replace(", device='npu:0'", "") == expected


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_each_size(dtype):
    for shape in (), (0, 3), (2, 3), (2000,), (11, 10, 12):  # The last two are summarised.
        assert_prints_alike((50 * torch.rand(shape)).to(dtype))
    assert_prints_alike((50 * torch.rand(40, 60)).to(dtype), torch.t)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_notation(dtype):
    nan, inf = float("nan"), float("inf")
    for values in [1, -20], [0, 0], [1e-5, 6e4], [0.5, nan, inf, -inf, 0], [nan, inf]:
        assert_prints_alike(torch.tensor(values, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_with_gradients(dtype):
    leaf = torch.randn(2, 3, dtype=dtype, requires_grad=True)
    assert_prints_alike(leaf)
    assert_prints_alike(leaf, lambda tensor: tensor * 2)
    assert_prints_alike(leaf, torch.nn.Parameter)
    assert f"{leaf.npu()[0, 0]:.3f}" == f"{leaf[0, 0]:.3f}"
