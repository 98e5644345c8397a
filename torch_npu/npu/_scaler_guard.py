"""Keeps loss scalers that cannot see overflow off the device."""

import functools

import torch

from torch_npu._errors import ErrCode, pta_error


@functools.cache
def refuse_other_scalers() -> None:
    """For when overflow saturates: PyTorch's scalers would then never skip a step."""
    start = torch.amp.GradScaler._lazy_init_scale_growth_tracker

    def checked_start(self: torch.amp.GradScaler, dev: torch.device) -> None:
        if dev.type == "npu" and not getattr(self, "_reads_overflow_flag", False):
            raise RuntimeError(
                f"PyTorch's {type(self).__name__} cannot find overflow, which saturates under "
                "INF_NAN_MODE_FORCE_DISABLE=1. Use torch.npu.amp.GradScaler, or the "
                "ShardedGradScaler of torch_npu.npu.amp.sharded_grad_scaler."
                + pta_error(ErrCode.NOT_SUPPORT)
            )
        start(self, dev)

    torch.amp.GradScaler._lazy_init_scale_growth_tracker = checked_start  # type: ignore[method-assign]
