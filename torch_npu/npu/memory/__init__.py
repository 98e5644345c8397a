"""The caching allocator's statistics and controls."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu import _C, _driver
from torch_npu._C import _memory
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu._properties import mem_get_info
from torch_npu.npu._runtime import Device, given_index, index_of, is_initialized
from torch_npu.npu.memory._history import _dump_snapshot as _dump_snapshot
from torch_npu.npu.memory._history import _record_memory_history as _record_memory_history
from torch_npu.npu.memory._history import _snapshot as _snapshot
from torch_npu.npu.memory._history import memory_snapshot
from torch_npu.npu.memory._pools import (
    MemPool,
    NPUPluggableAllocator,
    caching_allocator_alloc,
    caching_allocator_delete,
    change_current_allocator,
    use_mem_pool,
)
from torch_npu.npu.memory._summary import memory_summary

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]


def empty_cache() -> None:
    """Returns cached memory that no tensor uses to the system."""
    if is_initialized():
        torch.accelerator.empty_cache()


def empty_virt_addr_cache() -> None:
    """As `empty_cache`, for expandable segments only, which must be turned on."""
    if is_initialized():
        _memory.unmap_spare_pieces()


def host_empty_cache() -> None:
    """Returns cached pinned memory that no tensor uses to the system."""
    if _driver.chosen().registers:  # Pinning needs no device, so none may have been used.
        _memory.empty_host_cache()


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    """`memory_stats`, with a level of dicts for each part of a key."""
    return _memory.stats(given_index(device))


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    """Counters such as `allocated_bytes.all.peak`, with the keys of `torch.cuda.memory_stats`."""
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def memory_allocated(device: Device = None) -> int:
    """The bytes that tensors take on a device."""
    return int(memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def max_memory_allocated(device: Device = None) -> int:
    """The peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`."""
    return int(memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"])


def memory_reserved(device: Device = None) -> int:
    """The bytes that the allocator holds on a device, in tensors and in its cache."""
    return int(memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"])


def max_memory_reserved(device: Device = None) -> int:
    """The peak of `memory_reserved` since the start, or since `reset_peak_memory_stats`."""
    return int(memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"])


def reset_peak_memory_stats(device: Device = None) -> None:
    """Sets each `peak` of `memory_stats` to the current value."""
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """Zeroes the totals of `memory_stats`, such as `allocated` and `freed`."""
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def _warn_of_new_name(old: str, new: str) -> None:
    warnings.warn(f"torch.npu.{old} is deprecated. Use {new}.", FutureWarning, stacklevel=3)


def memory_cached(device: Device = None) -> int:
    """The deprecated name of `memory_reserved`."""
    _warn_of_new_name("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: Device = None) -> int:
    """The deprecated name of `max_memory_reserved`."""
    _warn_of_new_name("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)


def reset_max_memory_allocated(device: Device = None) -> None:
    """Deprecated. Resets all peaks, as `reset_peak_memory_stats` does."""
    _warn_of_new_name("reset_max_memory_allocated", "reset_peak_memory_stats, which it calls")
    reset_peak_memory_stats(device)


def reset_max_memory_cached(device: Device = None) -> None:
    """Deprecated. Resets all peaks, as `reset_peak_memory_stats` does."""
    _warn_of_new_name("reset_max_memory_cached", "reset_peak_memory_stats, which it calls")
    reset_peak_memory_stats(device)


def _start_runtime() -> None:
    index_of(None)


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """`host_memory_stats`, with a level of dicts for each part of a key."""
    _start_runtime()
    return _memory.host_stats()


def host_memory_stats() -> OrderedDict[str, int]:
    """Counters of pinned memory, with the keys of `torch.cuda.host_memory_stats`."""
    return OrderedDict(sorted(_flattened(host_memory_stats_as_nested_dict())))


def reset_peak_host_memory_stats() -> None:
    """Sets each `peak` of `host_memory_stats` to the current value."""
    _start_runtime()
    _memory.reset_peak_host_stats()


def reset_accumulated_host_memory_stats() -> None:
    """Zeroes the totals of `host_memory_stats`, such as `allocated` and `freed`."""
    _start_runtime()
    _memory.reset_accumulated_host_stats()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Limits the memory that this process reserves to a share of the device's capacity."""
    if not isinstance(fraction, float):
        raise TypeError(
            f"The fraction must be a float, such as 0.5 or 1.0, but got {fraction!r}."
            + pta_error(ErrCode.TYPE)
        )
    if not 0 <= fraction <= 1:
        raise ValueError(
            f"The fraction must be from 0 to 1, but got {fraction}." + pta_error(ErrCode.VALUE)
        )
    _memory.set_fraction(given_index(device), fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    """The share of a device's capacity that this process may reserve."""
    return _memory.fraction(given_index(device))


def get_allocator_backend() -> str:
    """`native`, or `pluggable` after `change_current_allocator`."""
    return "pluggable" if _memory.has_replaced_source() else "native"


def _set_allocator_settings(env: str) -> None:
    """Changes the allocator's settings from now on. Takes what PYTORCH_NPU_ALLOC_CONF takes."""
    if not isinstance(env, str):
        raise TypeError(
            f"Expected a string such as 'expandable_segments:True', but got {env!r}."
            + pta_error(ErrCode.TYPE)
        )
    _memory.set_settings(env)


def ipc_collect() -> None:
    """Frees the tensors that were sent to other processes and that nobody has any more."""
    _start_runtime()
    _memory.collect_shared()


def erase_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Undoes `tensor.record_stream(stream)`.

    Safe only once the stream that allocated the tensor has been made to wait for `stream`.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "npu":
        raise TypeError("erase_stream takes a tensor on the NPU." + pta_error(ErrCode.TYPE))
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError("erase_stream takes an NPU stream." + pta_error(ErrCode.TYPE))
    _C.erase_stream(tensor, stream)
