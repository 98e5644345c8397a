"""Helpers that other Ascend packages import."""

from pathlib import Path as _Path

from torch import Tensor as _Tensor

from torch_npu import _C
from torch_npu.npu._vendor import get_cann_version as get_cann_version
from torch_npu.utils import _error_code as _error_code

cmake_prefix_path = str(_Path(_C.__file__).parent / "share" / "cmake")
"""Where CMake finds the package `TorchNpu`."""


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Tells the checks for silent corruption by what the loss is multiplied."""
    from torch_npu.health import corruption

    corruption.set_loss_scale(loss_scale)


def register_asd_hook(x: _Tensor, weight: _Tensor) -> None:
    """Has NPU_ASD_ENABLE's check watch the gradient of `x`. `weight` identifies its layer."""
    from torch_npu.health import corruption

    corruption.watch_activation(x, weight)
