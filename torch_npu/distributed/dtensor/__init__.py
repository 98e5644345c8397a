"""Teaches DTensor the fused operators. This is imported whenever `torch.distributed.tensor` is."""

import importlib
import sys

from torch_npu import _on_demand
from torch_npu.distributed.dtensor import (  # noqa: F401
    _aten,
    _attention,
    _collective_matmul,
    _operators,
    _random,
    _sdpa,
)

# Context parallelism is slow to import, so our part waits for a program to do that.
_EXPERIMENTAL = "torch.distributed.tensor.experimental"
_on_demand._EXTENSIONS[_EXPERIMENTAL] = f"{__name__}._context_parallel"
if _EXPERIMENTAL in sys.modules:
    importlib.import_module(_on_demand._EXTENSIONS[_EXPERIMENTAL])
