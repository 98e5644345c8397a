"""FSDP2 with named collectives, reusable buffers and cheaper recomputation."""

import functools
from typing import Any

from torch import nn
from torch.distributed import fsdp

from torch_npu._torch_private.fsdp import _get_root_modules
from torch_npu.distributed.fsdp import _collectives, _recomputation

__all__ = ["fully_shard"]


@functools.wraps(fsdp.fully_shard, assigned=(), updated=())  # Shows the stock signature.
def fully_shard(module: nn.Module | list[nn.Module], **options: Any) -> Any:
    """`torch.distributed.fsdp.fully_shard`, with three additions for this module alone.

    - Its collectives carry its name and the phase into verdicts and the flight recorder.
    - With `module._use_mem_cache = True`, its communication buffers come from a pool.
    - A recomputation of it does not prefetch, unless `module.skip_custom_post_forward` is true.
    """
    sharded = fsdp.fully_shard(module, **options)
    # Of a list, FSDP2 converts only the modules that no other one in it contains.
    first = module if isinstance(module, nn.Module) else _get_root_modules(module)[0]
    state = fsdp.fully_shard.state(first)  # type: ignore[attr-defined]
    _collectives.install(state)
    for member in state._modules:
        _recomputation.install(member, state)
    return sharded


fully_shard.state = fsdp.fully_shard.state  # type: ignore[attr-defined]
