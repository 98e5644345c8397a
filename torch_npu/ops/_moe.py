"""Sorts tokens by expert, and puts the experts' results back in order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid, refuse_given
from torch_npu.ops._common.define import Gradient, npu, operator, widened

_PERMUTE = "npu_moe_token_permute"
_UNPERMUTE = "npu_moe_token_unpermute"


def _save_permute(ctx: Any, inputs: Any, output: Any) -> None:
    indices = inputs[1]
    ctx.routes = indices.shape[0], math.prod(indices.shape[1:])
    ctx.save_for_backward(output[1])


def _permute_backward(ctx: Any, grad: Tensor, _: None) -> Any:
    (sorted_indices,) = ctx.saved_tensors
    ones = sorted_indices.new_ones(ctx.routes, dtype=grad.dtype)
    return npu.npu_moe_token_unpermute(grad, sorted_indices, ones), None, None, None


@operator(Gradient(_save_permute, _permute_backward))
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns a row per token and choice, sorted by expert, and the row of each of those."""
    refuse_given(_PERMUTE, padded_mode=padded_mode)
    check.ndim(_PERMUTE, "tokens", tokens, 2)
    check.ndim(_PERMUTE, "indices", indices, 1, 2)
    check.dtype(_PERMUTE, "indices", indices, torch.int32, torch.int64)
    check.shape(_PERMUTE, "indices", indices, (tokens.shape[0], *indices.shape[1:]))
    order = indices.flatten().argsort(stable=True)
    rows = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    kept = order[:num_out_tokens] if num_out_tokens else order
    sources = kept // indices.shape[1] if indices.dim() == 2 else kept
    return tokens.index_select(0, sources), rows.scatter(0, order, rows)


def _check_unpermute(
    rows: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: Sequence[int] | None,
) -> int:
    """Returns the number of tokens."""
    refuse_given(_UNPERMUTE, padded_mode=padded_mode)
    check.floats(_UNPERMUTE, permuted_tokens=rows, probs=probs)
    check.ndim(_UNPERMUTE, "permuted_tokens", rows, 2)
    check.ndim(_UNPERMUTE, "sorted_indices", sorted_indices, 1)
    check.dtype(_UNPERMUTE, "sorted_indices", sorted_indices, torch.int32, torch.int64)
    if probs is not None:
        check.ndim(_UNPERMUTE, "probs", probs, 2)
        check.shape(_UNPERMUTE, "sorted_indices", sorted_indices, [probs.numel()])
    tokens = (sorted_indices if probs is None else probs).shape[0]
    if restore_shape and list(restore_shape) != [tokens, rows.shape[1]]:
        result = f"the result's {tokens} tokens of {rows.shape[1]}"
        problem = f"restore_shape {list(restore_shape)} is not the shape of {result}"
        raise invalid(_UNPERMUTE, problem)
    return tokens


def _with_dropped(rows: Tensor, sorted_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Points the choices that `num_out_tokens` dropped at an added row of zeros."""
    kept, total = rows.shape[0], sorted_indices.shape[0]
    if kept >= total:
        return rows, sorted_indices
    is_dropped = (sorted_indices >= kept) & (sorted_indices < total)
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded, sorted_indices.masked_fill(is_dropped, kept)


def _save_unpermute(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])


def _unpermute_backward(ctx: Any, grad: Tensor) -> Any:
    rows, sorted_indices, probs = ctx.saved_tensors
    drows, dprobs = npu.npu_moe_token_unpermute_grad(rows, grad, sorted_indices, probs)
    return drows, None, None if probs is None else dprobs, None, None


def _fake_unpermute(
    rows: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    tokens = _check_unpermute(rows, sorted_indices, probs, padded_mode, restore_shape)
    return rows.new_empty(tokens, rows.shape[1])


@operator(Gradient(_save_unpermute, _unpermute_backward), _fake_unpermute)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Undoes `npu_moe_token_permute`. With `probs`, sums each token's weighted choices."""
    _check_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape)
    rows, indices = _with_dropped(permuted_tokens, sorted_indices)
    chosen = rows.index_select(0, indices)
    if probs is None:
        return chosen
    chosen = widened(chosen).view(*probs.shape, rows.shape[1])
    return chosen.mul_(probs.to(chosen.dtype)[..., None]).sum(1).to(rows.dtype)


def _fake_unpermute_grad(
    rows: Tensor, grad: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *_: Any
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(rows), rows.new_empty(0) if probs is None else torch.empty_like(probs)


@operator(fake=_fake_unpermute_grad)
def npu_moe_token_unpermute_grad(
    permuted_tokens: Tensor,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_moe_token_unpermute`'s rows and `probs` (empty without those)."""
    tokens = _check_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape)
    kept, hidden = permuted_tokens.shape
    check.shape(_UNPERMUTE, "the gradient", grad_unpermuted_tokens, (tokens, hidden))
    rows, indices = _with_dropped(permuted_tokens, sorted_indices)
    grad, dprobs = grad_unpermuted_tokens, rows.new_empty(0)
    if probs is not None:
        chosen = widened(rows.index_select(0, indices)).view(*probs.shape, hidden)
        grad = grad.to(chosen.dtype)[:, None]
        dprobs = chosen.mul_(grad).sum(2).to(probs.dtype)
        grad = (grad * probs.to(grad.dtype)[..., None]).flatten(0, 1)
    drows = rows.new_zeros(rows.shape).index_add_(0, indices, grad.to(rows.dtype))
    return drows[:kept], dprobs
