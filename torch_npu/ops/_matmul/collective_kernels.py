"""A product and a collective as one operator. Each of the last two is the other's backward pass."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu._process_groups import hccl_backend
from torch_npu.ops._common.check import invalid
from torch_npu.ops._common.define import Gradient, npu, operator


def _communicator_name(group: dist.ProcessGroup) -> str | None:
    backend = hccl_backend(group)
    if backend is None:
        return None
    return backend.get_hccl_comm_name(0, init_comm=False) or None


def group_named(hcom: str) -> dist.ProcessGroup:
    """The group whose `get_hccl_comm_name` gave `hcom`."""
    groups = list(dist.distributed_c10d._world.pg_names)
    # Asking a communicator for its name settles the name, so ask as few as possible.
    by_default_name = [group for group in groups if hcom == f"hccl_{group.group_name}"]
    found = [group for group in by_default_name or groups if _communicator_name(group) == hcom]
    if not found:
        problem = f"no group is named {hcom!r}. Pass what the backend's get_hccl_comm_name returns"
        raise invalid("hcom", problem, ErrCode.NOT_FOUND)
    if len(found) > 1:
        problem = f"{len(found)} groups are named {hcom!r}. Give each its own group_name"
        raise invalid("hcom", problem, ErrCode.VALUE)
    return found[0]


def _group_of_size(hcom: str, world_size: int) -> dist.ProcessGroup:
    group = group_named(hcom)
    if group.size() != world_size:
        problem = f"the group {hcom!r} has {group.size()} ranks, not {world_size}"
        raise invalid("world_size", problem, ErrCode.VALUE)
    return group


def _product(x: Tensor, x2: Tensor, *addends: Tensor | None) -> Tensor:
    result = (x @ x2).contiguous()
    for addend in addends:
        if addend is not None:
            result.add_(addend)
    return result


def _weight_gradients(ctx: Any, x: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Those of x2 and the bias, given all the rows of the product's input and gradient."""
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    needs_x2, needs_bias = ctx.needs_input_grad[1:3]
    return x.mT @ grad if needs_x2 else None, grad.sum(0) if needs_bias else None


def _save_factors(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _all_reduce_backward(ctx: Any, grad: Tensor) -> Any:
    # The ranks go on to compute one and the same loss, so each already has the whole gradient.
    x, x2 = ctx.saved_tensors
    dx = grad @ x2.mT if ctx.needs_input_grad[0] else None
    return dx, *_weight_gradients(ctx, x, grad), grad if ctx.needs_input_grad[3] else None, None


def _fake_all_reduce(x: Tensor, x2: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x2.shape[1])


@operator(Gradient(_save_factors, _all_reduce_backward), _fake_all_reduce)
def _mm_all_reduce(
    x: Tensor, x2: Tensor, bias: Tensor | None, x3: Tensor | None, hcom: str
) -> Tensor:
    result = _product(x, x2, bias, x3)
    dist.all_reduce(result, group=group_named(hcom))
    return result


def _save_gathered(ctx: Any, inputs: Any, output: Any) -> None:
    (_, x2, _, *ctx.group), (_, gathered) = inputs, output
    ctx.mark_non_differentiable(gathered)
    ctx.save_for_backward(gathered, x2)


def _all_gather_backward(ctx: Any, grad: Tensor, _: None) -> Any:
    gathered, x2 = ctx.saved_tensors
    dx = npu._mm_reduce_scatter(grad, x2.mT, None, *ctx.group) if ctx.needs_input_grad[0] else None
    return dx, *_weight_gradients(ctx, gathered, grad), None, None


def _fake_all_gather(
    x: Tensor, x2: Tensor, bias: Tensor | None, hcom: str, world_size: int
) -> tuple[Tensor, Tensor]:
    rows = x.shape[0] * world_size
    return x.new_empty(rows, x2.shape[1]), x.new_empty(rows, x.shape[1])


@operator(Gradient(_save_gathered, _all_gather_backward), _fake_all_gather)
def _all_gather_mm(
    x: Tensor, x2: Tensor, bias: Tensor | None, hcom: str, world_size: int
) -> tuple[Tensor, Tensor]:
    group = _group_of_size(hcom, world_size)
    gathered = x.new_empty(x.shape[0] * world_size, x.shape[1])
    dist.all_gather_single(gathered, x.contiguous(), group=group)
    return _product(gathered, x2, bias), gathered


def _save_scattered(ctx: Any, inputs: Any, output: Any) -> None:
    x, x2, _, *ctx.group = inputs
    ctx.save_for_backward(x, x2)


def _reduce_scatter_backward(ctx: Any, grad: Tensor) -> Any:
    x, x2 = ctx.saved_tensors
    dx, gathered = npu._all_gather_mm(grad, x2.mT, None, *ctx.group)
    return dx, *_weight_gradients(ctx, x, gathered), None, None


def _fake_reduce_scatter(
    x: Tensor, x2: Tensor, bias: Tensor | None, hcom: str, world_size: int
) -> Tensor:
    return x.new_empty(x.shape[0] // world_size, x2.shape[1])


@operator(Gradient(_save_scattered, _reduce_scatter_backward), _fake_reduce_scatter)
def _mm_reduce_scatter(
    x: Tensor, x2: Tensor, bias: Tensor | None, hcom: str, world_size: int
) -> Tensor:
    group = _group_of_size(hcom, world_size)
    result = x.new_empty(x.shape[0] // world_size, x2.shape[1])
    dist.reduce_scatter_single(result, _product(x, x2, bias), group=group)
    return result
