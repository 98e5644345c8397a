"""Autocast regions, and autograd functions inside them."""

from collections.abc import Callable
from typing import Any

import torch


class autocast(torch.autocast):
    """The same as `torch.autocast("npu", ...)`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None
) -> Any:
    """Decorates an autograd function's `forward`. `torch.amp.custom_fwd` for `npu`."""
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """Decorates an autograd function's `backward`, to run under its forward's autocast state."""
    return torch.amp.custom_bwd(bwd, device_type="npu")
