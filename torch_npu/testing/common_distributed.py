"""For tests that derive from PyTorch's `MultiProcessTestCase`."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_npu import npu
from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import FileStore, HashStore
from torch_npu.testing.common_utils import skipIfUnsupportMultiNPU

__all__ = ["init_pg", "skipIfUnsupportMultiNPU", "with_comms"]


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "") -> None:
    """Joins the default group through a file, and for `hccl` selects the rank's device."""
    if "hccl" in backend:
        npu.set_device(rank)
    if not file_name and world_size > 1:
        raise ValueError("Ranks need a file_name to meet at." + dist_error(ErrCode.PARAM))
    store = FileStore(file_name, world_size) if file_name else HashStore()
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def with_comms(func: Callable[..., None]) -> Callable[..., None]:
    """Runs a test method inside an `hccl` group of its `world_size`, `rank` and `file_name`."""

    @functools.wraps(func)
    def in_group(self: Any, *arguments: Any, **options: Any) -> None:
        init_pg("hccl", self.world_size, self.rank, file_name=self.file_name)
        if not isinstance(getattr(type(self), "device_type", None), property):
            self.device_type = "npu"
        npu.manual_seed(0)
        func(self, *arguments, **options)
        dist.barrier()
        dist.destroy_process_group()

    return in_group
