"""Teaches DTensor the fused operators. This is imported whenever `torch.distributed.tensor` is."""

from torch_npu.distributed.dtensor import (  # noqa: F401
    _aten,
    _attention,
    _collective_matmul,
    _operators,
    _random,
    _sdpa,
)
