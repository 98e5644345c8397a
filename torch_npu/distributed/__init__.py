"""What `hccl` offers beyond `torch.distributed`."""

import importlib
from typing import Any

from torch_npu.distributed.hccl._backend import is_hccl_available
from torch_npu.distributed.hccl._collectives import (
    _make_hccl_premul_sum,  # noqa: F401  (Ascend scripts use it under this name)
    all_gather_into_tensor_uneven,
    reduce_scatter_tensor_uneven,
)
from torch_npu.distributed.hccl._recovery import reinit_process_group

__all__ = [
    "ParallelStore",
    "all_gather_into_tensor_uneven",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
    "reinit_process_group",
]

# Each takes far longer to import than this whole package may.
_LAZY_MODULES = ("checkpoint", "fsdp", "recovery", "tensor")


def __getattr__(name: str) -> Any:
    if name == "ParallelStore":
        return importlib.import_module(f"{__name__}._parallel_store").ParallelStore
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
