import pytest


@pytest.fixture
def on_the_card(monkeypatch, capfd):
    """Forbids the CPU fallback, and fails if the double refuses a call, even one that is caught."""
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    yield
    assert "cann double refused" not in capfd.readouterr().err
