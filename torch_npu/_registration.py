"""Hands the device, its module and the `hccl` backend to PyTorch."""

import importlib
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils import backend_registration

from torch_npu import _C, _driver, _on_demand, npu
from torch_npu.distributed.hccl import _backend


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """How `torch.multiprocessing` sends a storage. PyTorch knows only its own devices."""
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)
    from torch_npu.npu import _sharing

    return _sharing.reduce_storage(storage)


def register() -> None:
    choice = _driver.chosen()
    if not choice.registers:
        return
    if choice.name == "host":
        _C.install_host_driver(choice.notice)
    elif choice.name == "cann":
        _C.install_cann_driver(choice.problem)
    else:
        _C.install_without_driver(choice.problem)
    backend_registration.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.version.cann = _C.component_version("CANN") or None  # type: ignore[attr-defined]
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    _backend.register()
    _on_demand.install()


def transfer_if_asked() -> None:
    try:
        is_asked = _C.flag("TORCH_TRANSFER_TO_NPU")
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    if is_asked:
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
