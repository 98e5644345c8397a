"""What a device is."""

from dataclasses import dataclass

import torch

from torch_npu import _C
from torch_npu.npu._runtime import Device, device_count, given_index, index_of, init
from torch_npu.utils._error_code import ErrCode, pta_error


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int


def _queried_index(device: Device) -> int:
    """As index_of, but with the exception type that Ascend scripts catch from these queries."""
    init()
    index, count = given_index(device), device_count()
    if not -1 <= index < count:
        raise AssertionError(
            f"Invalid device index {index}. Use an index from 0 to {count - 1}."
            + pta_error(ErrCode.VALUE)
        )
    return index_of(index)


def get_device_name(device_name: Device = None) -> str:
    return _C.device_name(_queried_index(device_name))


def get_device_properties(device_name: Device = None) -> _DeviceProperties:
    return _DeviceProperties(get_device_name(device_name), mem_get_info(device_name)[1])


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return torch.accelerator.get_memory_info(_queried_index(device))
