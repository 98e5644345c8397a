"""The pool behind `_use_mem_cache`."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch

from torch_npu._torch_private import _storage_Use_Count


class BufferPool:
    """Hands out memory again once no tensor refers to it, and never gives any back.

    Like the caching allocator, it reuses a buffer only on the stream that asked for it. FSDP2
    relies on just that: it makes that stream wait for a buffer's readers before letting go of it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Backward runs on autograd's threads.
        self._buffers: dict[object, list[torch.UntypedStorage]] = defaultdict(list)

    def take(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """An uninitialised tensor for the current stream."""
        count = math.prod(size)
        wanted = count * dtype.itemsize
        stream = torch.get_device_module(device).current_stream(device)
        with self._lock:
            buffers = self._buffers[stream]
            index = _best_free(buffers, wanted)
            if index is None:
                index = len(buffers)
                buffers.append(_allocate(wanted, device))
            elif buffers[index].nbytes() < wanted:
                del buffers[index]  # First, so that the old and the new need not both fit.
                buffers.insert(index, _allocate(wanted, device))
            # Views of one lasting tensor would share its version counter and its inference mode.
            flat = torch.empty(0, dtype=dtype, device=device)
            return flat.set_(buffers[index], 0, (count,), (1,)).view(size)


def _allocate(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _best_free(buffers: list[torch.UntypedStorage], wanted: int) -> int | None:
    """The smallest free buffer that is large enough, or else the largest, which has to grow."""
    sizes = {
        index: buffer.nbytes()
        for index, buffer in enumerate(buffers)
        if _storage_Use_Count(buffer._cdata) == 1
    }
    return min(sizes, key=lambda i: (sizes[i] < wanted, abs(sizes[i] - wanted)), default=None)


_pools: weakref.WeakValueDictionary[torch.device, BufferPool] = weakref.WeakValueDictionary()


def shared_pool(device: torch.device) -> BufferPool:
    """The device's pool, which lives as long as a module uses it."""
    return _pools.setdefault(device, BufferPool())
