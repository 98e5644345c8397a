"""Cross entropy. The kernel gives each row's loss, so that a mean over shards is right."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from torch_npu._errors import ErrCode
from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid, refuse_given, unsupported
from torch_npu.ops._common.define import (
    Gradient,
    composite,
    npu,
    operator,
    wide_dtype,
    widened,
)

_OP = "npu_cross_entropy_loss"


@composite()
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the loss, the log-probabilities and two empty tensors."""
    refuse_given(
        _OP, lse_square_scale_for_zloss=lse_square_scale_for_zloss, return_zloss=return_zloss
    )
    check.choice(_OP, "reduction", reduction, ("mean", "sum", "none"))
    check.floats(_OP, input=input, weight=weight)
    check.ndim(_OP, "input", input, 2)
    check.dtype(_OP, "target", target, torch.int64)
    check.shape(_OP, "target", target, input.shape[:1])
    check.shape(_OP, "weight", weight, input.shape[1:])
    if not 0 <= label_smoothing <= 1:
        problem = f"label_smoothing must be from 0 to 1, but is {label_smoothing}"
        raise invalid(_OP, problem, ErrCode.VALUE)

    loss, log_prob, row_weights = npu._cross_entropy(
        input, target, weight, ignore_index, label_smoothing
    )
    if reduction != "none":
        loss = loss.sum(0, keepdim=True)
    if reduction == "mean":
        loss = loss / row_weights.sum()
    return loss.to(input.dtype), log_prob, log_prob.new_empty(0), log_prob.new_empty(0)


def _rows(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: whether it counts, a class that is safe to index with, and its weight."""
    counts = target != ignore_index
    classes = target * counts
    weights = counts if weight is None else weight.index_select(0, classes) * counts
    return counts, classes, weights.to(dtype)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    (_, target, weight, *ctx.options), (_, log_prob, row_weights) = inputs, output
    if weight is not None and weight.requires_grad:
        raise unsupported(_OP, "a gradient for weight")
    ctx.mark_non_differentiable(log_prob, row_weights)
    ctx.save_for_backward(log_prob, target, weight)


def _backward(ctx: Any, grad: Tensor, *_: None) -> Any:
    return npu._cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 4


def _fake(input: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    # The kernel cannot serve: with symbolic shapes, PyTorch's nll_loss would reduce the rows.
    loss = input.new_empty(input.shape[0], dtype=wide_dtype(input))
    return loss, torch.empty_like(input), torch.empty_like(loss)


@operator(Gradient(_save, _backward), _fake)
def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    log_prob = input.log_softmax(1, dtype=wide_dtype(input))
    weight = None if weight is None else weight.to(log_prob.dtype)
    loss = nll_loss(log_prob, target, weight, ignore_index=ignore_index, reduction="none")
    counts, _, row_weights = _rows(target, weight, ignore_index, log_prob.dtype)
    if smoothing:
        spread = log_prob.sum(1) if weight is None else log_prob @ weight
        loss = (1 - smoothing) * loss - smoothing / input.shape[1] * spread.where(counts, 0)
    return loss, log_prob.to(input.dtype), row_weights


@operator()
def _cross_entropy_backward(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    probs = widened(log_prob).exp()
    counts, classes, row_weights = _rows(target, weight, ignore_index, probs.dtype)
    # The mean of no rows has an infinite gradient, which must not reach the rows that it ignores.
    grad = grad.where(counts, 0)
    on_target = (grad * row_weights * (1 - smoothing))[:, None]
    if smoothing:
        weight = probs.new_ones(probs.shape[1]) if weight is None else weight.to(probs.dtype)
        on_all = grad * (smoothing / probs.shape[1])
        result = probs.mul_(on_target + on_all[:, None] * weight.sum())
        result.addcmul_(on_all[:, None], weight, value=-1)
    else:
        result = probs.mul_(on_target)
    return result.scatter_add_(1, classes[:, None], -on_target).to(log_prob.dtype)
