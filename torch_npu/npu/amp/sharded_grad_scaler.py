"""Loss scaling for FSDP1, whose ranks each see part of the gradients."""

import functools

from torch.distributed.fsdp import sharded_grad_scaler


class ShardedGradScaler(sharded_grad_scaler.ShardedGradScaler):
    """PyTorch's, with the device filled in."""

    __init__ = functools.partialmethod(sharded_grad_scaler.ShardedGradScaler.__init__, "npu")
