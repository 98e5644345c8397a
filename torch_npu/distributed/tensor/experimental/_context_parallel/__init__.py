"""PyTorch's `context_parallel`, where Ascend scripts look for it."""

from torch.distributed.tensor.experimental import context_parallel

__all__ = ["context_parallel"]
