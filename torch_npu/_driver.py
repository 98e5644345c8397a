"""Chooses the driver. A job that was meant for a card must never end up on the CPU."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_npu.utils._error_code import ErrCode, pta_error

_ASCEND_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_VISIBLE_DEVICES", "RANK_TABLE_FILE")
_ASCEND_PATHS = ("dev/davinci*", "usr/local/Ascend/cann*", "usr/local/Ascend/ascend-toolkit")
_USE_HOST = "Set TORCH_NPU_DRIVER=host to run on this machine's CPU instead."


@dataclass(frozen=True)
class Choice:
    name: str | None
    """`host`, `cann`, or None if there is no driver to name."""
    problem: str = ""
    """Why the device cannot be used, or what to add if the driver turns out not to start."""
    notice: str = ""
    is_malformed: bool = False
    registers: bool = True


def choose(environment: Mapping[str, str], root: Path = Path("/")) -> Choice:
    setting = environment.get("TORCH_NPU_DRIVER", "").strip()
    wanted = setting.lower() or "auto"
    if wanted not in ("auto", "cann", "host"):
        problem = f"TORCH_NPU_DRIVER={setting!r} is not valid. Set it to auto, cann or host."
        return Choice(None, problem, is_malformed=True)
    if (taken := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", "npu"):
        problem = f"PyTorch has room for one added device type, and {taken!r} has taken it."
        return Choice(None, problem, registers=False)
    if wanted == "host":
        return Choice("host")
    if sign := "TORCH_NPU_DRIVER is cann" if wanted == "cann" else _ascend_sign(environment, root):
        return Choice("cann", f"The cann driver was chosen because {sign}. {_USE_HOST}")
    if accelerator := _other_accelerator(root):
        problem = f"torch_npu stays out of the way of another accelerator ({accelerator})."
        return Choice(None, f"{problem} {_USE_HOST}", registers=False)
    notice = (
        "torch_npu: no Ascend card was found, so `npu` runs on this machine's CPU (the host "
        "driver). Set TORCH_NPU_DRIVER=host to hide this line.\n"
    )
    return Choice("host", notice=notice)


def _ascend_sign(environment: Mapping[str, str], root: Path) -> str | None:
    for name in _ASCEND_VARIABLES:
        if environment.get(name, "").strip():
            return f"{name} is set"
    path = _first_existing(root, _ASCEND_PATHS)
    return f"{path} exists" if path else None


def _other_accelerator(root: Path) -> Path | None:
    patterns = ["dev/nvidia[0-9]*"]
    # Laptops and WSL have these nodes too, so they count only if this torch could use them.
    if torch.version.cuda or torch.version.hip:
        patterns.append("dev/dxg")
    if torch.version.hip:
        patterns.append("dev/kfd")
    if torch.version.xpu:
        patterns.append("dev/dri/renderD*")
    return _first_existing(root, tuple(patterns))


def _first_existing(root: Path, patterns: tuple[str, ...]) -> Path | None:
    return next((path for pattern in patterns for path in root.glob(pattern)), None)


@functools.cache
def chosen() -> Choice:
    return choose(os.environ)


def driver_name() -> str:
    """The driver behind `npu`: "host" or "cann". Raises RuntimeError if there is none."""
    choice = chosen()
    if choice.name is None:
        code = ErrCode.VALUE if choice.is_malformed else ErrCode.UNAVAIL
        raise RuntimeError(choice.problem + pta_error(code))
    return choice.name
