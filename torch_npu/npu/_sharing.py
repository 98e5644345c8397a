"""Storages that cross to another process through `torch.multiprocessing`."""

from typing import Any

import torch

from torch_npu._C import _memory
from torch_npu.npu._runtime import init


def reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if storage.nbytes() == 0:
        return _empty_storage, (storage.device,)
    return _receive_storage, _memory.share_storage(storage)


def _empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.empty(0, device=device).untyped_storage()


def _receive_storage(place: bytes, key: bytes) -> torch.UntypedStorage:
    init()
    return _memory.receive_storage(place, key)
