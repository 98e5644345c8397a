"""Puts the attention kernel that `npu` uses into PyTorch's ring attention."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

from torch_npu.utils._error_code import ErrCode, dist_error

_SEQUENCE = 2  # Of batch, heads, sequence, features.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _attend_in_ring(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[DTensor, ...]:
    names = (argument.name for argument in op._schema.arguments)
    given = {"is_causal": False, **dict(zip(names, args, strict=False)), **kwargs}
    if given.get("attn_mask") is not None:
        raise NotImplementedError(
            "Context parallel attention takes no attn_mask. Use is_causal=True."
            + dist_error(ErrCode.NOT_SUPPORT)
        )
    split = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    for name, tensor in split.items():
        _check_split(name, tensor)
    local = given | {name: tensor._local_tensor for name, tensor in split.items()}  # type: ignore[attr-defined]
    mesh = given["query"].device_mesh
    if op is _FORWARD:
        results = ring._templated_ring_attention(mesh.get_group(), _SEQUENCE, op, **local)
    else:
        results = ring._templated_ring_attention_backward(
            mesh.get_group(), _SEQUENCE, op, grad_out_name="grad_out", **local
        )
    return tuple(
        DTensor.from_local(each, mesh, [Shard(_SEQUENCE)], run_check=False) for each in results
    )


def _check_split(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, DTensor) and tensor.placements == (Shard(_SEQUENCE),):
        return
    found = tensor.placements if isinstance(tensor, DTensor) else "a plain tensor"
    raise NotImplementedError(
        f"Context parallel attention needs {name} split by sequence over a mesh of one dimension, "
        f"but got {found}." + dist_error(ErrCode.NOT_SUPPORT)
    )


# DTensor uses these handlers only while context parallelism is on.
_handlers: dict[Any, Any] = ring.custom_ops
_handlers[_FORWARD] = _handlers[_BACKWARD] = _attend_in_ring
