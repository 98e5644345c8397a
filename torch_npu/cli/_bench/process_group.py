"""A ``torch.distributed`` backend as the library under test."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from torch_npu._C._distributed_c10d import _with_job_secret
from torch_npu._local_job import Member
from torch_npu.cli._bench.cases import ROOT

DEVICE_TYPES = {"hccl": "npu", "gloo": "cpu"}


class GroupCommunicator:
    """The default process group, as a ``Communicator``."""

    def __init__(self, member: Member, device: torch.device) -> None:
        self.rank = member.rank
        self._ranks = member.ranks
        self._store = _with_job_secret(member.store)
        self._device = device
        self._exchanges = itertools.count()

    def copy_in(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, copy=True)

    def bind(self, op: str, output: torch.Tensor, source: torch.Tensor) -> Callable[[], object]:
        calls: dict[str, Callable[[], object]] = {
            "all_reduce": partial(dist.all_reduce, output),
            "all_gather": partial(dist.all_gather_single, output, source),
            "reduce_scatter": partial(dist.reduce_scatter_single, output, source),
            "all_to_all": partial(dist.all_to_all_single, output, source),
            "broadcast": partial(dist.broadcast, output, ROOT),
        }
        return calls[op]

    def barrier(self) -> None:
        dist.barrier()

    def synchronize(self) -> None:
        torch.get_device_module(self._device.type).synchronize()

    def share(self, value: float) -> list[float]:
        # Through the store: a backend that corrupts data must not carry its own verdict.
        exchange = next(self._exchanges)
        keys = [f"torch_npu_bench/{exchange}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self.rank], repr(value))
        return [float(text) for text in self._store.multi_get(keys)]


@contextmanager
def process_group(backend: str, member: Member, timeout: timedelta) -> Iterator[GroupCommunicator]:
    """Create the default process group on ``backend``, and destroy it after a clean run."""
    device_id = None
    if DEVICE_TYPES[backend] == "npu":
        device_id = torch.device("npu", int(os.environ["LOCAL_RANK"]))
        torch.get_device_module("npu").set_device(device_id)
    dist.init_process_group(
        backend,
        store=member.store,
        rank=member.rank,
        world_size=member.ranks,
        timeout=timeout,
        device_id=device_id,
    )
    comm = GroupCommunicator(member, device_id or torch.device("cpu"))
    yield comm
    # Rank 0 may be the store's host, so it stays until the others have read their last value.
    comm.barrier()
    comm.synchronize()
    dist.destroy_process_group()
