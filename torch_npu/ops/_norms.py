"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor

from torch_npu.ops._common import card_limits, check
from torch_npu.ops._common.check import invalid
from torch_npu.ops._common.define import Gradient, npu, operator, widened


def _normalised_dims(op: str, x: Tensor, gamma: Tensor) -> list[int]:
    check.floats(op, input=x, gamma=gamma)
    if gamma.dim() == 0 or x.shape[-gamma.dim() :] != gamma.shape:
        raise invalid(
            op, f"gamma's shape {list(gamma.shape)} must be the end of the input's {list(x.shape)}"
        )
    return list(range(-gamma.dim(), 0))


def _normalise(op: str, x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    dims = _normalised_dims(op, x, gamma)
    wide = widened(x)
    rstd = (wide * wide).mean(dims, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * rstd).mul_(gamma.to(wide.dtype)).to(x.dtype), rstd


def _save_norm(ctx: Any, inputs: Any, output: Any) -> None:
    (x, gamma, _), (_, rstd) = inputs, output
    ctx.mark_non_differentiable(rstd)
    ctx.save_for_backward(x, gamma, rstd)


def _norm_backward(ctx: Any, dy: Tensor, _: None) -> Any:
    return *npu.npu_rms_norm_backward(dy, *ctx.saved_tensors), None


@operator(Gradient(_save_norm, _norm_backward))
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises over the last `gamma.dim()` dimensions. Returns the result and 1 / RMS."""
    return _normalise("npu_rms_norm", self, gamma, epsilon)


@operator()
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_rms_norm`'s input and gamma."""
    op = "npu_rms_norm_backward"
    dims = _normalised_dims(op, self, gamma)
    card_limits.check_norm_gradient(op, self)
    check.shape(op, "dy", dy, self.shape)
    check.shape(op, "rstd", rstd, [*self.shape[: dims[0]], *[1] * len(dims)])
    normalised = widened(self) * rstd
    scaled = widened(dy) * gamma.to(normalised.dtype)
    along = (scaled * normalised).mean(dims, keepdim=True)
    dx = torch.addcmul(scaled, normalised, along, value=-1).mul_(rstd)
    dgamma = normalised.mul_(dy).sum_to_size(gamma.shape)
    return dx.to(self.dtype), dgamma.to(gamma.dtype)


def _save_add_norm(ctx: Any, inputs: Any, output: Any) -> None:
    (_, _, gamma, _), (_, rstd, x) = inputs, output
    ctx.mark_non_differentiable(rstd)
    ctx.save_for_backward(x, gamma, rstd)


def _add_norm_backward(ctx: Any, dy: Tensor | None, _: None, dsum: Tensor | None) -> Any:
    if dy is None:
        return dsum, dsum, None, None
    dx, dgamma = npu.npu_rms_norm_backward(dy, *ctx.saved_tensors)
    if dsum is not None:
        dx = dx + dsum
    return dx, dx, dgamma, None


@operator(Gradient(_save_add_norm, _add_norm_backward))
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of `x1 + x2`. Returns its two results and that sum."""
    op = "npu_add_rms_norm"
    check.shape(op, "x2", x2, x1.shape)
    check.dtype(op, "x2", x2, x1.dtype)
    x = x1 + x2
    return *_normalise(op, x, gamma, epsilon), x
