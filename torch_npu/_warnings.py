"""Warnings that TORCH_NPU_WARNING_DISABLE silences."""

import warnings

from torch_npu import _C


def warn(message: str, category: type[Warning] = UserWarning, stacklevel: int = 2) -> None:
    """`warnings.warn`, unless the user has turned this package's warnings off."""
    if not _C.flag("TORCH_NPU_WARNING_DISABLE"):
        warnings.warn(message, category, stacklevel=stacklevel + 1)
