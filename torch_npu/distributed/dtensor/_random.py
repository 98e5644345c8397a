"""Gives each shard its own random numbers, and keeps the ranks' generators together."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_npu._torch_private import OpOverload
from torch_npu._torch_private.dtensor import DTensorSpec, _are_we_tracing, _random
from torch_npu.distributed.dtensor._rules import handler

aten = torch.ops.aten
_OFFSET_STEP = 4  # What one operator takes from a generator.
_Offsets = Callable[[_random.OffsetBasedRNGTracker, DTensorSpec], tuple[int, int]]


# PyTorch shards these with the same numbers on every rank.
@handler(
    aten.bernoulli.out,
    aten.cauchy_.default,
    aten.exponential_.default,
    aten.geometric_.default,
    aten.log_normal_.default,
    aten.multinomial.default,
    aten.multinomial.out,
    aten.normal_functional.default,
    aten.rrelu_with_noise.default,
)
def _run_random_op(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DTensor's own dispatch, but for the generator that it runs with."""
    dispatcher = DTensor._op_dispatcher
    info = dispatcher.unwrap_to_op_info(op, args, kwargs)
    dispatcher.sharding_propagator.propagate(info)
    assert info.output_sharding is not None
    spec = info.output_sharding.output_spec
    assert isinstance(spec, DTensorSpec)
    region: Any = contextlib.nullcontext()
    if args[0]._local_tensor.device.type == "npu" and spec.mesh.get_coordinate() is not None:
        if _random._rng_tracker is None:
            _random._rng_tracker = _random.OffsetBasedRNGTracker(spec.mesh, not _are_we_tracing())
        if _random._rng_tracker.distribute_region_enabled:
            generator: Any = info.local_kwargs.pop("generator", None)
            if isinstance(info.local_args[-1], torch.Generator):
                *info.local_args, generator = info.local_args
            region = _random._rng_tracker._distribute_region(spec, generator)
    with region:
        local = dispatcher._dispatch_get_local_results_slow_path(op, args, info)
    if "out" in kwargs:
        kwargs["out"]._spec = spec
        return kwargs["out"]
    return args[0] if op._schema.name.endswith("_") else dispatcher.wrap(local, spec)


def _with_disjoint_offsets(compute: _Offsets) -> _Offsets:
    """PyTorch's offsets coincide for tiny shards, and an uneven one's with the next operator's."""

    @functools.wraps(compute)
    def offsets(tracker: _random.OffsetBasedRNGTracker, spec: DTensorSpec) -> tuple[int, int]:
        if spec.mesh.device_type != "npu":
            return compute(tracker, spec)
        place = [spec.mesh._sym_get_coordinate(dim) for dim in range(spec.mesh.ndim)]
        indices, counts = _random._calc_shard_info(place, spec)
        size = max(math.prod(_random._calc_first_shard_size(spec)), _OFFSET_STEP)
        start, end = (
            (shards * size + _OFFSET_STEP - 1) // _OFFSET_STEP * _OFFSET_STEP
            for shards in (_random._calc_shard_linear_idx(indices, counts), math.prod(counts))
        )
        return start, end

    return offsets


_tracker: Any = _random.OffsetBasedRNGTracker
_tracker._compute_rng_offsets = _with_disjoint_offsets(_tracker._compute_rng_offsets)
