"""A card's memory formats. They are tuning hints: every tensor keeps PyTorch's own layout."""

import enum

import torch

from torch_npu._errors import ErrCode, ops_error


class Format(enum.IntEnum):
    """A memory layout, with CANN's numbers."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47


def _check_on_device(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "npu":
        raise TypeError("Only a tensor on the NPU has a format." + ops_error(ErrCode.TYPE))


def npu_format_cast(input: torch.Tensor, acl_format: int) -> torch.Tensor:
    """Checks the format and returns `input`, whose layout stays PyTorch's."""
    _check_on_device(input)
    if acl_format not in list(Format):
        known = ", ".join(f"{each.value} ({each.name})" for each in Format)
        raise ValueError(f"{acl_format!r} is no format. Use {known}." + ops_error(ErrCode.VALUE))
    return input


npu_format_cast_ = npu_format_cast


def get_npu_format(input: torch.Tensor) -> Format:
    """The layout of an NPU tensor, which is always `Format.ND`."""
    _check_on_device(input)
    return Format.ND
