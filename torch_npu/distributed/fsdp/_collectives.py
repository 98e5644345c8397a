"""FSDP2's collectives, labelled with their module and phase, on buffers that may be pooled."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_npu._C._distributed_c10d import _set_label
from torch_npu._torch_private.fsdp import (
    DefaultAllGather,
    DefaultReduceScatter,
    FSDPParamGroup,
    FSDPState,
    TrainingState,
    is_bw,
)
from torch_npu.distributed.fsdp._buffers import BufferPool, shared_pool


def install(state: FSDPState) -> None:
    """Replaces the all-gather and the reduce-scatter of a sharded module."""
    is_pooled = any(getattr(each, "_use_mem_cache", False) for each in state._modules)
    pool = shared_pool(state._device) if is_pooled else None
    module: Any = state._modules[0]
    for group in state._fsdp_param_groups:
        gather, scatter = _AllGather(group, pool), _ReduceScatter(group, pool)
        if len(state._fsdp_param_groups) == 1:
            module.set_custom_all_gather(gather)
            module.set_custom_reduce_scatter(scatter)
        else:  # The setters cannot tell apart the groups of a module with a mesh per parameter.
            group._all_gather_comm, group._reduce_scatter_comm = gather, scatter
        if group._is_hsdp:
            group._all_reduce_hook = scatter.end_label


def _label(group: FSDPParamGroup) -> str:
    # The root's name is empty, and no module has one before the first forward.
    name = group._module_fqn or type(group.modules[0]).__name__.removeprefix("FSDP")
    if group._training_state == TrainingState.FORWARD:
        return f"{name} in {'recomputation' if is_bw() else 'forward'}"
    if group._training_state == TrainingState.IDLE and not is_bw():
        return name  # The program called unshard().
    return f"{name} in backward"


@contextlib.contextmanager
def _labelled(group: FSDPParamGroup) -> Iterator[None]:
    outer = _set_label(_label(group))
    try:
        yield
    finally:
        _set_label(outer)


# FSDP2's own setters replace a default collective, and refuse to replace any other kind.
class _AllGather(DefaultAllGather):
    def __init__(self, group: FSDPParamGroup, pool: BufferPool | None) -> None:
        self._group = group
        self._pool = pool

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if self._pool is None:
            return super().allocate(size, dtype=dtype, device=device)
        return self._pool.take(size, dtype, device)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with _labelled(self._group):
            return super().__call__(*arguments, **keywords)


class _ReduceScatter(DefaultReduceScatter):
    def __init__(self, group: FSDPParamGroup, pool: BufferPool | None) -> None:
        self._group = group
        self._pool = pool
        self._outer_label: str | None = None

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        # The output becomes the gradient, which belongs to the program.
        if self._pool is None or self._is_on_own_stream():
            return super().allocate(size, dtype=dtype, device=device)
        return self._pool.take(size, dtype, device)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        group = self._group
        with _labelled(group):
            work = super().__call__(*arguments, **keywords)
        # HSDP's all-reduce comes next, and FSDP2 offers a hook after it but none before.
        if group.all_reduce_grads and group._all_reduce_hook == self.end_label:
            self._outer_label = _set_label(_label(group))
        return work

    def end_label(self, gradient: torch.Tensor) -> None:
        if self._outer_label is not None:
            _set_label(self._outer_label)
            self._outer_label = None

    def _is_on_own_stream(self) -> bool:
        group = self._group
        return bool(group.device_handle.current_stream() == group.comm_ctx.reduce_scatter_stream)
