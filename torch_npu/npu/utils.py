"""The current device and stream, and the other names that Ascend scripts import from here."""

import torch

from torch_npu import _C, _driver
from torch_npu._errors import ErrCode, pta_error
from torch_npu._torch_private import DeviceType
from torch_npu.npu import _runtime
from torch_npu.npu._debugging import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    get_sync_debug_mode,
    is_support_inf_nan,
    npu_check_overflow,
    set_op_timeout_ms,
    set_sync_debug_mode,
)
from torch_npu.npu._dump import finalize_dump, init_dump, set_dump
from torch_npu.npu._recovery import _get_uce_addr, check_uce_in_memory  # noqa: F401
from torch_npu.npu._runtime import Device, given_index, index_of
from torch_npu.npu._vendor import (
    _is_gte_cann_version,  # noqa: F401  (Ascend packages import it)
    current_blas_handle,
    get_cann_version,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
)
from torch_npu.npu.memory import erase_stream as _erase_stream  # noqa: F401
from torch_npu.npu.memory import ipc_collect
from torch_npu.npu.streams import Stream

__all__ = [
    "StreamContext",
    "check_uce_in_memory",
    "clear_npu_overflow_flag",
    "current_blas_handle",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "finalize_dump",
    "get_cann_version",
    "get_npu_overflow_flag",
    "get_sync_debug_mode",
    "init_dump",
    "ipc_collect",
    "is_bf16_supported",
    "is_support_inf_nan",
    "npu_check_overflow",
    "obfuscation_calculate",
    "obfuscation_finalize",
    "obfuscation_initialize",
    "set_device",
    "set_dump",
    "set_op_timeout_ms",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "stress_detect",
    "synchronize",
]

_DEVICE_TYPE = int(DeviceType.PrivateUse1.value)


def current_device() -> int:
    """The index of this thread's device."""
    return index_of(None)


def set_device(device: Device) -> None:
    """Selects this thread's device. A negative index has no effect."""
    index = given_index(device)
    if index >= 0:
        _C.select_device(index)


class device:
    """A context that selects a device. A negative index selects nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) else index_of(device)
        self._previous: list[int] = []

    def __enter__(self) -> None:
        if self.idx >= 0:
            self._previous.append(_C.exchange_device(given_index(self.idx)))

    def __exit__(self, *exception: object) -> None:
        if self.idx >= 0:
            _C.exchange_device(self._previous.pop())


class device_of(device):
    """A context that selects the device of a tensor or storage, if that is an NPU."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def _is_unused() -> bool:
    return not (_C.is_initialized() or _C.in_bad_fork())


def synchronize(device: Device = None) -> None:
    """Waits for all streams of a device."""
    # torch.profiler calls this in any program, also in one that has no device and wants none.
    if device is None and _driver.chosen().registers and _is_unused():
        return
    _C.synchronize(given_index(device))


def current_stream(device: Device = None) -> Stream:
    """The stream that this thread's work on a device goes to."""
    stream_id, index = _C.current_stream(given_index(device))
    return Stream(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)


def default_stream(device: Device = None) -> Stream:
    """The stream that a device's work goes to until another is selected."""
    return Stream(stream_id=0, device_index=index_of(device), device_type=_DEVICE_TYPE)


def _switch_to(stream: torch.Stream) -> tuple[int, tuple[int, int]]:
    if not isinstance(stream, torch.Stream) or stream.device_type != _DEVICE_TYPE:
        raise TypeError(f"Expected an NPU stream, but got {stream!r}." + pta_error(ErrCode.TYPE))
    previous_stream = _C.exchange_stream(stream.stream_id, stream.device_index)
    return _C.exchange_device(stream.device_index), previous_stream


def set_stream(stream: torch.Stream | None) -> None:
    """Selects a stream and its device. None has no effect."""
    if stream is not None:
        _switch_to(stream)


class StreamContext:
    """A context that selects a stream and its device. None selects nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._previous: list[tuple[int, tuple[int, int]]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append(_switch_to(self.stream))

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            index, stream = self._previous.pop()
            _C.exchange_stream(*stream)
            _C.exchange_device(index)


def stream(stream: torch.Stream | None) -> StreamContext:
    """A context that selects `stream` and its device. None selects nothing."""
    return StreamContext(stream)


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the device computes in bfloat16, which is always so."""
    return True


def stress_detect(detect_type: str = "aic") -> int:
    """Tests the current device ("aic"), or on all ranks the links inside each node ("hccs").

    Returns 0 if the test passed, 1 if it could not run or finish, and 2 if hardware is faulty. A
    warning gives the reason.
    """
    return _runtime.run_stress_detect(detect_type)
