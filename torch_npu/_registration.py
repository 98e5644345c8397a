"""Hands the device, its module and the `hccl` backend to PyTorch."""

import torch
from torch.utils import backend_registration

from torch_npu import _C, _driver, npu
from torch_npu.distributed.hccl import _backend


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
    _backend.register()
