"""Loss scaling for float16."""

import torch
import torch.distributed as dist

from torch_npu.npu._debugging import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    is_support_inf_nan,
)


class OverflowFlagScaler(torch.amp.GradScaler):
    """Where overflow saturates, finds it by the device's flag."""

    _reads_overflow_flag = True  # For `_scaler_guard`.

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Adapts the scale, and clears the flag for the next step."""
        super().update(new_scale)
        if self._enabled and not is_support_inf_nan():
            clear_npu_overflow_flag()

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool = True,
    ) -> dict[torch.device, torch.Tensor]:
        if not is_support_inf_nan():
            # Saturated gradients look finite, also to the ranks that they were averaged with.
            found_inf.fill_(get_npu_overflow_flag())
            if dist.is_initialized():
                dist.all_reduce(found_inf)
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)


class GradScaler(OverflowFlagScaler):
    """`torch.amp.GradScaler("npu", ...)`. With `dynamic=False` the scale does not adapt."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Ends a step. Sets the scale to `new_scale`, or adapts it if the scaler is dynamic."""
        if new_scale is None and not self._dynamic and self._enabled:
            new_scale = self._scale
        super().update(new_scale)
