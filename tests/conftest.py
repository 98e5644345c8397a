import atexit
import os
import shutil
import tempfile

import pytest

# Before torch loads. The suite describes the host driver, whatever else this machine has.
os.environ["TORCH_NPU_DRIVER"] = "host"
os.environ["OMP_NUM_THREADS"] = "1"

# Planted faults must not reach the user's incident folder, or their exporter's alerts.
os.environ.pop("TORCH_NPU_INCIDENT_DIR", None)
os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="npu-tests-")
atexit.register(shutil.rmtree, os.environ["TMPDIR"], ignore_errors=True)


@pytest.fixture
def empty_device():
    """Selects a device that holds nothing, and afterwards undoes the allocator's settings."""
    import allocations

    yield from allocations.empty_device()
