"""A pytest plugin. Load it with `pytest_plugins = ["torch_npu.testing.fixtures"]`.

It has no entry point, since every pytest run of the environment would then import torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from torch_npu.testing import run_ranks


@pytest.fixture
def npu_ranks(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., list[Any]]:
    """`torch_npu.testing.run_ranks`, with the watchdog's incidents in `tmp_path / "incidents"`."""
    monkeypatch.setenv("TORCH_NPU_INCIDENT_DIR", str(tmp_path / "incidents"))
    return run_ranks
