import atexit
import os
import shutil
import signal
import tempfile

import cann_double
import pytest

collect_ignore = ["frameworks"]  # Unless it is named, as `make frameworks` does.

# Before torch loads. The suite describes the host driver, whatever else this machine has.
os.environ["TORCH_NPU_DRIVER"] = "host"
os.environ["OMP_NUM_THREADS"] = "1"
if ON_CANN := os.environ.get("TEST_DRIVER") == "cann":
    os.environ.update(cann_double.environment())

# A shell starts background jobs with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Planted faults must not reach the user's incident folder, or their exporter's alerts.
os.environ.pop("TORCH_NPU_INCIDENT_DIR", None)
os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="npu-tests-")
atexit.register(shutil.rmtree, os.environ["TMPDIR"], ignore_errors=True)
# All processes share what Inductor has compiled, and none starts a pool of compilers.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(os.environ["TMPDIR"], "inductor"))
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Before any fixture, so that the server hands no test's settings on to later tests."""
    from multiproc.harness import start_server

    start_server()


@pytest.fixture(autouse=True)
def seeded():
    """Or a test's random inputs would depend on which tests this process has run before."""
    import torch

    torch.manual_seed(0)


@pytest.fixture
def empty_device():
    """Selects a device that holds nothing, and afterwards undoes the allocator's settings."""
    from npu.memory import allocations

    yield from allocations.empty_device()


def pytest_collection_modifyitems(config, items):
    def runs(item):
        marks = {mark.name for mark in item.iter_markers()}
        if not ON_CANN:
            return "cann_only" not in marks
        # Nodes mean nothing to the double, and matter only to the watchdog.
        nodes = getattr(item, "callspec", None) and item.callspec.params.get("nodes")
        if len(set(nodes or "a")) > 1 and item.path.parent.name != "watchdog":
            return False
        return "host_only" not in marks and not marks.isdisjoint({"both_drivers", "cann_only"})

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)
