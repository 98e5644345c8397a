"""The methods that share a storage, with the arguments of their CUDA counterparts."""

from typing import Any

import torch

from torch_npu._C import _memory
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu._runtime import Device, index_of, init


def share(storage: torch.UntypedStorage | torch.TypedStorage) -> tuple[Any, ...]:
    """The arguments of `receive`, for one receiver."""
    if isinstance(storage, torch.TypedStorage):
        storage = storage._untyped_storage
    if storage.device.type != "npu":
        raise RuntimeError(
            f"_share_npu_ needs an NPU storage, but got one on {storage.device}."
            + pta_error(ErrCode.PARAM)
        )
    if storage.nbytes() == 0:
        return storage.device.index, None, 0, 0, None, 0, None, False
    # Sharing waits for the queued work, so the receiver needs no event.
    return *_memory.share_storage(storage), None, False


def receive(
    device: Device,
    handle: bytes | None,
    size_bytes: int,
    offset_bytes: int,
    ref_counter_handle: bytes,
    ref_counter_offset: int,
    event_handle: None,
    event_sync_required: bool,
) -> torch.UntypedStorage:
    """The sender's memory. `device` is this process's index of the sender's card."""
    init()
    index = index_of(device)
    if handle is None:
        return torch.empty(0, device=torch.device("npu", index)).untyped_storage()
    return _memory.receive_storage(
        index, handle, size_bytes, offset_bytes, ref_counter_handle, ref_counter_offset
    )


def release_ipc_counter(
    ref_counter_handle: bytes | None, ref_counter_offset: int, *, device: Device = None
) -> None:
    """In place of `receive`, so that the sender need not keep the memory for this message."""
    if ref_counter_handle is not None:
        _memory.decline_storage(ref_counter_handle, ref_counter_offset)


def add_methods() -> None:
    """Adds them to PyTorch's storage classes."""
    methods = {
        "_share_npu_": share,
        "_new_shared_npu": staticmethod(receive),
        "_release_ipc_counter_npu": staticmethod(release_ipc_counter),
    }
    for name, method in methods.items():
        setattr(torch.UntypedStorage, name, method)
        setattr(torch.TypedStorage, name, method)
