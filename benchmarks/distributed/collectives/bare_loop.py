"""Ranks that read each other's buffers and do nothing else: what the machine itself allows."""

import ctypes
import functools
import itertools
import mmap
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.distributed.collectives.job import BUILD, CORES, OPERATIONS, fork_ranks, pin, serve
from torch_npu._local_job import Member
from torch_npu.cli._bench.process_group import GroupCommunicator

_LARGEST_BUFFER = 256 << 20


@functools.cache
def _library() -> ctypes.CDLL:
    BUILD.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-std=c++20", "-O3", "-march=native", "-shared", "-fPIC"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run([*command, source, "-o", BUILD / "bare_loop.so"], check=True, timeout=300)
    return ctypes.CDLL(str(BUILD / "bare_loop.so"))


class _Communicator(GroupCommunicator):
    """`memory` has a row for each rank with its two buffers, and then one for the barrier."""

    def __init__(self, member: Member, memory: torch.Tensor) -> None:
        super().__init__(member, torch.device("cpu"))
        self._memory = memory
        self._buffers = itertools.cycle(memory[self.rank])
        self._barrier = self.bind("barrier", memory, memory)

    def copy_in(self, values: torch.Tensor) -> torch.Tensor:
        buffer: torch.Tensor = next(self._buffers)
        return buffer[: values.nbytes].view(values.dtype).copy_(values)

    def bind(self, op: str, output: torch.Tensor, source: torch.Tensor) -> Callable[[], object]:
        stride = self._memory.stride(0)
        call = (ctypes.c_int64 * 10)(  # As in bare_loop.cpp.
            (*OPERATIONS, "barrier").index(op),
            self.rank,
            self._ranks,
            self._ranks > CORES,
            output.dtype == torch.bfloat16,
            max(output.nbytes, source.nbytes),
            stride,
            self._memory[-1].data_ptr(),
            *(each.data_ptr() - self.rank * stride for each in (output, source)),
        )
        return functools.partial(_library().run, call)

    def barrier(self) -> None:
        self._barrier()

    def synchronize(self) -> None:
        """Its calls leave nothing to wait for."""


def launch(ranks: int, address: str) -> None:
    """Runs ranks that are pinned to the cores in turn."""
    _library()
    shared = mmap.mmap(-1, (ranks + 1) * 2 * _LARGEST_BUFFER)
    memory = torch.frombuffer(shared, dtype=torch.uint8).view(-1, 2, _LARGEST_BUFFER)

    def work(member: Member) -> None:
        pin(member.rank)
        serve(_Communicator(member, memory), address)

    fork_ranks(work, ranks)
