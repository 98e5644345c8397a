import pytest


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    """No example may have a race."""
    monkeypatch.setenv("TORCH_NPU_SANITIZER", "1")
