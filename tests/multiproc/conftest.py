import pytest


@pytest.fixture
def env(tmp_path):
    """For `run_ranks`, so that a job's incident files go to `tmp_path`."""
    return {"TORCH_NPU_INCIDENT_DIR": str(tmp_path)}
