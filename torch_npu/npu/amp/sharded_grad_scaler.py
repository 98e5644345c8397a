"""Loss scaling for FSDP1, whose ranks each see part of the gradients."""

from typing import Any

from torch.distributed.fsdp import sharded_grad_scaler

from torch_npu.npu.amp.grad_scaler import OverflowFlagScaler


class ShardedGradScaler(OverflowFlagScaler, sharded_grad_scaler.ShardedGradScaler):
    """PyTorch's, with the device filled in, and right where overflow saturates."""

    def __init__(self, *arguments: Any, device: str = "npu", **options: Any) -> None:
        super().__init__(device, *arguments, **options)
