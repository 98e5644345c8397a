"""How the fused operators can be sharded, apart from attention and those that communicate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Shard

from torch_npu._torch_private import OpOverload
from torch_npu.distributed.dtensor._rules import (
    REPLICATE,
    Sharding,
    aligned,
    gradient_of,
    handler,
    rule,
)

npu = torch.ops.npu


@handler(
    npu.npu_fusion_attention.default,
    npu.npu_fusion_attention_v3.default,
    npu.npu_fusion_attention_grad.default,
    npu.npu_cross_entropy_loss.default,
    npu.npu_grouped_matmul.default,
    npu.npu_grouped_matmul.List,
    npu.npu_mm_all_reduce_base.default,
    npu.npu_all_gather_base_mm.default,
    npu.npu_mm_reduce_scatter_base.default,
)
def _decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Composite operators get this far only in inference mode."""
    return op.decompose(*args, **kwargs)


def _shards(tensor: Any, but_last: int = 0) -> Iterator[Shard]:
    return map(Shard, range(len(tensor.shape) - but_last))


@rule(npu.npu_rms_norm.default)
def _rms_norm(call: Any) -> Iterator[Sharding]:
    for rows in _shards(call.self, len(call.gamma.shape)):
        yield Sharding([rows, rows], {"self": rows})


@rule(npu.npu_add_rms_norm.default)
def _add_rms_norm(call: Any) -> Iterator[Sharding]:
    for rows in _shards(call.x1, len(call.gamma.shape)):
        yield Sharding([rows, rows, rows], {"x1": rows, "x2": rows})


@rule(npu.npu_rms_norm_backward.default)
def _rms_norm_backward(call: Any) -> Iterator[Sharding]:
    for rows in _shards(call.self, len(call.gamma.shape)):
        yield Sharding([rows, Partial()], {"dy": rows, "self": rows, "rstd": rows})


@rule(npu.npu_rotary_mul.default, npu._rotary_mul_input_backward.default)
def _rotary_mul(call: Any) -> Iterator[Sharding]:
    for shard in _shards(call.self, 1):
        r1, r2 = (aligned(angles, call.self.shape, shard.dim) for angles in (call.r1, call.r2))
        yield Sharding([shard], {"self": shard, "r1": r1, "r2": r2})


@rule(npu.npu_rotary_mul_backward.default)
def _rotary_mul_backward(call: Any) -> Iterator[Sharding]:
    for (shard,), inputs, _ in _rotary_mul(call):
        results = [shard, gradient_of(inputs["r1"]), gradient_of(inputs["r2"])]
        yield Sharding(results, {**inputs, "grad": shard})


@rule(npu.npu_swiglu.default, npu.npu_swiglu_backward.default)
def _swiglu(call: Any) -> Iterator[Sharding]:
    for shard in _shards(call.self):
        if shard.dim != call.dim % len(call.self.shape):
            yield Sharding([shard], {"self": shard, "grad_output": shard})


@rule(npu.npu_fast_gelu.default, npu.npu_fast_gelu_backward.default)
def _pointwise(call: Any) -> Iterator[Sharding]:
    for shard in _shards(call.self):
        yield Sharding([shard], {"self": shard, "grad": shard})


@rule(npu.npu_dtype_cast.default)
def _dtype_cast(call: Any) -> Iterator[Sharding]:
    yield from _pointwise(call)
    if call.self.dtype.is_floating_point and call.dtype.is_floating_point:
        yield Sharding([Partial()], {"self": Partial()})


@rule(npu._cross_entropy.default, npu._cross_entropy_backward.default)
def _cross_entropy(call: Any) -> Iterator[Sharding]:
    results = 3 if hasattr(call, "input") else 1
    inputs = dict.fromkeys(["input", "target", "grad", "log_prob"], Shard(0))
    yield Sharding([Shard(0)] * results, inputs)


# A token's new row depends on every other token, so only the features can be sharded.
@rule(npu.npu_moe_token_permute.default)
def _permute(call: Any) -> Iterator[Sharding]:
    for placement in Shard(1), Partial():
        yield Sharding([placement, REPLICATE], {"tokens": placement})


@rule(npu.npu_moe_token_unpermute.default)
def _unpermute(call: Any) -> Iterator[Sharding]:
    # A shard would not have the restore_shape of the whole.
    for placement in [Partial()] if call.restore_shape else [Shard(1), Partial()]:
        yield Sharding([placement], {"permuted_tokens": placement})


@rule(npu.npu_moe_token_unpermute_grad.default)
def _unpermute_grad(call: Any) -> Iterator[Sharding]:
    dprobs = REPLICATE if call.probs is None else Partial()
    features = dict.fromkeys(["permuted_tokens", "grad_unpermuted_tokens"], Shard(1))
    if not call.restore_shape:
        yield Sharding([Shard(1), dprobs], features)
    yield Sharding([REPLICATE, dprobs], {"permuted_tokens": Partial()})


# The groups count rows of the whole tensor, so those cannot be sharded.
@rule(npu._grouped_rows.default)
def _grouped_rows(call: Any) -> Iterator[Sharding]:
    last = len(call.weights[0].shape) - 1
    biases = Shard(len(call.biases[0].shape) - 1) if call.biases else REPLICATE
    yield Sharding([Shard(1)], {"weights": Shard(last), "biases": biases})
    yield Sharding([Partial()], {"x": Shard(1), "weights": Shard(last - 1), "biases": Partial()})


@rule(npu._grouped_contraction.default)
def _grouped_contraction(call: Any) -> Iterator[Sharding]:
    yield Sharding([Shard(1)], {"x": Shard(0)})
    yield Sharding([Shard(2)], {"weight": Shard(1)})
