"""The fused operators. Importing this package defines them in `torch.ops.npu`.

Nobody needs to: the first lookup of `torch_npu.npu_*` or `torch.ops.npu.npu_*` does.
"""

from torch_npu.ops import (  # noqa: F401
    _activations,
    _attention,
    _attention_kernels,
    _collective_kernels,
    _collective_matmul,
    _cross_entropy,
    _grouped_matmul,
    _matmul_backward,
    _moe,
    _norms,
    _rotary,
    _timeout,
)
