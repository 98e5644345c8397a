"""The part of `torch-npu selftest` that compares the native operators with the CPU."""

import pytest
import torch

from torch_npu import _C
from torch_npu.health.selftest import _operators
from torch_npu.health.selftest._cases import SAMPLES


@pytest.mark.both_drivers
def test_each_native_operator_has_a_case_and_agrees_with_the_cpu(capfd):
    results = _operators.check_operators()
    assert [name for name, _ in results] == _C.native_operators()
    assert {name: problem for name, problem in results if problem} == {}
    assert "cann double refused" not in capfd.readouterr().err


@pytest.mark.cann_only
def test_the_selftest_reports_a_missing_case_a_wrong_result_and_a_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_WARNING_DISABLE", "1")
    monkeypatch.setattr(_C, "native_operators", lambda: ["aten::abs", "aten::mm", "aten::neg"])
    monkeypatch.delitem(SAMPLES, "abs")
    monkeypatch.setitem(SAMPLES, "mm", ([torch.float64], lambda r: [(r(2, 2), r(2, 2))]))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", torch.clone, "AutogradPrivateUse1")
        problems = dict(_operators.check_operators())
    assert problems["aten::abs"] == "no sample fits it"
    assert problems["aten::mm"] == "aten::mm ran on the CPU"
    assert "differs from the CPU for ('float32[3, 4, 5]',)" in problems["aten::neg"]
