"""Where the checks report, and how they name the culprit."""

import logging
import os
import socket

import torch
import torch.distributed as dist

logger = logging.getLogger("torch_npu.silent_check")


def this_rank(device: torch.device) -> str:
    """Names this process and its device for a message."""
    rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", "0")
    return f"rank {rank} ({device} on {socket.gethostname()}, pid {os.getpid()})"
