"""What the allocator's tests share."""

import gc
import itertools
import sys

import torch
from multiproc.harness import run_ranks

MIB = 1 << 20
DEFAULT_SETTINGS = """
    expandable_segments:False, large_segment_size_mb:20, segment_size_mb:2,
    max_non_split_rounding_mb:20, multi_stream_lazy_reclaim:False, throw_on_npumalloc_oom:False
"""


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


def set_settings(text):
    torch.npu.memory._set_allocator_settings(text)


def collect_garbage():
    """Frees the dead tensors that would otherwise go in the middle of a count. It is slow."""
    # Autograd's thread lets go of a backward pass only after it has ended, but before the next.
    nothing = torch.empty(0, device="npu", requires_grad=True)
    nothing.backward(nothing.detach())
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)  # Where pytest keeps the frames of a failed test.
    gc.collect()


def empty_device():
    with torch.npu.device(7):
        torch.npu.empty_cache()
        if torch.npu.memory_reserved() > 0:
            collect_garbage()
            torch.npu.empty_cache()
        assert torch.npu.memory_reserved() == 0
        torch.npu.reset_peak_memory_stats()
        torch.npu.reset_accumulated_memory_stats()
        yield
        set_settings(DEFAULT_SETTINGS)
        torch.npu.set_per_process_memory_fraction(1.0)


def in_fresh_process(function, **env):
    """For what is read once in a process, or cannot be undone."""
    return run_ranks(lambda me: function(), 1, init=False, env=env)[0]


def own_segments():
    return [
        each for each in torch.npu.memory_snapshot() if each["device"] == torch.npu.current_device()
    ]


def check_segments(live):
    """The snapshot, the statistics and the driver agree, and hold exactly these tensors."""
    segments, stats = own_segments(), torch.npu.memory_stats()
    free, total = torch.npu.mem_get_info()
    reserved = sum(each["total_size"] for each in segments)
    assert reserved == stats["reserved_bytes.all.current"] == total - free
    assert sum(each["active_size"] for each in segments) == stats["active_bytes.all.current"]
    for a, b in itertools.pairwise(segments):
        assert a["address"] + a["total_size"] <= b["address"]
    for segment in segments:
        states = [block["state"] for block in segment["blocks"]]
        assert ("inactive", "inactive") not in itertools.pairwise(states)
    allocated = {
        block["address"]: block["requested_size"]
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    assert allocated == {each.data_ptr(): each.untyped_storage().nbytes() for each in live}
