"""Registers `npu` with PyTorch's `flex_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as api

from torch_npu._torch_private import DispatchKey
from torch_npu._torch_private.flex_attention import flex_attention, flex_attention_backward
from torch_npu.ops._attention import flex_kernels
from torch_npu.ops._common.define import without_autocast

_validate_other_device = api._validate_device


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    """PyTorch's list of devices is written into this function, and has no hook."""
    if query.device.type != "npu":
        _validate_other_device(query, key, value)


def _autocast(*arguments: Any) -> Any:
    dtype = torch.get_autocast_dtype("npu")
    tensors = (each if each.dtype == torch.float64 else each.to(dtype) for each in arguments[:3])
    with torch.autocast("npu", enabled=False):
        return flex_attention(*tensors, *arguments[3:])


api._validate_device = _validate_device
flex_attention.py_impl(DispatchKey.AutocastPrivateUse1)(_autocast)  # type: ignore[attr-defined]
flex_attention.py_impl(DispatchKey.PrivateUse1)(without_autocast(flex_kernels.forward))
flex_attention_backward.py_impl(DispatchKey.PrivateUse1)(without_autocast(flex_kernels.backward))
