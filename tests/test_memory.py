"""The caching allocator, and kernels that allocate from it."""

import gc
import itertools
import random

import psutil
import pytest
import torch
from programs import run_python

import torch_npu

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_device():
    with torch.npu.device(7):
        gc.collect()
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        torch.npu.reset_accumulated_memory_stats()
        assert torch.npu.memory_reserved() == 0
        yield


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize("seed", range(4))
def test_live_blocks_never_overlap_and_statistics_return_to_zero(seed):
    chance = random.Random(seed)
    streams = [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream()]
    live = []
    for _ in range(1000):
        action = chance.random()
        if action < 0.45 or not live:
            with torch.npu.stream(chance.choice(streams)):
                live.append(allocate(int(2 ** chance.uniform(0, 25))))
        elif action < 0.85:
            del live[chance.randrange(len(live))]
        elif action < 0.93:
            chance.choice(live).record_stream(chance.choice(streams))
        elif action < 0.98:
            chance.choice(live).untyped_storage().resize_(chance.randrange(1, 2 * MIB))
        else:
            torch.npu.empty_cache()
        spans = sorted((each.data_ptr(), each.untyped_storage().nbytes()) for each in live)
        assert all(start % 512 == 0 for start, _ in spans)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        stats = torch.npu.memory_stats()
        assert stats["allocation.all.current"] == len(live)
        needed = sum(size for _, size in spans)
        assert needed <= stats["allocated_bytes.all.current"] <= stats["reserved_bytes.all.current"]
    live.clear()
    torch.npu.empty_cache()
    stats = torch.npu.memory_stats()
    assert {key: value for key, value in stats.items() if "current" in key and value} == {}
    assert stats["num_device_alloc"] == stats["num_device_free"] > 0


def test_a_freed_block_serves_only_its_own_stream():
    address = allocate(1000).data_ptr()
    with torch.npu.Stream():
        assert allocate(1000).data_ptr() != address
    assert allocate(1000).data_ptr() == address


def test_erase_stream_undoes_record_stream():
    stream = torch.npu.Stream()
    recorded, erased = allocate(1), allocate(1)
    recorded.record_stream(stream)
    erased.record_stream(stream)
    torch_npu.erase_stream(erased, stream)
    del recorded, erased
    assert torch.npu.memory_stats()["active.all.current"] == 1
    with pytest.raises(TypeError, match="ERR00002"):
        torch_npu.erase_stream(torch.ones(1), stream)


def test_peaks_last_until_they_are_reset():
    kept = allocate(1)
    allocate(1024)
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (512, 1536)
    torch.npu.reset_peak_memory_stats(kept.device)
    assert torch.npu.max_memory_allocated() == 512


def test_empty_cache_returns_pages_to_the_system():
    free, total = torch.npu.mem_get_info()
    assert free == total == torch.npu.get_device_properties().total_memory
    allocate(64 * MIB).fill_(1)
    assert torch.npu.mem_get_info()[0] == total - 64 * MIB
    resident = psutil.Process().memory_info().shared
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] == total
    assert resident - psutil.Process().memory_info().shared > 60 * MIB


@pytest.mark.parametrize(
    "operator",
    [torch.sin, lambda x: x.softmax(1), lambda x: x + x, lambda x: torch._foreach_neg([x])[0]],
)
def test_outputs_are_adopted_and_not_copied(operator):
    tensor = torch.ones(4096, 1024, device="npu")
    result = operator(tensor)
    # A copy would have needed a third segment.
    assert torch.npu.max_memory_reserved() < tensor.nbytes + 2 * result.nbytes
    assert torch.npu.memory_allocated() == tensor.nbytes + result.nbytes


def test_temporaries_are_not_counted():
    tensor = torch.ones(4 * MIB, device="npu")
    assert tensor.median().item() == 1  # It sorts a copy.
    assert torch.npu.max_memory_reserved() >= 2 * tensor.nbytes
    assert torch.npu.max_memory_allocated() == tensor.nbytes + 512


def test_a_failed_kernel_leaks_nothing():
    with pytest.raises(IndexError):
        torch.ones(4, device="npu")[torch.tensor([9], device="npu")]
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_a_program_carries_on_after_running_out_of_memory():
    program = """
        import pytest, torch
        def allocate(mib):
            return torch.ones(mib << 20, dtype=torch.uint8, device="npu")
        kept = allocate(40)
        for attempt in (lambda: allocate(40), lambda: kept + 1, lambda: kept.resize_(1 << 40)):
            with pytest.raises(torch.OutOfMemoryError, match="(?s)^NPU out of memory.*ERR00006"):
                attempt()
        assert kept.shape == (40 << 20,) and kept[-1].item() == 1
        assert torch.npu.memory_stats()["num_ooms"] == 3
        assert torch.ones(80 << 20, dtype=torch.uint8)[-1] == 1  # The CPU's memory is its own.
        del kept
        print(allocate(60)[-1].item())  # Fits only once the cache has been emptied.
    """
    assert run_python(program, {"TORCH_NPU_HOST_MEMORY": "64MiB"}).stdout == "1\n"
