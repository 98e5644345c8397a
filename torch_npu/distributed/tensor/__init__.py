"""Counterparts of `torch.distributed.tensor`, under the names that Ascend scripts use."""

from torch_npu.distributed.tensor import experimental

__all__ = ["experimental"]
