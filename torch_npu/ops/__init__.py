"""The fused operators. Importing this package defines them in `torch.ops.npu`.

Nobody needs to: the first lookup of `torch_npu.npu_*` or `torch.ops.npu.npu_*` does.
"""

# ruff: noqa: F401
from torch_npu.ops import (
    _activations,
    _cross_entropy,
    _moe,
    _norms,
    _rotary,
    _routing_map,
    _timeout,
)
from torch_npu.ops._attention import kernels, operators, varlen
from torch_npu.ops._matmul import backward, collective, collective_kernels, grouped
