"""Context parallelism, under the name that Ascend scripts use."""

from torch_npu.distributed.tensor.experimental._context_parallel import context_parallel

__all__ = ["context_parallel"]
