"""Activations, and the conversion of dtypes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid
from torch_npu.ops._common.define import Gradient, npu, operator, widened

_silu_backward = torch.ops.aten.silu_backward
_GELU_SLOPE = 1.702


def _halves(op: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    check.floats(op, input=x)
    if not -x.dim() <= dim < x.dim() or x.shape[dim] % 2 != 0:
        raise invalid(op, f"the input {list(x.shape)} needs an even size in dimension {dim}")
    wide, half = widened(x), x.shape[dim] // 2
    return wide.narrow(dim, 0, half), wide.narrow(dim, half, half)


def _save_swiglu(ctx: Any, inputs: Any, output: Any) -> None:
    x, ctx.dim = inputs
    ctx.save_for_backward(x)


def _swiglu_backward(ctx: Any, grad: Tensor) -> Any:
    return npu.npu_swiglu_backward(grad, *ctx.saved_tensors, ctx.dim), None


@operator(Gradient(_save_swiglu, _swiglu_backward))
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b`, where `a` and `b` are the halves of the input along `dim`."""
    gate, up = _halves("npu_swiglu", self, dim)
    return silu(gate).mul_(up).to(self.dtype)


@operator()
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    """The gradient of `npu_swiglu`'s input."""
    gate, up = _halves("npu_swiglu_backward", self, dim)
    check.shape("npu_swiglu_backward", "grad_output", grad_output, gate.shape)
    grad = grad_output.to(gate.dtype)
    result = gate.new_empty(self.shape)
    dgate, dup = _halves("npu_swiglu_backward", result, dim)
    torch.mul(grad, up, out=dgate)
    _silu_backward(dgate, gate, grad_input=dgate)
    torch.mul(grad, silu(gate), out=dup)
    return result.to(self.dtype)


def _save_gelu(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gelu_backward(ctx: Any, grad: Tensor) -> Any:
    return npu.npu_fast_gelu_backward(grad, *ctx.saved_tensors)


@operator(Gradient(_save_gelu, _gelu_backward))
def npu_fast_gelu(self: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    check.floats("npu_fast_gelu", input=self)
    wide = widened(self)
    return (wide * _GELU_SLOPE).sigmoid_().mul_(wide).to(self.dtype)


@operator()
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    """The gradient of `npu_fast_gelu`'s input."""
    check.floats("npu_fast_gelu_backward", grad=grad, input=self)
    check.shape("npu_fast_gelu_backward", "grad", grad, self.shape)
    # The function is silu(kx) / k, so its slope is silu's at kx.
    stretched = widened(self) * _GELU_SLOPE
    dx: Tensor = _silu_backward(grad.to(stretched.dtype), stretched)
    return dx.to(self.dtype)


def _save_cast(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.dtype = inputs[0].dtype


def _cast_backward(ctx: Any, grad: Tensor) -> Any:
    if grad.is_complex() and not ctx.dtype.is_complex:
        grad = grad.real
    return npu.npu_dtype_cast(grad, ctx.dtype), None


@operator(Gradient(_save_cast, _cast_backward))
def npu_dtype_cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with another dtype."""
    return self.to(dtype, copy=True, memory_format=torch.contiguous_format)
