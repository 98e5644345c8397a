"""Finds faulty hardware: before a job, inside one, and from the values that it computes.

The checks use ordinary operators and transfers, so they run on any driver, and only operators that
a card has, so they never test the CPU in its place. `import torch` loads this file alone.
"""

import os

from torch_npu.npu import _runtime

__all__: list[str] = []


def _install() -> None:
    """Gives `npu` the checks that it offers, since it must not import them."""
    _runtime.start_corruption_checks = _start_corruption_checks
    _runtime.run_stress_detect = _run_stress_detect


def _start_corruption_checks() -> None:
    if os.environ.get("NPU_ASD_CONFIG") or os.environ.get("NPU_ASD_ENABLE"):
        from torch_npu.health import corruption

        corruption.start()


def _run_stress_detect(detect_type: str) -> int:
    from torch_npu.health._stress_detect import stress_detect

    return stress_detect(detect_type)
