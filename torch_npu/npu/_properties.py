"""What a device is."""

import os
import re
import types
import uuid

import torch

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu._runtime import Device, device_count, given_index, index_of, init


class _DeviceProperties(types.SimpleNamespace):
    """The fields that only CUDA has are None."""


_CUDA_FIELDS = (
    "major",
    "minor",
    "is_integrated",
    "is_multi_gpu_board",
    "max_threads_per_multi_processor",
    "regs_per_multiprocessor",
    "warp_size",
    "gcnArchName",
)


default_capability: tuple[int, int] | None = None  # transfer_to_npu sets one.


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
    """The name that the driver gives a device, by default the current one."""
    return _C.device_name(_queried_index(device_name))


def get_device_properties(device_name: Device = None) -> _DeviceProperties:
    """A device's name, memory, cores, cache and UUID, with CUDA's fields beside them."""
    index = _queried_index(device_name)
    cube_cores, vector_cores, l2_bytes, identity = _C.device_properties(index)
    cuda_fields: dict[str, int | None] = dict.fromkeys(_CUDA_FIELDS)
    if capability := _capability():
        cuda_fields["major"], cuda_fields["minor"] = capability
    return _DeviceProperties(
        name=get_device_name(index),
        total_memory=mem_get_info(index)[1],
        cube_core_num=cube_cores,
        vector_core_num=vector_cores,
        multi_processor_count=vector_cores,
        L2_cache_size=l2_bytes,
        uuid=uuid.UUID(identity) if identity else None,
        **cuda_fields,
    )


def _capability() -> tuple[int, int] | None:
    setting = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").strip()
    if not setting:
        return default_capability
    if numbers := re.fullmatch(r"([0-9]+)\s*\.\s*([0-9]+)", setting):
        return int(numbers[1]), int(numbers[2])
    raise ValueError(
        f"TORCH_NPU_DEVICE_CAPABILITY={setting!r} is not valid. Set it to major.minor, such as "
        "8.0, or unset it." + pta_error(ErrCode.VALUE)
    )


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    """What TORCH_NPU_DEVICE_CAPABILITY says, for code that was written for CUDA."""
    _queried_index(device)
    capability = _capability()
    if capability is None:
        warn("An NPU has no compute capability. Set TORCH_NPU_DEVICE_CAPABILITY=8.0 to claim one.")
    return capability


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return torch.accelerator.get_memory_info(_queried_index(device))


def utilization(device: Device = None) -> int:
    """How busy the device is, in percent."""
    return _C.utilization(_queried_index(device))


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    """Whether the first device can reach the second one's memory directly."""
    return _C.can_access_peer(_queried_index(device_id), _queried_index(peer_device_id))
