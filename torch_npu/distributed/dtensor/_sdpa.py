"""`scaled_dot_product_attention` on DTensors, for the kernels that the two drivers give it.

PyTorch has strategies and ring attention only for the kernels of other devices.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Shard

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import OpOverload
from torch_npu.distributed.dtensor._rules import REPLICATE, aligned, handler

aten = torch.ops.aten
# Each driver's kernel, and its name for the mask.
_FORWARDS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: "attn_mask",
    aten._scaled_dot_product_fused_attention_overrideable.default: "attn_bias",
}
_BACKWARDS = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: "attn_mask",
    aten._scaled_dot_product_fused_attention_overrideable_backward.default: "attn_bias",
}
_SHARDED_LIKE_QUERY = ("grad_out", "query", "key", "value", "out", "logsumexp")
_BATCH, _HEADS, _SEQUENCE = 0, 1, 2


@handler(*_FORWARDS, *_BACKWARDS)
def _sdpa_handler(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    names = (argument.name for argument in op._schema.arguments)
    given = {"is_causal": False, **dict(zip(names, args, strict=False)), **kwargs}
    is_forward = op in _FORWARDS
    mask_name = _FORWARDS[op] if is_forward else _BACKWARDS[op]
    mask = given.get(mask_name)
    tensors = [name for name in _SHARDED_LIKE_QUERY if name in given]
    if plain := [name for name in tensors if not isinstance(given[name], DTensor)]:
        raise TypeError(
            f"Attention got a plain tensor as {plain[0]}, among DTensors."
            + dist_error(ErrCode.TYPE)
        )
    query = given["query"]
    mesh = query.device_mesh
    if is_forward:
        in_ring = is_context_parallel()
    else:  # It must do as its forward did, even if context parallelism has been turned off since.
        in_ring = Shard(_SEQUENCE) in given["logsumexp"].placements
    if in_ring:
        check_ring(query, mask, given.get("dropout_p"))
        placements = query.placements
    elif given.get("dropout_p"):  # Shards would all draw the same mask.
        placements = (REPLICATE,) * mesh.ndim
    else:
        placements = _independent_split(query, given["key"])
    given |= {name: _local(given[name], placements) for name in tensors}
    given[mask_name] = _local_mask(mask, query, placements)
    results = _ring_attention(op, mesh.get_group(), given) if in_ring else op(**given)
    split = 2 if is_forward else 3  # What follows, such as dropout's seed, is the rank's own.
    return (
        *(DTensor.from_local(each, mesh, placements, run_check=False) for each in results[:split]),
        *results[split:],
    )


def _local(tensor: DTensor, placements: tuple[Placement, ...]) -> torch.Tensor:
    return tensor.redistribute(placements=placements)._local_tensor


def _independent_split(query: DTensor, key: DTensor) -> tuple[Placement, ...]:
    """The query's placements, as far as they cut batch entries or key heads into equal parts."""
    left: dict[Placement, int] = {Shard(dim): key.size(dim) for dim in (_BATCH, _HEADS)}
    placements = []
    for placement, ways in zip(query.placements, query.device_mesh.shape, strict=True):
        if placement in left and left[placement] % ways == 0:
            left[placement] //= ways
            placements.append(placement)
        else:
            placements.append(REPLICATE)
    return tuple(placements)


def _local_mask(mask: Any, query: DTensor, placements: tuple[Placement, ...]) -> Any:
    if mask is None:
        return None
    if not isinstance(mask, DTensor):
        mask = DTensor.from_local(mask, query.device_mesh, run_check=False)
    split = (
        aligned(mask, query.shape, each.dim) if isinstance(each, Shard) else each
        for each in placements
    )
    return _local(mask, tuple(split))


def is_context_parallel() -> bool:
    """PyTorch turns it on by adding handlers for the kernels that it knows."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    return aten._scaled_dot_product_flash_attention.default in handlers


def check_ring(query: DTensor, mask: object, dropout: float | None) -> None:
    """Refuses a call that ring attention cannot compute."""
    if mask is not None:
        problem = "takes no attn_mask. Use is_causal=True"
    elif dropout:
        problem = "has no dropout. Pass dropout_p=0"
    elif query.placements != (Shard(_SEQUENCE),):
        problem = f"needs a query split by sequence alone, but got {query.placements}"
    else:
        return
    raise NotImplementedError(
        f"Context parallel attention {problem}." + dist_error(ErrCode.NOT_SUPPORT)
    )


def _ring_attention(op: OpOverload, group: Any, given: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    # Slow to import, and whoever turned context parallelism on has paid for it.
    from torch_npu._torch_private.context_parallel import ring

    if op in _FORWARDS:
        return ring._templated_ring_attention(group, _SEQUENCE, op, **given)
    return ring._templated_ring_attention_backward(
        group, _SEQUENCE, op, grad_out_name="grad_out", **given
    )
