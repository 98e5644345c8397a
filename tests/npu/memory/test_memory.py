"""The caching allocator, and kernels that allocate from it."""

import itertools
import random

import psutil
import pytest
import torch

import torch_npu
from npu.memory.allocations import MIB, allocate, check_segments, in_fresh_process, set_settings

pytestmark = pytest.mark.usefixtures("empty_device")


@pytest.mark.parametrize(
    "choices",
    [
        ["expandable_segments:False"],
        ["expandable_segments:True"],
        ["expandable_segments:True,segment_size_mb:20,multi_stream_lazy_reclaim:True"],
        ["max_split_size_mb:21,roundup_power2_divisions:4,garbage_collection_threshold:0.001"],
        ["expandable_segments:True", "expandable_segments:False,max_split_size_mb:24"],
    ],
    ids=str,
)
def test_live_blocks_never_overlap_and_statistics_return_to_zero(choices):
    chance = random.Random(str(choices))
    streams = [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream()]
    live = []
    for step in range(1000):
        if step % 50 == 0:
            set_settings(chance.choice(choices))
            check_segments(live)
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


def test_statistics_have_the_documented_keys_in_both_apis():
    kept = allocate(3 * MIB)
    stats = torch.npu.memory_stats()
    counts = "allocation segment active inactive_split"
    sizes = "allocated_bytes reserved_bytes active_bytes inactive_split_bytes requested_bytes"
    stems = [
        f"{stat}.{pool}"
        for stat in f"{counts} {sizes}".split()
        for pool in ("all", "small_pool", "large_pool")
    ]
    keys = [
        f"{stem}.{field}"
        for stem in (*stems, "oversize_allocations", "oversize_segments")
        for field in ("current", "peak", "allocated", "freed")
    ]
    events = "alloc_retries ooms oom_rejections sync_all_streams device_alloc device_free"
    keys += ["max_split_size", *(f"num_{name}" for name in events.split())]
    assert list(stats) == sorted(keys)
    assert torch.accelerator.memory_stats().items() <= stats.items()
    assert stats["inactive_split_bytes.large_pool.current"] == 17 * MIB
    nested = torch.npu.memory_stats_as_nested_dict("npu:7")
    assert nested["requested_bytes"]["large_pool"]["current"] == kept.nbytes


def test_the_accelerator_api_reads_and_resets_the_same_counters():
    api = torch.accelerator
    kept = allocate(1)
    allocate(30 * MIB)
    assert (api.memory_allocated(), api.max_memory_allocated()) == (512, 30 * MIB + 512)
    api.empty_cache()
    assert (api.memory_reserved(kept.device), api.max_memory_reserved()) == (2 * MIB, 32 * MIB)
    free, total = api.get_memory_info()
    assert total - free == 2 * MIB
    api.reset_peak_memory_stats()
    api.reset_accumulated_memory_stats()
    stats = torch.npu.memory_stats()
    assert stats["reserved_bytes.all.peak"] == 2 * MIB
    assert stats["reserved_bytes.all.freed"] == stats["num_device_free"] == 0


@pytest.mark.parametrize("reset", ["reset_max_memory_allocated", "reset_max_memory_cached"])
def test_the_old_names_work_and_warn(reset):
    allocate(30 * MIB)
    torch.npu.empty_cache()
    with pytest.warns(FutureWarning, match="memory_reserved"):
        assert (torch.npu.memory_cached(), torch.npu.max_memory_cached()) == (0, 30 * MIB)
    with pytest.warns(FutureWarning, match="reset_peak_memory_stats"):
        getattr(torch.npu, reset)()
    assert torch.npu.max_memory_allocated() == torch.npu.max_memory_reserved() == 0


def test_the_summary_shows_the_statistics():
    kept = allocate(1000)
    allocate(200 * MIB)
    summary = torch.npu.memory_summary(kept.device)
    rows = [" ".join(line.split()) for line in summary.splitlines()]
    first = rows.index("| Allocated memory | 1024 B | 200 MiB | 200 MiB | 200 MiB |")
    assert rows[first + 2] == "| from small pool | 1024 B | 1024 B | 1024 B | 0 B |"
    assert "| Allocations | 1 | 2 | 2 | 1 |" in rows and "device ID 7" in summary
    assert {len(line) for line in summary.splitlines()} == {77}
    assert "pool" not in torch.npu.memory_summary(abbreviated=True)


def test_the_profiler_is_told_of_allocations():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = allocate(4096)
    (event,) = (each for each in profile.events() if each.name == "aten::empty")
    assert event.device_memory_usage == kept.nbytes


def test_the_fraction_limits_what_is_reserved_on_one_device():
    total = torch.npu.mem_get_info()[1]
    torch.npu.set_per_process_memory_fraction(51 * MIB / total)
    assert torch.npu.get_per_process_memory_fraction() == 51 * MIB / total
    assert torch.npu.get_per_process_memory_fraction(6) == 1
    allocate(30 * MIB)
    kept = allocate(40 * MIB)  # Fits once the cache has been emptied.
    with pytest.raises(torch.OutOfMemoryError, match=r"51\.00 MiB allowed"):
        allocate(12 * MIB)
    stats = torch.npu.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"]) == (2, 1)
    assert stats["reserved_bytes.all.peak"] == kept.nbytes


@pytest.mark.parametrize(
    ("fraction", "error", "code"),
    [
        (1, TypeError, "ERR00002"),
        ("0.5", TypeError, "ERR00002"),
        (1.01, ValueError, "ERR00003"),
        (-0.1, ValueError, "ERR00003"),
        (float("nan"), ValueError, "ERR00003"),
    ],
)
def test_a_bad_fraction_is_refused(fraction, error, code):
    with pytest.raises(error, match=code):
        torch.npu.set_per_process_memory_fraction(fraction)
    assert torch.npu.get_per_process_memory_fraction() == 1


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,segment_size_mb:20"},
        {"PYTORCH_NO_NPU_MEMORY_CACHING": "1"},
    ],
    ids=str,
)
def test_a_program_carries_on_after_running_out_of_memory(env):
    def program():
        def ones(mib):
            return torch.ones(mib * MIB, dtype=torch.uint8, device="npu")

        kept = ones(40)
        figures = r"Tried to allocate .*64.00 MiB total capacity; 40.00 MiB already allocated"
        for attempt in (
            lambda: ones(40),
            lambda: kept + 1,
            lambda: kept.resize_(1 << 40),
            lambda: allocate(2**63 - 1),
        ):
            pattern = f"(?s)^NPU out of memory. {figures}.*ERR00006"
            with pytest.raises(torch.OutOfMemoryError, match=pattern) as caught:
                attempt()
            assert len(caught.value.args) == 1  # As accelerate's batch-size search needs.
        assert kept.shape == (40 * MIB,) and kept[-1].item() == 1
        assert torch.npu.memory_stats()["num_ooms"] == 4
        assert torch.ones(80 * MIB, dtype=torch.uint8)[-1] == 1  # The CPU's memory is its own.
        kept.untyped_storage().resize_(0)
        return ones(62)[-1].item()  # Needs the cache emptied, and is more than three pieces.

    assert in_fresh_process(program, TORCH_NPU_HOST_MEMORY="64MiB", **env) == 1


def test_running_out_in_fragments_suggests_expandable_segments():
    torch.npu.set_per_process_memory_fraction(41 * MIB / torch.npu.mem_get_info()[1])
    kept = [allocate(5 * MIB) for _ in range(8)][::4]
    with pytest.raises(torch.OutOfMemoryError, match="expandable_segments:True"):
        allocate(16 * MIB)
    assert torch.npu.memory_allocated() == len(kept) * 5 * MIB
