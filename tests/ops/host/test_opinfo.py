"""PyTorch's operator database, on the device against the CPU."""

import json
import sys

import pytest
from programs import CHECKOUT, run

pytestmark = pytest.mark.slow

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("samples", [1, pytest.param(100, marks=pytest.mark.long)])
def test_every_operator_follows_the_cpu(samples):
    command = [
        sys.executable,
        "-Wignore",
        CHECKOUT / "tests/ops/host/opinfo_sweep.py",
        samples,
        *DTYPES,
    ]
    results = json.loads(run(command, timeout=3000).stdout)
    assert [results[dtype]["failures"] for dtype in DTYPES] == [{}] * 3
    for dtype, least in zip(DTYPES, (640, 500, 500), strict=True):
        assert results[dtype]["entries"] > least
        assert len(results[dtype]["comparisons"]) == 4
        assert min(results[dtype]["comparisons"].values()) > 100
