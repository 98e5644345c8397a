"""Matrix products over groups whose sizes are in a tensor, and so unknown while tracing."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu.ops._common.check import invalid
from torch_npu.ops._common.define import Gradient, npu, operator

OP = "npu_grouped_matmul"
CUMULATIVE, COUNTS, PAIRS = range(3)


def spans(group_list: list[Any], kind: int, total: int) -> list[tuple[int, slice]]:
    """Each group's index, and its part of the dimension of size `total`."""
    indices, counts = list(range(len(group_list))), group_list
    if kind == CUMULATIVE:
        counts = [end - start for start, end in itertools.pairwise([0, *group_list])]
    elif kind == PAIRS:
        indices, counts = [pair[0] for pair in group_list], [pair[1] for pair in group_list]
    problem = None
    if any(count < 0 for count in counts):
        problem = "gives a group a negative size"
    elif sum(counts) > total:
        problem = f"covers {sum(counts)} rows, but there are {total}"
    elif any(not 0 <= index < len(indices) for index in indices):
        problem = f"names a group outside 0 to {len(indices) - 1}"
    if problem:
        problem = f"group_list {group_list}, of group_list_type {kind}, {problem}"
        raise invalid(OP, problem, ErrCode.VALUE)
    bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [(index, slice(*bound)) for index, bound in zip(indices, bounds, strict=True)]


def each_group(tensors: Sequence[Tensor], ndim: int) -> Sequence[Tensor]:
    """A tensor of `ndim` dimensions per group, given those or one stack of them."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() > ndim else tensors


def _save_rows(ctx: Any, inputs: Any, output: Any) -> None:
    x, weights, biases, group_list, ctx.kind = inputs
    ctx.bias_ndims = [bias.dim() for bias in biases]
    ctx.save_for_backward(x, group_list, *weights)


def _rows_backward(ctx: Any, grad: Tensor) -> Any:
    x, group_list, *weights = ctx.saved_tensors
    needs_x, needs_weights, needs_biases = ctx.needs_input_grad[:3]
    groups = group_list, ctx.kind
    dx, dweights, dbiases = None, [None] * len(weights), [None] * len(ctx.bias_ndims)
    if needs_x:
        dx = npu._grouped_rows(grad, [weight.mT for weight in weights], [], *groups)
    if any(needs_weights):
        stack = npu._grouped_contraction(x.mT, grad, *groups)
        dweights = [stack] if weights[0].dim() == 3 else list(stack.unbind())
    if any(needs_biases):
        ones = group_list.new_ones(1, grad.shape[0], dtype=grad.dtype, device=grad.device)
        stack = npu._grouped_contraction(ones, grad, *groups).squeeze(1)
        dbiases = [stack] if ctx.bias_ndims == [2] else list(stack.unbind())
    return dx, dweights, dbiases, None, None


def _fake_rows(x: Tensor, weights: Sequence[Tensor], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weights[0].shape[-1])


@operator(Gradient(_save_rows, _rows_backward), _fake_rows)
def _grouped_rows(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], group_list: Tensor, kind: int
) -> Tensor:
    result, end = _fake_rows(x, weights), 0
    weights, biases = each_group(weights, 2), each_group(biases, 1)
    for index, rows in spans(group_list.tolist(), kind, x.shape[0]):
        if rows.start < rows.stop:
            product = torch.mm(x[rows], weights[index], out=result[rows])
            if biases:
                product.add_(biases[index])
            end = rows.stop
    result[end:].zero_()
    return result


def _save_contraction(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.kind = inputs
    ctx.save_for_backward(*tensors)


def _contraction_backward(ctx: Any, grad: Tensor) -> Any:
    x, weight, group_list = ctx.saved_tensors
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    rest: tuple[Any, ...] = [], group_list, ctx.kind
    dx = npu._grouped_rows(weight, [grad.mT], *rest).mT if needs_x else None
    dweight = npu._grouped_rows(x.mT, [grad], *rest) if needs_weight else None
    return dx, dweight, None, None


def _zero_products(x: Tensor, weight: Tensor, group_list: Tensor, *_: Any) -> Tensor:
    return x.new_zeros(group_list.shape[0], x.shape[0], weight.shape[1])


@operator(Gradient(_save_contraction, _contraction_backward), _zero_products)
def _grouped_contraction(x: Tensor, weight: Tensor, group_list: Tensor, kind: int) -> Tensor:
    result = _zero_products(x, weight, group_list)
    for index, part in spans(group_list.tolist(), kind, weight.shape[0]):
        if part.start < part.stop:
            result[index].addmm_(x[:, part], weight[part])
    return result
