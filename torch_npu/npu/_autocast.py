"""This thread's autocast state."""

import torch

from torch_npu import _C, _driver


def get_amp_supported_dtype() -> list[torch.dtype]:
    # torch.autocast asks this first, also for fake tensors, which never start the runtime.
    if _driver.chosen().registers:
        _C.register_operators()
    return [torch.float16, torch.bfloat16, torch.float32]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)
