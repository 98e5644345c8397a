"""Turns an annotated function into an operator of `torch.ops.npu`.

`torch.library.custom_op` would import the compiler at the first call, which takes seconds.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_npu._torch_private import Info, _DisableAutocast, lookup_op, make_autograd_impl
from torch_npu.ops._common.check import unsupported

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

npu = torch.ops.npu
_library = torch.library.Library("npu", "FRAGMENT")


class Gradient(NamedTuple):
    """As for `torch.library.register_autograd`, but a result that was not used has None."""

    save: Callable[[Any, Any, Any], None]
    backward: Callable[..., Any]


def operator(
    gradient: Gradient | None = None,
    fake: Callable[..., Any] | None = None,
    schema: str | None = None,
) -> Callable[[Kernel], Kernel]:
    """An operator that autograd, DTensor and the compiler see whole.

    Its kernel serves every device that has none of its own. One that reads no data is also its own
    fake kernel. Results are contiguous, so that a native kernel has only one layout to match.
    """

    def register(kernel: Kernel) -> Kernel:
        name = kernel.__name__
        _library.impl(name, _as_kernel(kernel), "CompositeExplicitAutograd")
        _library.impl(name, _with_autograd(name, gradient), "Autograd", with_keyset=True)
        torch.library.register_fake(f"npu::{name}", _as_kernel(fake or kernel), lib=_library)
        _define_schema(name, kernel, schema)
        return kernel

    return register


def composite(schema: str | None = None, overload: str = "") -> Callable[[Kernel], Kernel]:
    """An operator that checks and translates its arguments, and then calls other operators."""

    def register(function: Kernel) -> Kernel:
        name = function.__name__ + (overload and f".{overload}")
        _library.impl(name, without_autocast(function), "CompositeImplicitAutograd")
        _define_schema(name, function, schema)
        return function

    return register


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in Huawei's package, autocast leaves a fused operator alone, so also its parts."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _DisableAutocast():
            return function(*args, **kwargs)

    return call


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """What arithmetic is done in: half precision is rounded once, at the end."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """May be the tensor itself, so it must not be written to."""
    return tensor.to(wide_dtype(tensor))


def _define_schema(name: str, function: Callable[..., Any], schema: str | None) -> None:
    # This comes last, because from here on another thread can call the operator.
    signature = schema or torch.library.infer_schema(function, mutates_args=())
    _library.define(name + signature, tags=torch.Tag.pt2_compliant_tag)
    getattr(npu, function.__name__).__doc__ = function.__doc__


def _as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        with _DisableAutocast():
            results = function(*args)
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple(result.contiguous() for result in results)

    return kernel


def _with_autograd(name: str, gradient: Gradient | None) -> Callable[..., Any]:
    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        if gradient:
            gradient.save(ctx, inputs, output)

    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if gradient is None:
            raise unsupported(name, "a second derivative")
        if all(grad is None for grad in grads):
            needs = ctx.needs_input_grad
            return tuple([None] * len(each) if isinstance(each, list) else None for each in needs)
        return gradient.backward(ctx, *grads)

    @functools.cache
    def kernel() -> Callable[..., Any]:
        return make_autograd_impl(lookup_op(f"npu::{name}"), Info(backward, save))

    return lambda *args: kernel()(*args)
