"""The test double of CANN itself, without the driver."""

import re
import sys
from pathlib import Path

import pytest
from programs import run, run_python

import cann_double

CHECKS = Path(cann_double.__file__).parent / "checks"
LOAD = """
import ctypes, os
def load(name):
    return ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/lib{name}.so")
"""


def test_refusals_and_behaviour():
    assert "FAILED" not in run([cann_double.build("double_tests") / "double_tests"]).stdout


def test_operators_agree_with_the_cpu():
    environment = cann_double.environment(TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    done = run([sys.executable, CHECKS / "numerics.py"], environment)
    assert "cann double refused" not in done.stderr
    assert {"Add", "FlashAttentionScoreGrad", "Dropout"} <= set(done.stdout.split())


@pytest.mark.parametrize(
    ("home", "library", "present", "absent"),
    [
        ("cann", "ascendcl", "aclrtDeviceTaskAbort", "HcclAllReduce"),
        ("cann", "opapi", "aclnnGeluV2", "aclCreateTensor"),
        ("old-cann", "ascendcl", "aclrtCreateEventExWithFlag", "aclrtDeviceTaskAbort"),
        ("old-cann", "opapi", "aclnnGelu", "aclnnGeluV2GetWorkspaceSize"),
        ("split-cann", "acl_rt", "aclInit", "aclmdlInitDump"),
        ("split-cann", "opapi_nn", "aclnnMm", "aclnnAdd"),
    ],
)
def test_each_library_has_only_its_own_symbols(home, library, present, absent):
    code = f"{LOAD}print([hasattr(load({library!r}), name) for name in {present, absent}])"
    done = run_python(code, {"ASCEND_HOME_PATH": cann_double.home().with_name(home)})
    assert done.stdout.strip() == "[True, False]"


def test_log_has_calls_and_refusals(tmp_path):
    calls = "acl.aclInit(None); acl.aclrtSetOpWaitTimeout(9); acl.aclrtSetDevice(8)"
    code = f"{LOAD}acl = load('ascendcl'); {calls}"
    run_python(code, cann_double.environment(CANN_DOUBLE_LOG=tmp_path / "log-"))
    (log,) = tmp_path.iterdir()
    assert re.fullmatch(r"log-\d+", log.name)
    assert log.read_text().splitlines() == [
        "aclInit",
        "aclrtSetOpWaitTimeout seconds=9",
        "cann double refused: aclrtSetDevice: there is no device 8 (107001)",
    ]
