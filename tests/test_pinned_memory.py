import pytest
import torch


def test_pinned_tensors_and_their_views_say_so():
    plain = torch.arange(4.0)
    pinned = plain.pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and torch.equal(pinned, plain)
    assert torch.ones(2, pin_memory=True).is_pinned()
    assert not plain.is_pinned() and not plain.npu().is_pinned()


def test_a_block_is_reused_once_its_copy_has_ended():
    torch.accelerator.empty_host_cache()
    pinned = torch.ones(12345, pin_memory=True)
    address, uploaded = pinned.data_ptr(), pinned.to("npu", non_blocking=True)
    del pinned
    torch.npu.synchronize()
    assert torch.zeros(12345, pin_memory=True).data_ptr() == address
    assert uploaded.sum().item() == 12345


def test_a_download_that_does_not_block_lands_in_pinned_memory():
    result = torch.arange(3, device="npu").to("cpu", non_blocking=True)
    torch.npu.synchronize()
    assert result.is_pinned() and result.tolist() == [0, 1, 2]


def test_a_data_loader_pins():
    (batch,) = torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True)
    assert batch.is_pinned()


def test_device_memory_cannot_be_pinned():
    with pytest.raises(RuntimeError, match="can be pinned"):
        torch.empty(1, device="npu", pin_memory=True)
