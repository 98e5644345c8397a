"""The suffix that ends every error message, such as `ERR00003 PTA invalid value`."""

import enum
import os
import sys

from torch_npu import _C


class ErrCode(enum.Enum):
    """The kind of an error, with the numbers of Huawei's package."""

    PARAM = 1
    TYPE = 2
    VALUE = 3
    PTR = 4
    INTERNAL = 5
    MEMORY = 6
    NOT_SUPPORT = 7
    NOT_FOUND = 8
    UNAVAIL = 9
    SYSCALL = 10
    TIMEOUT = 11
    PERMISSION = 12
    ACL = 100
    HCCL = 200
    GE = 300


def _suffix(module: int, code: ErrCode) -> str:
    is_compact = os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT", "").strip() == "1"
    is_interactive = hasattr(sys, "ps1")
    return "" if is_compact or is_interactive else _C.error_suffix(module, code.value)


def pta_error(code: ErrCode) -> str:
    """The suffix for an error of the device and the package at large."""
    return _suffix(0, code)


def ops_error(code: ErrCode) -> str:
    """The suffix for an error of an operator."""
    return _suffix(1, code)


def dist_error(code: ErrCode) -> str:
    """The suffix for an error of distributed training."""
    return _suffix(2, code)


def graph_error(code: ErrCode) -> str:
    """The suffix for an error of graph capture."""
    return _suffix(3, code)


def prof_error(code: ErrCode) -> str:
    """The suffix for an error of the profiler."""
    return _suffix(4, code)
