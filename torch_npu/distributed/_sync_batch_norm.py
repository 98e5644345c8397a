"""Keeps half precision out of the counts that `nn.SyncBatchNorm` exchanges.

PyTorch rounds each rank's number of samples to the dtype of the running statistics, and in fp16
65,520 of them are infinity. A rank without samples sends zeros of its input's dtype, where the
others send fp32.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._torch_private import SyncBatchNorm

_HALF_DTYPES = torch.float16, torch.bfloat16
_original = SyncBatchNorm.apply


def install() -> None:
    """Wraps the autograd function behind `nn.SyncBatchNorm`."""
    SyncBatchNorm.apply = staticmethod(_apply)  # type: ignore[method-assign]


def _apply(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *rest: Any,
) -> Any:
    running = running_mean, running_var
    if input.device.type != "npu":
        return _original(input, weight, bias, *running, *rest)
    wide = [_widened(each) for each in running]
    output = _original(input if input.numel() else _widened(input), weight, bias, *wide, *rest)
    for kept, updated in zip(running, wide, strict=True):
        if kept is not None and updated is not kept:
            kept.copy_(updated)
    return output.to(input.dtype)


def _widened(tensor: Tensor | None) -> Any:
    return tensor.float() if tensor is not None and tensor.dtype in _HALF_DTYPES else tensor
