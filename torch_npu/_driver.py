"""The extension's choice of a driver, and whether another package or card should have the way."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import torch

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._torch_private import _get_privateuse1_backend_name


class DriverChoice(NamedTuple):
    """The driver that is to serve `npu`, or why none can."""

    name: str | None
    """`host`, `cann`, or None if there is no driver to name."""
    problem: str = ""
    """Why the device cannot be used, or what to add if the driver turns out not to start."""
    notice: str = ""
    is_malformed: bool = False
    registers: bool = True


def choose(root: Path = Path("/")) -> DriverChoice:
    """Decides from the settings, and from the device nodes under `root`."""
    name, encoded = _C.choose_driver(os.fsencode(root))
    remark = encoded.decode(errors="backslashreplace")
    if not name:
        return DriverChoice(None, remark, is_malformed=True)
    if (taken := _get_privateuse1_backend_name()) not in ("privateuseone", "npu"):
        problem = f"PyTorch has room for one added device type, and {taken!r} has taken it."
        return DriverChoice(None, problem, registers=False)
    if name == "cann":
        return DriverChoice(name, remark)
    if remark and (accelerator := _other_accelerator(root)):
        problem = (
            f"torch_npu stays out of the way of another accelerator ({accelerator}). "
            "Set TORCH_NPU_DRIVER=host to run on this machine's CPU instead."
        )
        return DriverChoice(None, problem, registers=False)
    return DriverChoice(name, notice=remark)


def _other_accelerator(root: Path) -> Path | None:
    patterns = ["dev/nvidia[0-9]*"]
    # Laptops and WSL have these nodes too, so they count only if this torch could use them.
    if torch.version.cuda or torch.version.hip:
        patterns.append("dev/dxg")
    if torch.version.hip:
        patterns.append("dev/kfd")
    if torch.version.xpu:
        patterns.append("dev/dri/renderD*")
    return next((path for pattern in patterns for path in root.glob(pattern)), None)


@functools.cache
def chosen() -> DriverChoice:
    """This process's choice, which is made once."""
    return choose()


def driver_name() -> str:
    """The driver behind `npu`: "host" or "cann". Raises RuntimeError if there is none."""
    choice = chosen()
    if choice.name is None:
        code = ErrCode.VALUE if choice.is_malformed else ErrCode.UNAVAIL
        raise RuntimeError(choice.problem + pta_error(code))
    return choice.name
