"""Aids for finding stalls and overflow."""

import functools
import math
import operator

import torch

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu._runtime import index_of, init

_SYNC_DEBUG_MODES = ("default", "warn", "error")


@functools.cache
def _warn_of_prototype() -> None:
    warn("Sync debug mode is a prototype, and does not detect every synchronization.", stacklevel=3)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Whether waiting for a stream is allowed (0, "default"), warns (1) or raises (2, "error")."""
    problem = f"{debug_mode!r} is no sync debug mode. Use 0, 1, 2, 'default', 'warn' or 'error'."
    if isinstance(debug_mode, str) and debug_mode.strip().lower() in _SYNC_DEBUG_MODES:
        debug_mode = _SYNC_DEBUG_MODES.index(debug_mode.strip().lower())
    if not isinstance(debug_mode, int):
        raise RuntimeError(problem + pta_error(ErrCode.PARAM))
    if debug_mode not in range(len(_SYNC_DEBUG_MODES)):
        raise RuntimeError(problem + pta_error(ErrCode.VALUE))
    _warn_of_prototype()
    _C.set_sync_debug_mode(debug_mode)


def get_sync_debug_mode() -> int:
    """What `set_sync_debug_mode` has set, as 0, 1 or 2."""
    return _C.sync_debug_mode()


def cpu_fallback_counts() -> dict[str, int]:
    """How often each operator has run on the CPU in this process, for want of a kernel on a card.

    On the host driver, strict mode counts the calls that would have.
    """
    return _C.cpu_fallback_counts()


def set_op_timeout_ms(timeout: int) -> None:
    """Makes an operator fail if it runs for longer. 0 lifts the limit."""
    if not hasattr(timeout, "__index__"):
        raise TypeError(
            f"The timeout must be a whole number, but got {timeout!r}." + pta_error(ErrCode.TYPE)
        )
    if not 0 <= timeout < 2**32:
        raise ValueError(
            f"The timeout must be from 0 to {2**32 - 1} ms, but got {timeout}."
            + pta_error(ErrCode.VALUE)
        )
    init()
    _C.set_operator_timeout(operator.index(timeout))


def is_support_inf_nan() -> bool:
    """Whether overflow gives infinity. If not, it saturates and sets the device's flag."""
    init()
    return not _C.saturates()


def get_npu_overflow_flag() -> bool:
    """Waits for the device, and tells whether it has overflowed. Only where overflow saturates."""
    if is_support_inf_nan():
        raise NotImplementedError(
            "Overflow gives infinity on this device, so there is no flag to read. Use "
            "torch_npu.npu.utils.npu_check_overflow(grad)." + pta_error(ErrCode.NOT_SUPPORT)
        )
    _C.synchronize(index_of(None))
    return _C.has_overflowed()


def clear_npu_overflow_flag() -> None:
    """Waits for the device, and clears its overflow flag. Warns if it has none."""
    if is_support_inf_nan():
        warn("Overflow gives infinity on this device, so there is no flag to clear.")
    else:
        _C.synchronize(index_of(None))  # Or queued work could set it again.
        _C.clear_overflow()


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether `grad` holds an infinity or a NaN. Where overflow saturates, takes the flag."""
    if not is_support_inf_nan():
        has_overflowed = get_npu_overflow_flag()
        clear_npu_overflow_flag()
        return has_overflowed
    if isinstance(grad, torch.Tensor):
        grad = grad.detach().float().sum().item()
    if not isinstance(grad, float):
        raise RuntimeError(
            f"Expected a tensor or a float, but got {grad!r}." + pta_error(ErrCode.TYPE)
        )
    return not math.isfinite(grad)
