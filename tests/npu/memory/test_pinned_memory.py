import pytest
import torch
from programs import eventually

from npu.memory.allocations import MIB, in_fresh_process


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


def pin(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def held():
    stats = torch.npu.host_memory_stats()
    return stats["active_bytes.current"], stats["allocated_bytes.current"]


def test_statistics_follow_the_cache():
    def program():
        kept = pin(3000)
        pin(5000)
        assert held() == (4096, 4096 + 8192)
        torch.npu.host_empty_cache()
        stats = torch.npu.host_memory_stats()
        assert (stats["num_host_alloc"], stats["num_host_free"], held()) == (2, 1, (4096, 4096))
        assert (stats["host_alloc_time.count"], stats["host_free_time.count"]) == (2, 1)
        torch.npu.reset_peak_host_memory_stats()
        torch.npu.reset_accumulated_host_memory_stats()
        assert kept.is_pinned()
        return torch.npu.host_memory_stats_as_nested_dict()["allocated_bytes"]

    assert in_fresh_process(program) == {"current": 4096, "peak": 4096, "allocated": 0, "freed": 0}


def test_large_blocks_can_be_left_unrounded_or_uncached():
    def program():
        pin(5 * MIB)
        assert held() == (0, 5 * MIB)
        larger = pin(7 * MIB)  # In the same bucket as the cached block, which is too small.
        smaller = pin(5 * MIB - 1)
        assert held() == (12 * MIB, 12 * MIB)
        del larger, smaller
        pin(9 * MIB)
        return held()

    settings = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:8"
    assert in_fresh_process(program, PYTORCH_NPU_ALLOC_CONF=settings) == (0, 12 * MIB)


def test_a_background_thread_can_reclaim_blocks():
    def program():
        pin(1000).to("npu", non_blocking=True)
        eventually(lambda: held() == (0, 1024), "the block to be reclaimed")

    in_fresh_process(program, PYTORCH_NPU_ALLOC_CONF="pinned_use_background_threads:True")
