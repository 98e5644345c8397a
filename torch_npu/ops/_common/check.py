"""The errors that the operators raise, and the checks that several of them make."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._errors import ErrCode, ops_error

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def invalid(op: str, problem: str, code: ErrCode = ErrCode.PARAM) -> RuntimeError:
    """The error for a bad argument of `op`."""
    return RuntimeError(f"{op}: {problem}." + ops_error(code))


def unsupported(op: str, what: str) -> RuntimeError:
    """The error for something that Huawei's `op` can do, and this one cannot."""
    return invalid(op, f"{what} is not supported", ErrCode.NOT_SUPPORT)


def refuse_given(op: str, **arguments: object) -> None:
    """Refuses each argument that is not None, False, zero or an empty list."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise unsupported(op, f"the argument {name}")


def choice(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    """Requires one of `choices`."""
    if value not in choices:
        accepted = ", ".join(map(repr, choices))
        raise invalid(op, f"{name} must be one of {accepted}, but is {value!r}", ErrCode.VALUE)


def dtype(op: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    """Requires one of `dtypes`."""
    if tensor.dtype not in dtypes:
        accepted = " or ".join(map(str, dtypes))
        raise invalid(op, f"{name} must be {accepted}, but is {tensor.dtype}", ErrCode.TYPE)


def floats(op: str, **tensors: Tensor | None) -> None:
    """Requires a floating-point dtype of each tensor that is given."""
    for name, tensor in tensors.items():
        if tensor is not None:
            dtype(op, name, tensor, *_FLOATS)


def ndim(op: str, name: str, tensor: Tensor, *accepted: int) -> None:
    """Requires one of the `accepted` numbers of dimensions."""
    if tensor.dim() not in accepted:
        count = " or ".join(map(str, accepted))
        raise invalid(op, f"{name} must have {count} dimensions, but is {list(tensor.shape)}")


def shape(op: str, name: str, tensor: Tensor | None, wanted: Sequence[int]) -> None:
    """Requires exactly the shape `wanted`, if the tensor is given."""
    if tensor is not None and tuple(tensor.shape) != tuple(wanted):
        raise invalid(op, f"{name} must have shape {list(wanted)}, but has {list(tensor.shape)}")


def broadcasts(op: str, name: str, tensor: Tensor, wanted: Sequence[int]) -> None:
    """Requires a shape that broadcasts to `wanted`."""
    sizes = zip(reversed(tensor.shape), reversed(wanted), strict=False)
    if tensor.dim() > len(wanted) or any(size != full and size != 1 for size, full in sizes):
        raise invalid(op, f"{name} must broadcast to {list(wanted)}, but is {list(tensor.shape)}")


def factors(op: str, left: Tensor, right: Tensor) -> None:
    """For `left @ right`, where `right` is a matrix or a stack of them."""
    floats(op, **{"the left factor": left})
    dtype(op, "the right factor", right, left.dtype)
    if left.shape[-1] != right.shape[-2]:
        raise invalid(op, f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
