"""Helpers for testing code that uses `npu` and `hccl`."""

from torch_npu.testing._ranks import Rank, run_ranks

__all__ = ["Rank", "run_ranks"]
