import itertools

import pytest
import torch

ROUTES = [("cpu", "npu:0"), ("npu:0", "cpu"), ("npu:0", "npu:0"), ("npu:0", "npu:1")]
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
VIEWS = {
    "dense": lambda x: x[1:5].flatten()[:16].view(4, 4),
    "transposed": lambda x: x.flatten()[:16].view(4, 4).t(),
    "gaps": lambda x: x[::2, 1::2],
    "conjugate": lambda x: x.flatten()[:16].view(4, 4).conj(),
    "negative": lambda x: x.flatten()[:16].view(4, 4)._neg_view(),
}
BROADCASTS = {"row": lambda x: x[0, :4], "scalar": lambda x: x[1, 1]}

pytestmark = pytest.mark.parametrize(("here", "there"), ROUTES)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_every_layout_copies_into_every_other(here, there, non_blocking):
    def place(tensor, device):
        return tensor.pin_memory() if device == "cpu" and non_blocking else tensor.to(device)

    for read, write in itertools.product(VIEWS | BROADCASTS, VIEWS):
        values, expected = torch.randn(2, 8, 8, dtype=torch.complex64)
        source, target = place(values, here), place(expected.clone(), there)
        VIEWS[write](expected).copy_((VIEWS | BROADCASTS)[read](values))
        VIEWS[write](target).copy_((VIEWS | BROADCASTS)[read](source), non_blocking)
        torch.npu.synchronize()
        assert torch.equal(target.cpu(), expected), (read, write)


def test_every_dtype_converts_to_every_other(here, there):
    for old, new in itertools.product(DTYPES, DTYPES):
        values = (torch.arange(6) * 1.5).to(old)
        assert torch.equal(values.to(here).to(there, new).cpu(), values.to(new)), (old, new)


def test_the_memory_format_is_kept(here, there):
    image = torch.randn(2, 3, 4, 5, device=here).contiguous(memory_format=torch.channels_last)
    assert image.to(there, copy=True).stride() == image.stride()


def test_an_empty_tensor_copies(here, there):
    assert torch.empty(0, 3, device=here).to(there, torch.int8).shape == (0, 3)


def test_gradients_flow_back(here, there):
    leaf = torch.ones(2, device=here, requires_grad=True)
    (leaf.to(there, torch.float64) * 3).sum().backward()
    assert leaf.grad.tolist() == [3, 3] and leaf.grad.device == leaf.device


def test_impossible_copies_are_refused(here, there):
    with pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(3, device=there).copy_(torch.ones(2, device=here))
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.ones(1, device=there).expand(3).copy_(torch.ones(3, device=here))
