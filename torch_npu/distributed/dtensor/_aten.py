"""The ATen operators that PyTorch does not shard, or answers for one shard only."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from torch_npu._torch_private import OpOverload
from torch_npu.distributed.dtensor._rules import REPLICATE, Sharding, gradient_of, handler, rule

aten = torch.ops.aten


def _matmul_shardings(call: Any) -> Iterator[Sharding]:
    left, right = call.self.shape, call.other.shape
    batch = max(len(left), len(right), 2) - 2
    for dim in range(batch):
        own = {"self": dim - batch + len(left) - 2, "other": dim - batch + len(right) - 2}
        sizes = {name: getattr(call, name).shape[at] for name, at in own.items() if at >= 0}
        inputs = {name: Shard(own[name]) for name, size in sizes.items() if size != 1}
        if inputs:
            yield Sharding([Shard(dim)], inputs)
    if len(left) > 1:
        yield Sharding([Shard(batch)], {"self": Shard(len(left) - 2)})
    if len(right) > 1:
        yield Sharding([Shard(batch + (len(left) > 1))], {"other": Shard(len(right) - 1)})
    yield Sharding(
        [Partial()], {"self": Shard(len(left) - 1), "other": Shard(max(len(right) - 2, 0))}
    )


@rule(aten.matmul.default)
def _matmul(call: Any) -> Iterator[Sharding]:
    yield from _matmul_shardings(call)
    yield Sharding([Partial()], {"self": Partial()})
    yield Sharding([Partial()], {"other": Partial()})


@rule(aten.matmul_backward.default)
def _matmul_backward(call: Any) -> Iterator[Sharding]:
    for (result,), inputs, _ in _matmul_shardings(call):
        results = [gradient_of(inputs.get(name, REPLICATE)) for name in ("self", "other")]
        yield Sharding(results, {**inputs, "grad": REPLICATE if result.is_partial() else result})


@handler(aten.repeat_interleave.Tensor)
def _repeated_indices(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """The result's size depends on the data, and a strategy has none to look at."""
    (repeats,) = args
    return DTensor.from_local(op(repeats.full_tensor(), **kwargs), repeats.device_mesh)


@handler(aten._local_scalar_dense.default)
def _item(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch answers `if x.any()` for the rank's own shard, so ranks take different branches.

    `nn.init.trunc_normal_` then draws more often on some, which leaves their generators apart.
    """
    (value,) = args
    if value.device_mesh.get_coordinate() is None:
        return None
    is_condition = value.dtype == torch.bool and value._local_tensor.device.type == "npu"
    return op(value.full_tensor() if is_condition else value._local_tensor)
