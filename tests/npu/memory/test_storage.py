"""Resizing and sharing the memory under a tensor."""

import pytest
import torch


def test_resizing_keeps_the_leading_bytes_and_the_device():
    tensor = torch.arange(4.0, device="npu:1")
    view = tensor[1:]
    tensor.resize_(1 << 19)
    assert tensor[:4].tolist() == [0, 1, 2, 3]
    assert view.data_ptr() == tensor.data_ptr() + 4
    assert tensor.untyped_storage().device == torch.device("npu:1")


@pytest.mark.usefixtures("empty_device")
def test_a_storage_is_freed_and_restored_under_its_views():
    tensor = torch.ones(256, device="npu")
    view, storage = tensor[:2], tensor.untyped_storage()
    freed = torch.npu.memory_stats()["allocated_bytes.all.freed"]
    storage.resize_(0)
    assert torch.npu.memory_stats()["allocated_bytes.all.freed"] == freed + 1024
    storage.resize_(1024)
    tensor.fill_(2)
    assert view.tolist() == [2, 2]


@pytest.mark.parametrize("size", [0, 12])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x.zero_(),
        lambda x: x.clone(),
        lambda x: x.cpu(),
        lambda x: x.to("npu:1"),
        lambda x: x.copy_(torch.ones(4)),
    ],
)
def test_a_tensor_that_outgrows_its_storage_is_refused(use, size):
    tensor = torch.ones(4, device="npu")
    tensor.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=f"needs 16 bytes, but its storage has {size}"):
        use(tensor)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: torch.add(x, 1, out=x),
        lambda x: x.copy_(torch.full((2,), 2.0)),
        lambda x: x.resize_(500).fill_(2),
    ],
)
def test_a_lazy_clone_gets_its_own_memory_on_its_own_device(write):
    original = torch.ones(2, device="npu:1")
    clone = write(torch._lazy_clone(original))
    assert (original.tolist(), clone[:2].tolist()) == ([1, 1], [2, 2])
    assert clone.untyped_storage().device == original.device


def test_set_shares_memory_within_a_device_only():
    source = torch.arange(6.0, device="npu")
    shared = torch.empty(0, device="npu").set_(source.untyped_storage(), 1, (2,), (2,))
    source.add_(1)
    assert shared.tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="devices must match"):
        torch.empty(0, device="npu:1").set_(source)


def test_deterministic_mode_fills_new_memory():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(2, device="npu").resize_(500).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)
