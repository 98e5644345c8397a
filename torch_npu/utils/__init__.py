"""Helpers that other Ascend packages import."""

from pathlib import Path as _Path

from torch_npu import _C

cmake_prefix_path = str(_Path(_C.__file__).parent / "share" / "cmake")
"""Where CMake finds the package `TorchNpu`."""


def get_cann_version(module: str = "CANN") -> str:
    """The same as `torch_npu.npu.utils.get_cann_version`."""
    from torch_npu.npu import utils  # Which imports this package.

    return utils.get_cann_version(module)
