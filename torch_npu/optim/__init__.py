"""Optimisers under the names that Ascend scripts use."""

from torch_npu.optim._adamw import NpuFusedAdamW

__all__ = ["NpuFusedAdamW"]
