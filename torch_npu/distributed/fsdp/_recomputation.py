"""Keeps a recomputed forward from prefetching the parameters of a module whose backward is over."""

from typing import Any

import torch
from torch import nn

from torch_npu._torch_private.fsdp import FSDPState, is_bw


def install(module: nn.Module, state: FSDPState) -> None:
    """Puts hooks around FSDP2's own, which must be there already."""
    hooks = _PrefetchHooks(state)
    module.register_forward_pre_hook(hooks.suspend, prepend=True)
    # Checkpointing stops a recomputation early by raising.
    module.register_forward_hook(hooks.restore, always_call=True)


class _PrefetchHooks:
    def __init__(self, state: FSDPState) -> None:
        self._state = state
        self._suspended: list[FSDPState] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def suspend(self, module: nn.Module, inputs: Any) -> None:
        prefetched = self._state._states_to_forward_prefetch
        if prefetched and is_bw() and not getattr(module, "skip_custom_post_forward", False):
            self._suspended, self._state._states_to_forward_prefetch = prefetched, []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def restore(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._suspended:
            self._state._states_to_forward_prefetch, self._suspended = self._suspended, []
