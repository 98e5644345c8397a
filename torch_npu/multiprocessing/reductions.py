"""`torch.multiprocessing.reductions` for NPU tensors, whose messages have the form of CUDA's."""

import functools
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from torch_npu._torch_private import _set_conj, _set_neg
from torch_npu.multiprocessing import _storages
from torch_npu.npu._runtime import Device

__all__ = ["rebuild_npu_tensor", "reduce_tensor"]

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

_torch_reduce_tensor = reductions.reduce_tensor


def reduce_tensor(tensor: torch.Tensor) -> _Reduced:
    """A function, and the arguments with which it gives another process the same memory."""
    rebuild, arguments = _torch_reduce_tensor(tensor)
    if tensor.device.type != "npu" or rebuild is not reductions.rebuild_tensor:
        return rebuild, arguments
    device, handle, size, offset, *counter_and_event = _storages.share(tensor.untyped_storage())
    rebuild = rebuild_npu_tensor
    if tensor.is_conj() or tensor.is_neg():
        rebuild = functools.partial(_rebuild_lazy_view, tensor.is_conj(), tensor.is_neg())
    return rebuild, (
        type(tensor),
        tensor.size(),
        tensor.stride(),
        tensor.storage_offset(),
        torch.TypedStorage,
        tensor.dtype,
        device,
        handle,
        size,
        offset,
        tensor.requires_grad,
        *counter_and_event,
    )


def rebuild_npu_tensor(
    tensor_cls: type[torch.Tensor],
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: Device,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: bytes,
    ref_counter_offset: int,
    event_handle: None,
    event_sync_required: bool,
) -> torch.Tensor:
    """The tensor that `reduce_tensor` has described, on the sender's memory.

    `storage_device` is this process's index of the sender's card.
    """
    storage = _storages.receive(
        storage_device,
        storage_handle,
        storage_size_bytes,
        storage_offset_bytes,
        ref_counter_handle,
        ref_counter_offset,
        event_handle,
        event_sync_required,
    )
    tensor: torch.Tensor = reductions.rebuild_tensor(
        tensor_cls,
        torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True),
        (tensor_offset, tensor_size, tensor_stride, requires_grad),
    )
    return tensor


def _rebuild_lazy_view(is_conj: bool, is_neg: bool, *arguments: Any) -> torch.Tensor:
    """CUDA's arguments have no place for these two bits."""
    tensor = rebuild_npu_tensor(*arguments)
    _set_conj(tensor, is_conj)
    _set_neg(tensor, is_neg)
    return tensor


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)
    return _storages.receive, _storages.share(storage)


def _redirect(tensor: torch.Tensor) -> _Reduced:
    # It runs with the globals of PyTorch's module.
    from torch_npu.multiprocessing.reductions import reduce_tensor

    return reduce_tensor(tensor)


def _register() -> None:
    global _torch_reduce_tensor
    _storages.add_methods()
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    # PyTorch's function has no hook, and its result pickles as a copy of an NPU tensor. Changing
    # its code, and not its name, also reaches those who have imported or registered it already.
    theirs = _torch_reduce_tensor
    _torch_reduce_tensor = types.FunctionType(theirs.__code__, theirs.__globals__)
    theirs.__code__ = _redirect.__code__
