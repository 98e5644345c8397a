"""Spares the all-gathers that a recomputed forward would waste.

Its backward follows at once, so resharding would only have the parameters gathered again, and a
forward prefetch would gather those of a module whose backward is over.
"""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._common_utils import collect_grad_tensors
from torch.distributed.fsdp._fully_shard._fsdp_common import is_bw
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


def install(module: nn.Module, state: FSDPState) -> None:
    """Puts hooks around FSDP2's own, which must be there already."""
    hooks = _Hooks(state)
    module.register_forward_pre_hook(hooks.before_unshard, prepend=True)
    module.register_forward_hook(hooks.before_reshard, prepend=True)
    # Checkpointing stops a recomputation early by raising.
    module.register_forward_hook(hooks.restore, always_call=True)


class _Hooks:
    def __init__(self, state: FSDPState) -> None:
        self._state = state
        self._awaits_backward = False
        self._is_repeat = False
        self._suspended = contextlib.ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_unshard(self, module: nn.Module, inputs: Any) -> None:
        # FSDP2 forgets a forward when the program gives it up with reset_iter_state().
        if not any(group._post_forward_indices for group in self._state._fsdp_param_groups):
            self._awaits_backward = False
        self._is_repeat = self._awaits_backward and module.training and torch.is_grad_enabled()
        if (self._is_repeat or is_bw()) and not getattr(module, "skip_custom_post_forward", False):
            self._suspend(self._state, "_states_to_forward_prefetch", [])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_reshard(self, module: nn.Module, inputs: Any, output: Any) -> None:
        differentiable = collect_grad_tensors(output) if torch.is_grad_enabled() else []
        for tensor in differentiable:
            tensor.register_hook(self._note_backward)
        if is_bw():
            return  # FSDP2 does not reshard here.
        if self._is_repeat and differentiable:
            for group in self._state._fsdp_param_groups:
                self._suspend(group, "post_forward_mesh_info", None)
        # A frozen module that no gradient passes through would wait for ever.
        is_frozen = torch.is_grad_enabled() and not differentiable
        self._awaits_backward = module.training and not is_frozen

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def restore(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._suspended.close()

    def _note_backward(self, gradient: torch.Tensor) -> None:
        self._awaits_backward = False

    def _suspend(self, owner: object, setting: str, value: object) -> None:
        self._suspended.callback(setattr, owner, setting, getattr(owner, setting))
        setattr(owner, setting, value)
