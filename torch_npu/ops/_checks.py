"""The errors that the operators raise, and the checks that several of them make."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._errors import ErrCode, ops_error

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def invalid(op: str, problem: str, code: ErrCode = ErrCode.PARAM) -> RuntimeError:
    return RuntimeError(f"{op}: {problem}." + ops_error(code))


def unsupported(op: str, what: str) -> RuntimeError:
    return invalid(op, f"{what} is not supported", ErrCode.NOT_SUPPORT)


def refuse_given(op: str, **arguments: object) -> None:
    """Refuses each argument that is not None, False, zero or an empty list."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise unsupported(op, f"the argument {name}")


def check_choice(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        accepted = ", ".join(map(repr, choices))
        raise invalid(op, f"{name} must be one of {accepted}, but is {value!r}", ErrCode.VALUE)


def check_dtype(op: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        accepted = " or ".join(map(str, dtypes))
        raise invalid(op, f"{name} must be {accepted}, but is {tensor.dtype}", ErrCode.TYPE)


def check_floats(op: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_dtype(op, name, tensor, *_FLOATS)


def check_ndim(op: str, name: str, tensor: Tensor, *accepted: int) -> None:
    if tensor.dim() not in accepted:
        count = " or ".join(map(str, accepted))
        raise invalid(op, f"{name} must have {count} dimensions, but is {list(tensor.shape)}")


def check_shape(op: str, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise invalid(op, f"{name} must have shape {list(shape)}, but has {list(tensor.shape)}")


def check_broadcasts(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != full and size != 1 for size, full in sizes):
        raise invalid(op, f"{name} must broadcast to {list(shape)}, but is {list(tensor.shape)}")


def check_factors(op: str, left: Tensor, right: Tensor) -> None:
    """For `left @ right`, where `right` is a matrix or a stack of them."""
    check_floats(op, **{"the left factor": left})
    check_dtype(op, "the right factor", right, left.dtype)
    if left.shape[-1] != right.shape[-2]:
        raise invalid(op, f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
