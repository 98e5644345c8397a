"""Helpers that other Ascend packages import."""

from pathlib import Path as _Path

from torch import Tensor as _Tensor

from torch_npu import _C

cmake_prefix_path = str(_Path(_C.__file__).parent / "share" / "cmake")
"""Where CMake finds the package `TorchNpu`."""


def get_cann_version(module: str = "CANN") -> str:
    """The same as `torch_npu.npu.utils.get_cann_version`."""
    from torch_npu.npu import utils  # Which imports this package.

    return utils.get_cann_version(module)


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Tells the checks for silent corruption by what the loss is multiplied."""
    from torch_npu.health import corruption

    corruption.set_loss_scale(loss_scale)


def register_asd_hook(x: _Tensor, weight: _Tensor) -> None:
    """Has NPU_ASD_ENABLE's check watch the gradient of `x`. `weight` identifies its layer."""
    from torch_npu.health import corruption

    corruption.watch_activation(x, weight)
