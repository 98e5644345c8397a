"""PYTORCH_NPU_ALLOC_CONF and the variables beside it."""

import os
import re

import psutil
import pytest
import torch
import torch.distributed as dist
from multiproc.harness import run_ranks
from programs import CHECKOUT

from npu.memory.allocations import MIB, allocate, in_fresh_process, own_segments, set_settings

pytestmark = pytest.mark.usefixtures("empty_device")


def reserved_mib():
    return torch.npu.memory_reserved() / MIB


def block_size(request):
    before = torch.npu.memory_allocated()
    kept = allocate(request)
    return torch.npu.memory_allocated(kept.device) - before


@pytest.mark.parametrize(("expandable", "reserved"), [(False, 30 + 50 + 70), (True, 70)])
def test_an_expandable_segment_grows_with_the_requests(expandable, reserved):
    set_settings(f"expandable_segments:{expandable}")
    for size in (30, 50, 70):
        assert allocate(size * MIB).fill_(size)[-1].item() == size
    assert reserved_mib() == reserved
    assert {each["is_expandable"] for each in own_segments()} == {expandable}


def test_holes_that_growing_tensors_leave_are_unmapped():
    set_settings("expandable_segments:True")
    caches = [None] * 24
    for size in range(4, 28, 2):
        for index in range(len(caches)):
            old, caches[index] = caches[index], allocate(size * MIB)
            assert old is None or old[::MIB].unique().item() == index + 1
            caches[index][::MIB] = index + 1
            del old
    assert torch.npu.max_memory_reserved() <= 1.1 * torch.npu.max_memory_allocated()


def test_a_steady_loop_ends_up_mapping_nothing():
    set_settings("expandable_segments:True")

    def step():
        first, _second = allocate(100 * MIB), allocate(2 * MIB)
        del first
        allocate(104 * MIB)  # Does not fit the hole.
        return torch.npu.memory_stats()["num_device_alloc"]

    calls = [step() for _ in range(6)]
    assert calls[0] < calls[-2] == calls[-1]


@pytest.mark.parametrize("empty", ["empty_cache", "empty_virt_addr_cache"])
def test_the_free_middle_of_an_expandable_segment_goes_back_to_the_system(empty):
    set_settings("expandable_segments:True,segment_size_mb:20")
    left, middle, right = (allocate(size * MIB).fill_(size) for size in (10, 80, 10))
    address, resident = middle.data_ptr(), psutil.Process().memory_info().shared
    del middle
    getattr(torch.npu, empty)()
    assert reserved_mib() == 40 and len(own_segments()) == 2
    assert resident - psutil.Process().memory_info().shared > 55 * MIB
    assert allocate(80 * MIB).fill_(1).data_ptr() == address
    assert left.cpu().eq(10).all() and right.cpu().eq(10).all()


def test_empty_virt_addr_cache_is_for_expandable_segments_only():
    allocate(30 * MIB)
    with pytest.raises(RuntimeError, match=r"(?s)expandable_segments:True.*ERR00007"):
        torch.npu.empty_virt_addr_cache()
    set_settings("expandable_segments:True")
    torch.npu.empty_virt_addr_cache()
    assert reserved_mib() == 30


def test_after_a_switch_new_tensors_lie_in_the_other_kind_of_segment():
    set_settings("expandable_segments:True")
    first = allocate(2 * MIB)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    second = allocate(2 * MIB)
    kinds = {each["address"]: each["is_expandable"] for each in own_segments()}
    assert kinds == {first.data_ptr(): True, second.data_ptr(): False}


def test_a_small_device_has_addresses_for_every_stream():
    def program():
        kept = []
        for _ in range(32):
            with torch.npu.stream(torch.npu.Stream()):
                kept.append(allocate(1))
                allocate(2 * MIB)
        return {each["is_expandable"] for each in own_segments()}

    env = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "TORCH_NPU_HOST_MEMORY": "100MiB"}
    assert in_fresh_process(program, **env) == {True}


@pytest.mark.parametrize(
    ("settings", "reserved"),
    [
        ("", 20),
        ("large_segment_size_mb:64", 64),
        ("expandable_segments:True,segment_size_mb:32", 32),
        ("expandable_segments:True,large_segment_size_mb:40", 40),
    ],
)
def test_segment_sizes(settings, reserved):
    set_settings(settings)
    allocate(5 * MIB)
    assert reserved_mib() == reserved


def test_an_oversize_block_is_never_split():
    set_settings("max_split_size_mb:32")
    address = allocate(60 * MIB).data_ptr()
    assert allocate(2 * MIB).data_ptr() != address != allocate(40 * MIB).data_ptr()
    kept = allocate(42 * MIB)
    assert kept.data_ptr() == address and torch.npu.memory_allocated() == 60 * MIB
    stats = torch.npu.memory_stats()
    assert stats["max_split_size"] == 32 * MIB
    assert (stats["oversize_allocations.current"], stats["oversize_segments.current"]) == (1, 2)
    set_settings("max_split_size_mb:32,max_non_split_rounding_mb:64")
    address = allocate(100 * MIB).data_ptr()
    assert allocate(50 * MIB).data_ptr() == address
    set_settings("")
    assert torch.npu.memory_stats()["max_split_size"] == -1


@pytest.mark.parametrize(("limit", "size"), [(20, 2), (22, 21)])
def test_a_segment_that_rounding_made_oversize_still_serves_its_request(limit, size):
    set_settings(f"max_split_size_mb:{limit}")
    allocate(size * MIB)
    allocate(size * MIB)
    assert reserved_mib() == limit


@pytest.mark.parametrize(
    ("divisions", "asked", "given"),
    [
        ("4", 4200, 5120),
        ("4", 1200, 1536),  # Never finer than 512 bytes, which keeps the alignment.
        ("1", 4200, 4608),
        ("2", 9 * MIB, 12 * MIB),
        ("[4:2,>:8]", 4200, 6144),
        ("[4:2,>:8]", 5 * MIB, 6 * MIB),
        ("[4:2,>:8]", 17 * MIB, 18 * MIB),
    ],
)
def test_rounding_to_divisions_of_a_power_of_two(divisions, asked, given):
    set_settings(f"roundup_power2_divisions:{divisions}")
    assert block_size(asked) == given


def test_garbage_collection_frees_what_was_unused_longest_without_a_retry():
    torch.npu.set_per_process_memory_fraction(200 * MIB / torch.npu.mem_get_info()[1])
    set_settings("garbage_collection_threshold:0.5")
    for size in (20, 30, 20):
        allocate(size * MIB)
    allocate(60 * MIB)
    assert sorted(each["total_size"] // MIB for each in own_segments()) == [20, 60]
    assert torch.npu.memory_stats()["num_alloc_retries"] == 0


def test_lazy_reclaim_looks_at_other_streams_only_when_no_block_fits():
    set_settings("multi_stream_lazy_reclaim:True")
    recorded = allocate(30 * MIB)
    address = recorded.data_ptr()
    allocate(1)
    recorded.record_stream(torch.npu.Stream())
    del recorded
    allocate(1)
    assert torch.npu.memory_stats()["active.all.current"] == 1
    assert allocate(30 * MIB).data_ptr() == address


def test_a_request_over_the_limit_can_be_rejected_without_a_retry():
    def program():
        allocate(30 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match=r"50\.00 MiB allowed"):
            allocate(40 * MIB)
        stats = torch.npu.memory_stats()
        fraction = torch.npu.get_per_process_memory_fraction(3)
        return stats["num_oom_rejections"], stats["num_alloc_retries"], fraction

    settings = "per_process_memory_fraction:0.5,throw_on_npumalloc_oom:True"
    env = {"PYTORCH_ALLOC_CONF": settings, "TORCH_NPU_HOST_MEMORY": "100MiB"}
    assert in_fresh_process(program, **env) == (1, 0, 0.5)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("expandable_segments", "expandable_segments takes True or False"),
        ("expandable_segments=True", "no option 'expandable_segments=true'"),
        ("expandable_segments:True;page_size:1g", "True or False"),
        ("expandable_segments:True,backend:native", "no option 'backend'.*max_split_size_mb"),
        ("expandable_segments:True,max_split_size_mb:64", "need expandable_segments:False"),
        ("garbage_collection_threshold:.6,expandable_segments:1", "need expandable_segments"),
        ("max_split_size_mb:19", "MiB from 20"),
        ("max_split_size_mb:-1", "MiB from 20"),
        ("max_split_size_mb:64MB", "MiB from 20"),
        ("max_split_size_mb:32,large_segment_size_mb:64", "at least large_segment_size_mb"),
        ("large_segment_size_mb:10", "MiB from 11"),
        ("garbage_collection_threshold:1", "above 0 and below 1"),
        ("per_process_memory_fraction:nan", "from 0 to 1"),
        ("roundup_power2_divisions:3", "power of two"),
        ("roundup_power2_divisions:[256:1", "power of two"),
        ("roundup_power2_divisions:[512:1,256:2]", "ascend"),
        ("base_addr_aligned_kb:17", "0 to 16"),
        ("page_size:2m", "only 1g"),
        ("pinned_mem_register:maybe", "True or False"),
    ],
)
def test_a_malformed_setting_is_explained_and_changes_nothing(settings, reason):
    with pytest.raises(RuntimeError, match=f"(?s){reason}.*ERR00003"):
        set_settings(settings)
    allocate(2 * MIB)
    assert [(each["total_size"], each["is_expandable"]) for each in own_segments()] == [
        (20 * MIB, False)
    ]


def test_the_manual_lists_exactly_the_options_that_exist():
    with pytest.raises(RuntimeError) as caught:
        set_settings("?")
    options = re.search(r"with keys from (.*)\.", str(caught.value))[1].split(", ")
    manual = (CHECKOUT / "docs/reference/settings.md").read_text()
    section = manual.partition("### Allocator options")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == options


def test_the_variable_is_read_at_first_use_and_its_mistakes_name_it():
    def program():
        assert torch.npu.memory_allocated() == 0
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:Ture"
        with pytest.raises(RuntimeError, match="PYTORCH_NPU_ALLOC_CONF='expandable_segments:Ture'"):
            allocate(1)
        os.environ["PYTORCH_ALLOC_CONF"] = "page_size:1g"
        with pytest.raises(
            RuntimeError, match="Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF"
        ):
            allocate(1)
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = ""
        os.environ["PYTORCH_ALLOC_CONF"] = (
            " Expandable_Segments : TRUE, page_size:1G, base_addr_aligned_kb:16,"
            "release_lock_on_npumalloc:true, pin_memory_expandable_segments:False,\r\n"
        )
        assert torch.ones(1).pin_memory().npu().item() == 1
        allocate(5 * MIB)
        return reserved_mib()

    assert in_fresh_process(program) == 2 + 6  # In the host driver's own pieces.


def test_without_caching_memory_goes_back_at_once():
    def program():
        tiny = [torch.full((3,), index, device="npu") for index in range(200)]
        assert sum(each.sum().item() for each in tiny) == 3 * sum(range(200))
        assert torch.npu.memory_reserved() == torch.npu.memory_allocated() == 200 * 512
        del tiny
        return torch.npu.memory_reserved(), torch.npu.mem_get_info()

    env = {"PYTORCH_NO_NPU_MEMORY_CACHING": "1", "TORCH_NPU_HOST_MEMORY": "8MiB"}
    assert in_fresh_process(program, **env) == (0, (8 * MIB, 8 * MIB))


@pytest.mark.parametrize(
    "env",
    [
        {"PYTORCH_NO_NPU_MEMORY_CACHING": "1", "MULTI_STREAM_MEMORY_REUSE": "1"},
        {"PYTORCH_NO_NPU_MEMORY_CACHING": "1", "MULTI_STREAM_MEMORY_REUSE": "3"},
        {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"},
    ],
    ids=str,
)
def test_memory_is_not_returned_to_the_system_while_a_peer_may_read_it(env):
    def body(me):
        output = torch.zeros(2, 2, 8 * MIB, dtype=torch.uint8, device="npu")
        early, late = (allocate(48 * MIB).fill_(7) for _ in range(2))
        if me.rank == 1:
            me.wait_for("freed")
        works = [
            dist.all_gather_single(part.view(-1), source[20 * MIB : 28 * MIB], async_op=True)
            for part, source in zip(output, (early, late), strict=True)
        ]
        del early
        for work in works:
            work.wait()
        del late
        if me.rank == 0:
            # Running out of memory gives back all that it can without waiting.
            set_settings("throw_on_npumalloc_oom:True")
            torch.npu.set_per_process_memory_fraction(0.0)
            with pytest.raises(torch.OutOfMemoryError):
                allocate(200 * MIB)
            assert reserved_mib() >= 96
            torch.npu.set_per_process_memory_fraction(1.0)
            me.announce("freed")
        torch.npu.empty_cache()
        return output.cpu().aminmax() == (7, 7), reserved_mib() <= 40

    assert run_ranks(body, 2, env=env) == [(True, True)] * 2
