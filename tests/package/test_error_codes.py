"""The last line of an error, which Ascend tooling searches logs for."""

import os
import re
import sys

import pytest
import torch
from programs import run_python

from torch_npu.utils import _error_code
from torch_npu.utils._error_code import ErrCode, pta_error


@pytest.mark.parametrize(
    ("attempt", "tail"),
    [
        (lambda: torch.npu.set_device(8), "ERR00003 PTA invalid value"),
        (lambda: torch.npu.set_device([]), "ERR00002 PTA invalid type"),
        (lambda: torch.empty(1 << 50, device="npu"), "ERR00006 PTA memory error"),
        (lambda: torch.ones(1).npu() + torch.ones(1), "ERR01001 OPS invalid parameter"),
        (
            lambda: torch.empty(1, dtype=torch.qint8, device="npu"),
            "ERR01007 OPS feature not supported",
        ),
    ],
)
def test_errors_end_with_their_code(monkeypatch, attempt, tail):
    monkeypatch.setenv("RANK", "5")
    with pytest.raises((RuntimeError, TypeError)) as error:
        attempt()
    time, process = r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d", rf"PID:{os.getpid()}, Device:-?\d+, RankID:5"
    assert re.search(rf".\n\[ERROR\] {time} \({process}\) {tail}$", str(error.value))


def test_the_device_is_the_one_that_was_set_or_else_the_first_that_was_used():
    program = """
        import re, threading, torch
        from torch_npu.utils._error_code import ErrCode, pta_error

        def use(index):
            torch.ones(1, device=f"npu:{index}")
            print(re.search(r"Device:(-?\\d+)", pta_error(ErrCode.VALUE))[1])

        use(1)
        use(2)
        torch.npu.set_device(3)
        threading.Thread(target=use, args=[4]).start()
    """
    assert run_python(program).stdout.split() == ["1", "1", "3"]


@pytest.mark.parametrize(
    ("number", "module"), list(enumerate(["pta", "ops", "dist", "graph", "prof"]))
)
def test_each_module_has_its_helper(number, module):
    suffix = getattr(_error_code, f"{module}_error")(ErrCode.HCCL)
    assert suffix.endswith(f"ERR0{number}200 {module.upper()} call hccl api failed")


def test_every_code_has_its_own_text():
    texts = {pta_error(code).partition(" PTA ")[2] for code in ErrCode}
    assert len(texts - {"unknown error"}) == len(ErrCode)


def test_compact_output_leaves_the_suffix_out(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_COMPACT_ERROR_OUTPUT", "1")
    assert pta_error(ErrCode.VALUE) == ""


def test_an_interactive_shell_leaves_the_suffix_out(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert pta_error(ErrCode.VALUE) == ""


def test_each_helper_names_its_module():
    helpers = ["pta_error", "ops_error", "dist_error", "graph_error", "prof_error"]
    suffixes = [getattr(_error_code, name)(_error_code.ErrCode.TIMEOUT) for name in helpers]
    assert [suffix.split(") ")[-1] for suffix in suffixes] == [
        f"ERR0{number}011 {module} timeout error"
        for number, module in enumerate(["PTA", "OPS", "DIST", "GRAPH", "PROF"])
    ]
