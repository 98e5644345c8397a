"""Distributed checkpoints that survive a kill: in a folder, and in the nodes' memory."""

from torch_npu.distributed._checkpoint.folder import CheckpointFolder
from torch_npu.distributed._checkpoint.memory import MemoryCheckpoint

__all__ = ["CheckpointFolder", "MemoryCheckpoint"]
