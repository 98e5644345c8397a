"""Shared by the tests of `torch.compile`. Each C++ kernel costs seconds, so they use few."""

import os
from pathlib import Path

import pytest
import torch

import torch_npu


def start():
    """Makes this process use the session's precompiled header, which TMPDIR would separate."""
    from torch._inductor import codecache

    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "precompiled_headers")
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(folder), str(folder / "locks")


@pytest.fixture(autouse=True)
def fresh_compiler():
    start()
    yield
    torch.compiler.reset()


def generates_kernels():
    return torch_npu.driver_name() == "host" and not torch_npu._C.is_strict()


def operators_in(call):
    """The names of the operators that a call runs, and its result."""
    with torch.autograd.profiler.profile() as profile:
        result = call()
    return [event.name for event in profile.function_events], result


def generated(names):
    return [name for name in names if name.startswith("npu_generated::")]


def chain(x, y):
    return (x * y + 1).relu() - x
