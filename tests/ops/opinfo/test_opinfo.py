"""PyTorch's operator database, on the device against the CPU."""

import sys

import pytest
from programs import CHECKOUT

from ops.opinfo.sweep import sweep

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

LEAST_ENTRIES = {"float32": 640, "bfloat16": 500, "float16": 500, "int64": 400}
SPARSE = {"sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"}


@pytest.fixture(autouse=True)
def workers_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests"))


def checked_sweep(samples, dtype):
    results = sweep(samples, dtype)
    assert results["failures"] == {}
    assert results["entries"] > LEAST_ENTRIES[dtype]
    assert len(results["comparisons"]) == 4 and min(results["comparisons"].values()) > 50
    return results


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("samples", [1, pytest.param(100, marks=pytest.mark.long)])
def test_every_operator_follows_the_cpu(samples, dtype):
    assert checked_sweep(samples, dtype)["unsupported"] == []


@pytest.mark.cann_only
@pytest.mark.parametrize(
    ("samples", "dtype", "least_native"),
    [
        (1, "float32", 375),
        pytest.param(100, "float32", 360, marks=pytest.mark.long),
        pytest.param(100, "bfloat16", 345, marks=pytest.mark.long),
        pytest.param(100, "int64", 270, marks=pytest.mark.long),
    ],
)
def test_every_operator_follows_the_cpu_on_the_double(samples, dtype, least_native):
    results = checked_sweep(samples, dtype)
    assert set(results["unsupported"]) <= SPARSE
    assert results["native"] >= least_native


WITH_FAULTS = """
import ctypes, os, torch
from ops.opinfo import worker

runtime = ctypes.CDLL(os.environ["ASCEND_HOME_PATH"] + "/lib64/libascendcl.so")
library = torch.library.Library("aten", "IMPL")
library.impl("abs", lambda x: x.neg(), "AutogradPrivateUse1")
library.impl("cos", lambda x: os._exit(9), "AutogradPrivateUse1")

def exp_with_a_refused_call(x):
    runtime.aclrtFree(ctypes.c_void_p(64))
    return x.cpu().exp().npu()

library.impl("exp", exp_with_a_refused_call, "AutogradPrivateUse1")
worker.main()
"""


@pytest.mark.cann_only
def test_the_sweep_reports_each_kind_of_fault_and_goes_on(monkeypatch):
    monkeypatch.setenv("CANN_DOUBLE_INJECT", "task:aclnnSin=507035")
    names = ["abs", "cos", "digamma", "exp", "sin", "tanh"]
    results = sweep(2, "float32", names, [sys.executable, "-c", WITH_FAULTS])
    failures = {name: " ".join(texts) for name, texts in results["failures"].items()}
    assert failures.keys() == {"abs", "cos", "exp", "sin"}
    assert "not close" in failures["abs"] and "status 9" in failures["cos"]
    assert "cann double refused" in failures["exp"] and "507035" in failures["sin"]
    assert "aten::digamma" in results["fallbacks"]["digamma"]
    assert (results["entries"], results["native"]) == (6, 1)


@pytest.mark.cann_only
def test_half_precision_does_not_excuse_a_wrong_result():
    results = sweep(1, "bfloat16", ["abs"], [sys.executable, "-c", WITH_FAULTS])
    assert "not close" in results["failures"]["abs"][0]
