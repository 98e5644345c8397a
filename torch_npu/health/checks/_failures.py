"""What an exception in a check says about the hardware."""

from dataclasses import dataclass

import torch.distributed as dist

from torch_npu import npu


@dataclass
class Failure:
    """A step that gave no result, and why."""

    status: str
    """`error` if the device is to blame, `broken` if a transfer failed, `hung`, or `not_run`."""
    reason: str


def explain(error: Exception) -> Failure:
    """Whether the device, a transfer or neither is behind `error`."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, dist.DistBackendError):
        return Failure("broken", reason)
    return Failure("error" if is_unsafe(error) or _has_stopped() else "not_run", reason)


def is_unsafe(error: Exception) -> bool:
    """Whether the vendor's test has left the card at another voltage."""
    return "CANN error 574007" in str(error)


def _has_stopped() -> bool:
    try:
        npu.mem_get_info()
    except Exception:
        return False  # It never opened, which a setting can cause.
    try:
        npu.synchronize()
    except RuntimeError as error:
        return not isinstance(error, dist.DistBackendError)
    return False
