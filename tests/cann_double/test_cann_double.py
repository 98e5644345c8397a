"""The test double of CANN itself, without the driver."""

import math
import re
import sys
from pathlib import Path

import pytest
from programs import run, run_python

import cann_double

CHECKS = Path(cann_double.__file__).parent / "checks"
TABLE = CHECKS.parents[2] / "csrc/ops/cann/vendor_functions"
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


def test_every_meaning_agrees_with_the_cpu():
    environment = cann_double.environment(TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    done = run([sys.executable, CHECKS / "meanings.py"], environment)
    assert "cann double refused" not in done.stderr
    rows = "".join(path.read_text() for path in TABLE.glob("*.yaml"))
    with_meaning = re.findall(r"^(\w+):\n(?:  .*\n)*?  meaning:", rows, re.MULTILINE)
    assert len(with_meaning) > 100
    assert set(with_meaning) <= set(done.stdout.split())


def test_rows_refuse_and_launches_are_logged(tmp_path):
    settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0, "CANN_DOUBLE_LOG": tmp_path / "log"}
    run([sys.executable, CHECKS / "refusals.py"], cann_double.environment(**settings))
    (log,) = tmp_path.iterdir()
    tensor = {"dtype": "fp32", "sizes": [1, 2, 3], "strides": [6, 3, 1], "format": "NCL"}
    assert cann_double.parse_launches(log.read_text())[:2] == [
        ("aclnnMuls", {"x": tensor, "y": {"dtype": "fp64", "value": math.inf}, "out": tensor}),
        ("aclnnRoll", {"x": tensor, "shifts": [1], "dims": [-1], "out": tensor}),
    ]


@pytest.mark.parametrize(
    ("home", "library", "present", "absent"),
    [
        ("cann", "ascendcl", "aclrtDeviceTaskAbort", "HcclAllReduce"),
        ("cann", "opapi", "aclnnGeluV2", "aclCreateTensor"),
        ("old-cann", "ascendcl", "aclrtCreateEventExWithFlag", "aclrtDeviceTaskAbort"),
        ("old-cann", "opapi", "aclnnGelu", "aclnnGeluV2GetWorkspaceSize"),
        ("old-cann", "opapi", "aclnnTopk", "aclnnFusedAdamw"),
        ("split-cann", "opapi_cv", "aclnnUpsampleBicubic2d", "aclnnMm"),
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
