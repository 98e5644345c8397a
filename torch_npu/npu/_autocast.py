"""This thread's autocast state."""

import torch

from torch_npu import _C, _driver


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast("npu")` accepts."""
    # torch.autocast asks this first, also for fake tensors, which never start the runtime.
    if _driver.chosen().registers:
        _C.register_operators()
    return [torch.float16, torch.bfloat16, torch.float32]


def is_autocast_enabled() -> bool:
    """Whether this thread autocasts the operators on NPU tensors."""
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    """Turns autocast for NPU tensors on or off, in this thread."""
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    """The dtype that autocast converts NPU tensors to."""
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    """Sets the dtype that autocast converts NPU tensors to, in this thread."""
    torch.set_autocast_dtype("npu", dtype)
