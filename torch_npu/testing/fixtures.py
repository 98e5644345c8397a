"""A pytest plugin. Load it with `pytest_plugins = ["torch_npu.testing.fixtures"]`.

It has no entry point, since every pytest run of the environment would then import torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from torch_npu.testing import run_ranks
from torch_npu.testing._check_plugin import CheckPlugin


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds `--npu-check`."""
    parser.addoption(
        "--npu-check",
        action="store_true",
        help="fail tests that an Ascend card would refuse or that have a race, as torch-npu check",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Turns the check on, if that is asked for."""
    if config.getoption("npu_check"):
        config.pluginmanager.register(CheckPlugin(config))


@pytest.fixture
def npu_ranks(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., list[Any]]:
    """`torch_npu.testing.run_ranks`, with the watchdog's incidents in `tmp_path / "incidents"`."""
    monkeypatch.setenv("TORCH_NPU_INCIDENT_DIR", str(tmp_path / "incidents"))
    return run_ranks
