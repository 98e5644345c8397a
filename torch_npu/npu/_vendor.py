"""What belongs to Huawei's own software."""

import re
from typing import NoReturn

import torch

from torch_npu import _C, _driver
from torch_npu._errors import ErrCode, ops_error, pta_error
from torch_npu._warnings import warn

_COMPONENTS = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL", "DRIVER")


def get_cann_version(module: str = "CANN") -> str:
    """The version of a part of CANN, or "" if it is unknown, as all are on the host driver."""
    component = module.strip().upper()
    if component not in _COMPONENTS:
        warn(f"{module!r} is no part of CANN. Use one of {', '.join(_COMPONENTS)}.")
        return ""
    return _C.component_version(component) if _driver.chosen().registers else ""


def _release_order(version: str) -> tuple[int, ...]:
    # Release candidates, such as 8.1.RC2, come before 8.1.0.
    numbers = re.match(r"(\d+)\.(\d+)(?:\.(RC|T)?(\d+))?", version.strip().upper())
    if not numbers:
        raise ValueError(
            f"{version!r} is no CANN version, such as 8.1.RC1." + pta_error(ErrCode.VALUE)
        )
    stage = {"T": 0, "RC": 1, None: 2}[numbers[3]] if numbers[4] else 0
    return int(numbers[1]), int(numbers[2]), stage, int(numbers[4] or 0)


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    wanted, installed = _release_order(version), get_cann_version(module)
    return bool(installed) and _release_order(installed) >= wanted


def current_blas_handle() -> None:
    """Only warns, for code that was written for CUDA: an NPU has no BLAS handle."""
    warn("An NPU has no BLAS handle.")


def _refuse_without_pmcc(function: str) -> NoReturn:
    raise RuntimeError(
        f"{function} failed with error code 507018: it needs Huawei's confidential-computing "
        "service (PMCC), which this package does not connect to." + ops_error(ErrCode.ACL)
    )


def obfuscation_initialize(
    hidden_size: int,
    tp_rank: int,
    cmd: int,
    *,
    data_type: torch.dtype | None = None,
    model_obf_seed_id: int = 0,
    data_obf_seed_id: int = 0,
    thread_num: int = 4,
    obf_coefficient: float = 1.0,
) -> NoReturn:
    """Would set up model obfuscation. Raises, since that needs Huawei's PMCC service."""
    _refuse_without_pmcc("obfuscation_initialize")


def obfuscation_calculate(
    fd: torch.Tensor, x: torch.Tensor, param: torch.Tensor, *, obf_coefficient: float = 1.0
) -> NoReturn:
    """Would obfuscate `x`. Raises, since that needs Huawei's PMCC service."""
    _refuse_without_pmcc("obfuscation_calculate")


def obfuscation_finalize(fd_to_close: torch.Tensor) -> NoReturn:
    """Would end model obfuscation. Raises, since that needs Huawei's PMCC service."""
    _refuse_without_pmcc("obfuscation_finalize")
