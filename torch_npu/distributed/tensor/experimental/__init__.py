"""Context parallelism. Importing this module also makes PyTorch's own work on `npu`."""

from torch_npu.distributed.tensor.experimental._context_parallel import context_parallel

__all__ = ["context_parallel"]
