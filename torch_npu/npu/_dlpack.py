"""Lets `torch.from_dlpack` take an npu tensor."""

import enum
import functools

import torch
from torch.utils.dlpack import DLDeviceType


def install() -> None:
    """PyTorch's `__dlpack_device__` knows the added device only by a name that it never has."""
    original = torch.Tensor.__dlpack_device__

    @functools.wraps(original)
    def dlpack_device(self: torch.Tensor) -> tuple[enum.IntEnum, int]:
        if torch.overrides.has_torch_function_unary(self):
            return torch.overrides.handle_torch_function(dlpack_device, (self,), self)
        if self.device.type == "npu":
            return DLDeviceType.kDLExtDev, self.device.index
        return original(self)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]
