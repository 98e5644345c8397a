"""What `hccl` offers beyond `torch.distributed`."""

from torch_npu.distributed.hccl._backend import is_hccl_available
from torch_npu.distributed.hccl._collectives import (
    _make_hccl_premul_sum,  # noqa: F401  (Ascend scripts use it under this name)
    all_gather_into_tensor_uneven,
    reduce_scatter_tensor_uneven,
)

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven"]
