"""Private pools, pluggable allocators, and memory for other libraries."""

import contextlib
import ctypes
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu import _C
from torch_npu._C import _memory
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu._runtime import Device, given_index, index_of
from torch_npu.npu.memory._history import memory_snapshot
from torch_npu.npu.streams import ExternalStream


class NPUPluggableAllocator:
    """Two C functions of a shared library, which supply device memory.

    They are `void* alloc(size_t size, int device, void* stream)`, which gives null when memory is
    short, and `void free(void* ptr, size_t size, int device, void* stream)`.
    """

    def __init__(
        self, path_to_so_file: str | os.PathLike[str], alloc_fn_name: str, free_fn_name: str
    ) -> None:
        path = os.fspath(path_to_so_file)
        try:
            # The loader would not look for a bare name in the current folder. Nothing unloads it.
            library = ctypes.CDLL(os.path.abspath(path) if os.path.isfile(path) else path)
        except OSError as error:
            raise OSError(
                f"Could not load the allocator: {error}" + pta_error(ErrCode.NOT_FOUND)
            ) from None

        def address_of(name: str) -> int:
            try:
                return ctypes.cast(library[name], ctypes.c_void_p).value or 0
            except AttributeError:
                raise AttributeError(
                    f'{path} has no function {name!r}. In C++, declare it extern "C".'
                    + pta_error(ErrCode.NOT_FOUND)
                ) from None

        self._functions = address_of(alloc_fn_name), address_of(free_fn_name)

    def allocator(self) -> "NPUPluggableAllocator":
        """For scripts that write `MemPool(pluggable.allocator())`."""
        return self


def _functions_of(allocator: NPUPluggableAllocator) -> tuple[int, int]:
    if not isinstance(allocator, NPUPluggableAllocator):
        raise TypeError(
            f"Expected an NPUPluggableAllocator, but got {allocator!r}." + pta_error(ErrCode.TYPE)
        )
    return allocator._functions


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    """Sends every allocation to `allocator`, with no cache. Only before the first tensor."""
    _memory.replace_source(_functions_of(allocator))


class MemPool:
    """Cached memory that serves only allocations made under `use_mem_pool`.

    It comes from `allocator` if one is given, and stays reserved while the pool exists. With
    `use_on_oom`, ordinary allocations may borrow it rather than run out. With `no_split`, a
    segment holds one tensor at a time.
    """

    def __init__(
        self,
        allocator: NPUPluggableAllocator | None = None,
        use_on_oom: bool = False,
        no_split: bool = False,
    ) -> None:
        functions = None if allocator is None else _functions_of(allocator)
        self._pool = _memory.Pool(functions, bool(use_on_oom), bool(no_split))
        self.allocator = allocator

    @property
    def id(self) -> tuple[int, int]:
        """What snapshots and graphs know this pool by."""
        return self._pool.id()

    def use_count(self) -> int:
        """One for this object, and one for each `use_mem_pool` block that is running."""
        return self._pool.use_count()

    def snapshot(self) -> list[dict[str, Any]]:
        """This pool's segments, as `memory_snapshot` describes them."""
        return memory_snapshot(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    """Serves this thread's allocations on one device from `pool`."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"Expected a MemPool, but got {pool!r}." + pta_error(ErrCode.TYPE))
    route = pool._pool.route_this_thread(given_index(device))
    try:
        yield
    finally:
        _memory.end_routing(route)


_raw_allocations: dict[int, torch.UntypedStorage] = {}


def _check_stream(stream: torch.Stream, device: Device) -> None:
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError(f"Expected an NPU stream, but got {stream!r}." + pta_error(ErrCode.TYPE))
    if given_index(device) != -1 and stream.device_index != (index := index_of(device)):
        raise ValueError(
            f"The stream is of {stream.device}, not of npu:{index}." + pta_error(ErrCode.VALUE)
        )


def caching_allocator_alloc(
    size: int, device: Device = None, stream: torch.Stream | int | None = None
) -> int:
    """The address of `size` bytes, which stay allocated until `caching_allocator_delete`.

    `stream` is the stream that will use them, or its `npu_stream`.
    """
    if operator.index(size) < 0:
        raise ValueError(f"Cannot allocate {size} bytes." + pta_error(ErrCode.VALUE))
    if isinstance(stream, int):
        stream = ExternalStream(stream, device)
    with contextlib.ExitStack() as undo:
        if stream is not None:
            _check_stream(stream, device)
            device = stream.device_index
            previous = _C.exchange_stream(stream.stream_id, device)
            undo.callback(_C.exchange_stream, *previous)
        target = torch.device("npu", index_of(device))
        storage = torch.empty(size, dtype=torch.uint8, device=target).untyped_storage()
    if size > 0:
        _raw_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    """Frees memory that `caching_allocator_alloc` has given."""
    if mem_ptr != 0 and _raw_allocations.pop(mem_ptr, None) is None:
        raise ValueError(
            f"{mem_ptr!r} is no address from caching_allocator_alloc, or was deleted before."
            + pta_error(ErrCode.PTR)
        )
