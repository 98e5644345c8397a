"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from torch_npu.ops._common import card_limits, check
from torch_npu.ops._common.check import invalid, unsupported
from torch_npu.ops._common.define import Gradient, npu, operator, widened

_OP = "npu_rotary_mul"


def _check(x: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Tensor | None) -> None:
    check.choice(_OP, "rotary_mode", mode, ("half", "interleave"))
    check.floats(_OP, input=x, r1=r1, r2=r2, rotate=rotate)
    check.ndim(_OP, "the input", x, 3, 4)
    if x.shape[-1] % 2 != 0:
        raise invalid(_OP, f"the input's last dimension must be even, but is {x.shape[-1]}")
    check.broadcasts(_OP, "r1", r1, x.shape)
    check.broadcasts(_OP, "r2", r2, x.shape)
    check.shape(_OP, "rotate", rotate, (x.shape[-1], x.shape[-1]))
    card_limits.check_rotation(_OP, x, r1, r2)


def _rotated(x: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    """A new tensor in which each pair (a, b) has become (-b, a)."""
    if rotate is not None:
        return x @ rotate.to(x.dtype)
    if mode == "half":
        half = x.shape[-1] // 2
        return torch.cat([-x[..., half:], x[..., :half]], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, r1, r2, ctx.mode, rotate = inputs
    if rotate is not None and rotate.requires_grad:
        raise unsupported(_OP, "a gradient for rotate")
    # The angles are rarely learnt, and only their gradients need the input.
    ctx.save_for_backward(x if r1.requires_grad or r2.requires_grad else None, r1, r2, rotate)


def _backward(ctx: Any, grad: Tensor) -> Any:
    x, r1, r2, rotate = ctx.saved_tensors
    if x is None:
        return npu._rotary_mul_input_backward(grad, r1, r2, ctx.mode, rotate), *[None] * 4
    return *npu.npu_rotary_mul_backward(grad, x, r1, r2, ctx.mode, rotate), None, None


@operator(Gradient(_save, _backward))
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`x * r1 + rotated(x) * r2`, where `r1` holds the cosines and `r2` the sines."""
    _check(self, r1, r2, rotary_mode, rotate)
    x = widened(self)
    rotated = _rotated(x, rotary_mode, rotate)
    return rotated.mul_(r2.to(x.dtype)).addcmul_(x, r1.to(x.dtype)).to(self.dtype)


@operator()
def _rotary_mul_input_backward(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None
) -> Tensor:
    grad = widened(self)
    # A quarter turn's transpose is its negative.
    back = None if rotate is None else -rotate.T
    rotated = _rotated(grad * -r2.to(grad.dtype), rotary_mode, back)
    return rotated.addcmul_(grad, r1.to(grad.dtype)).to(self.dtype)


@operator()
def npu_rotary_mul_backward(
    grad: Tensor,
    self: Tensor,
    r1: Tensor,
    r2: Tensor,
    rotary_mode: str = "half",
    rotate: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_rotary_mul`'s input, cosines and sines."""
    _check(self, r1, r2, rotary_mode, rotate)
    check.shape(_OP, "grad", grad, self.shape)
    x = widened(self)
    dx = _rotary_mul_input_backward(grad, r1, r2, rotary_mode, rotate)
    dr1 = (x * grad).sum_to_size(r1.shape)
    dr2 = _rotated(x, rotary_mode, rotate).mul_(grad).sum_to_size(r2.shape)
    return dx, dr1.to(r1.dtype), dr2.to(r2.dtype)
