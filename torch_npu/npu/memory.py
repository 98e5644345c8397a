"""The caching allocator's statistics and controls."""

from collections import OrderedDict
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu._runtime import Device, index_of, is_initialized
from torch_npu.utils._error_code import ErrCode, pta_error


def empty_cache() -> None:
    """Returns cached memory that no tensor uses to the system."""
    if is_initialized():
        torch.accelerator.empty_cache()


def memory_stats(device: Device = None) -> OrderedDict[str, Any]:
    """Counters such as `allocated_bytes.all.peak`, with the keys of `torch.cuda.memory_stats`."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def erase_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Undoes `tensor.record_stream(stream)`.

    Safe only once the stream that allocated the tensor has been made to wait for `stream`.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "npu":
        raise TypeError("erase_stream takes a tensor on the NPU." + pta_error(ErrCode.TYPE))
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError("erase_stream takes an NPU stream." + pta_error(ErrCode.TYPE))
    _C.erase_stream(tensor, stream)
