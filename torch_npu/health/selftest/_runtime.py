"""The driver's contract, on one device. Each check raises if the device breaks it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from torch_npu import npu

_BYTES = 3_000_001


def expect(actual: object, wanted: object, what: str) -> None:
    """Raises AssertionError, naming `what`, unless the two agree."""
    if isinstance(actual, torch.Tensor) and isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(actual.cpu(), wanted, msg=lambda text: f"{what}: {text}")
    elif actual != wanted:
        raise AssertionError(f"{what} is {actual}, not {wanted}")


def _pattern(seed: int = 0, size: int = _BYTES) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def properties() -> None:
    """The device's figures for its memory agree with each other."""
    free, total = npu.mem_get_info()
    expect(0 < free <= total, True, f"0 < free ({free}) <= total ({total})")
    expect(npu.get_device_properties().total_memory, total, "total_memory")


def copies() -> None:
    """Copies of odd sizes and addresses arrive whole."""
    for size in 0, 1, 31, 33, _BYTES:
        expect(_pattern(size=size).to("npu"), _pattern(size=size), f"a copy of {size} bytes")
    expect(_pattern().to("npu")[7:1001], _pattern()[7:1001], "a copy from an odd address")


def pinned_memory() -> None:
    """Asynchronous copies to and from pinned memory arrive whole."""
    back = torch.zeros(_BYTES, dtype=torch.uint8).pin_memory()
    back.copy_(_pattern().pin_memory().to("npu", non_blocking=True), non_blocking=True)
    npu.synchronize()
    expect(back, _pattern(), "an asynchronous copy")


def streams_and_events() -> None:
    """An event orders two streams, and can be timed."""
    source, first, second = _pattern().pin_memory(), npu.Stream(), npu.Stream()
    data, back = torch.empty_like(source, device="npu"), torch.zeros_like(source).pin_memory()
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    npu.synchronize()
    with npu.stream(first):
        start.record()
        data.copy_(source, non_blocking=True)
        end.record()
    with npu.stream(second):
        second.wait_event(end)
        back.copy_(data, non_blocking=True)
    second.synchronize()
    expect(back, source, "a copy behind an event")
    expect(end.query() and start.elapsed_time(end) >= 0, True, "the event's state")


def threads() -> None:
    """A new thread can use the device."""
    with ThreadPoolExecutor(1) as pool:
        copy = pool.submit(lambda: _pattern().to("npu").cpu()).result()
    expect(copy, _pattern(), "a copy on a new thread")


def out_of_memory() -> None:
    """Asking for too much raises, and leaves the device usable."""
    try:
        torch.empty(2 * npu.mem_get_info()[1], dtype=torch.uint8, device="npu")
    except torch.OutOfMemoryError:
        return expect(_pattern().to("npu"), _pattern(), "a copy after running out of memory")
    raise AssertionError("twice the device's memory could be allocated")


def virtual_memory() -> None:
    """Expandable segments hold data, and can be given back."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        npu.empty_cache()
        kept = [_pattern(seed, 5 * _BYTES).to("npu") for seed in range(3)]
        expect(kept[1], _pattern(1, 5 * _BYTES), "a copy to an expandable segment")
        del kept
        npu.empty_cache()
        expect(npu.memory_reserved(), 0, "reserved memory after empty_cache()")
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def peer_copies() -> None:
    """A copy from one device to another arrives whole."""
    expect(_pattern().to("npu:0").to("npu:1"), _pattern(), "a copy from npu:0 to npu:1")


def checks(devices: int) -> list[Callable[[], None]]:
    """Those that can run with this many devices."""
    alone = [properties, copies, pinned_memory, streams_and_events, threads, out_of_memory]
    return [*alone, virtual_memory, *([peer_copies] if devices > 1 else [])]
