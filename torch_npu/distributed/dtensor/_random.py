"""Random operators that PyTorch shards without giving each shard its own random numbers."""

import contextlib
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import DTensor, _random
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from torch_npu.distributed.dtensor._rules import handler

aten = torch.ops.aten


@handler(
    aten.exponential_.default,
    aten.geometric_.default,
    aten.log_normal_.default,
    aten.multinomial.default,
)
def _draw(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            region = _random._rng_tracker._distribute_region(spec, generator)
    with region:
        local = dispatcher._dispatch_get_local_results_slow_path(op, args, info)
    return args[0] if op._schema.is_mutable else dispatcher.wrap(local, spec)
