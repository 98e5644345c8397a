"""Counting devices, starting the runtime, and reading a `device` argument."""

import operator
from collections.abc import Callable
from typing import Protocol, SupportsIndex, TypeAlias, runtime_checkable

import torch

from torch_npu import _C, _driver
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu import _sanitized_saving


@runtime_checkable
class _DeviceContext(Protocol):
    idx: int


Device: TypeAlias = torch.device | str | SupportsIndex | _DeviceContext | None

device_types = {"npu"}  # transfer_to_npu adds "cuda".

# torch_npu.health, which lies above this package, sets these on import.
start_corruption_checks: Callable[[], None]
run_stress_detect: Callable[[str], int]


def device_count() -> int:
    """The number of visible devices. Opens nothing, so it is safe before a fork."""
    if not _driver.chosen().registers:
        return 0
    try:
        count, problem = _C.inventory()
    except RuntimeError as error:  # A malformed setting. PyTorch also asks for CPU work.
        count, problem = 0, str(error)
    if problem:
        warn(problem, stacklevel=1)  # From one place, so that it shows once.
    return count


def is_available() -> bool:
    """Whether any device is visible. Opens nothing, so it is safe before a fork."""
    return device_count() > 0


def init() -> None:
    """Starts the runtime. The first use of a device does it otherwise."""
    _driver.driver_name()
    start_corruption_checks()  # noqa: F821
    _C.initialize()
    if _C.is_sanitizing():
        _sanitized_saving.install()
    if _C.saturates():
        from torch_npu.npu import _scaler_guard

        _scaler_guard.refuse_other_scalers()


def _lazy_call(callable: Callable[[], object], **options: object) -> None:
    """Calls it now. CUDA's waits for the runtime to start, which seeding here does not need."""
    callable()


def is_initialized() -> bool:
    """Whether this process has started the runtime."""
    return _driver.chosen().registers and _C.is_initialized()


def given_index(device: Device) -> int:
    """The index that an argument names, unchecked. -1 stands for the current device."""
    if _driver.chosen().name is None:
        _driver.driver_name()
    if device is None:
        return -1
    if isinstance(device, int):
        return _clamped(device)
    if isinstance(device, str):
        kind, _, number = device.partition(":")
        if kind in device_types and number.isdecimal():
            return _clamped(int(number))  # torch.device keeps 8 bits, so npu:256 would be npu:0.
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type not in device_types:
            raise ValueError(
                f"Expected an npu device, but got {device}." + pta_error(ErrCode.VALUE)
            )
        return -1 if device.index is None else device.index
    if isinstance(device, _DeviceContext):
        return _clamped(device.idx)
    if isinstance(device, SupportsIndex):
        return _clamped(operator.index(device))
    raise TypeError(
        f"Expected an index, a string or a torch.device, but got {device!r}."
        + pta_error(ErrCode.TYPE)
    )


def _clamped(index: int) -> int:
    """Fits the extension's integers, so that it can say what is wrong with the index."""
    return index if abs(index) < 2**63 else 2**63 - 1 if index > 0 else -(2**63)


def index_of(device: Device) -> int:
    """The index of an existing device."""
    return _C.checked_index(given_index(device))
