"""Hands the device, its module and the `hccl` backend to PyTorch."""

import importlib

import torch
from torch.utils import backend_registration

import torch_npu_watchdog
from torch_npu import _C, _driver, _on_demand, npu
from torch_npu._torch_private import _storage_Use_Count
from torch_npu.distributed.hccl import _backend
from torch_npu.multiprocessing import reductions
from torch_npu.npu import _capture_guards, _dlpack


def register() -> None:
    """Makes `npu` and `hccl` known to PyTorch, unless another device should have the way."""
    torch_npu_watchdog._install()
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
    _C._storage_Use_Count = _storage_Use_Count  # type: ignore[attr-defined]  # TRL calls it.
    reductions._register()
    _dlpack.install()
    _capture_guards.guard_accelerator_graphs()
    _backend.register()
    _on_demand.install()


def transfer_if_asked() -> None:
    """Imports `transfer_to_npu` if TORCH_TRANSFER_TO_NPU is set."""
    try:
        is_asked = _C.flag("TORCH_TRANSFER_TO_NPU")
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    if is_asked:
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
