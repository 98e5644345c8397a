"""Keeps optimizers and autograd from spoiling a graph while it is captured.

Every `import torch` loads this, and only a program that captures loads `graphs`.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_npu._errors import ErrCode, graph_error
from torch_npu._torch_private import _override_stale_capture_stream
from torch_npu.npu.streams import is_current_stream_capturing


def _refuse_host_step_counts(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """PyTorch makes this check for its own devices only."""
    if not is_current_stream_capturing():
        return
    for group in optimizer.param_groups:
        if not group.get("capturable", not group.get("lr_decay")):
            remedy = "capturable=True" if "capturable" in group else "lr_decay=0"
            raise RuntimeError(
                f"{type(optimizer).__name__} counts its steps on the host, so a replay would "
                f"repeat the captured one. Create it with {remedy}." + graph_error(ErrCode.PARAM)
            )


def guard_capture(undo: contextlib.ExitStack) -> None:
    """Sets the guards, until `undo` is closed."""
    undo.enter_context(register_optimizer_step_pre_hook(_refuse_host_step_counts))
    # DDP, or a loss that is still alive, keeps nodes that remember the stream of the warm-up.
    if not _override_stale_capture_stream():
        torch.autograd.graph.set_override_stale_capture_stream(True)
        undo.callback(torch.autograd.graph.set_override_stale_capture_stream, False)


def guard_accelerator_graphs() -> None:
    """Gives `torch.accelerator.Graph` the guards of `NPUGraph`, for which it has no hook."""
    generic: Any = torch.accelerator.Graph
    begin = generic.capture_begin

    @functools.wraps(begin)
    def capture_begin(self: Any) -> None:
        begin(self)
        undo = contextlib.ExitStack()
        self._drop_npu_guards = weakref.finalize(self, undo.close)
        guard_capture(undo)

    def ending(method: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(method)
        def end(self: Any) -> None:
            if hasattr(self, "_drop_npu_guards"):
                self._drop_npu_guards()
            method(self)

        return end

    generic.capture_begin = capture_begin
    generic.capture_end, generic.reset = ending(generic.capture_end), ending(generic.reset)
