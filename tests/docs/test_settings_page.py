"""Keeps docs/reference/settings.md true."""

import dataclasses
import re

import pytest
from programs import CHECKOUT

from docs.tables import default, rows
from torch_npu.health.corruption import _settings as corruption
from torch_npu_watchdog import settings as watchdog

PAGE = (CHECKOUT / "docs/reference/settings.md").read_text()
VARIABLES = rows(PAGE, "Variable")
SOURCE = "".join(
    path.read_text()
    for folder in ("csrc", "torch_npu", "launcher", "watchdog/torch_npu_watchdog")
    for path in sorted((CHECKOUT / folder).rglob("*.*"))
    if path.suffix in (".py", ".cpp", ".h")
)
# Their makers document these: what torchrun gives a worker, and switches of PyTorch's.
OF_OTHERS = r"""
    (LOCAL|GROUP|ROLE)_(RANK|WORLD_SIZE) | WORLD_SIZE | ROLE_NAME | MASTER_ADDR | OMP_NUM_THREADS
    | TORCHELASTIC_(MAX_RESTARTS|SIGNALS_TO_HANDLE|USE_AGENT_STORE)
    | TORCH_DISABLE_SHARE_RDZV_TCP_STORE | TORCH_NCCL_ASYNC_ERROR_HANDLING
"""
# Options of `torch.npu.set_option`, and other names in capitals.
NOT_VARIABLES = r"""
    ACL_(AICORE|DEBUG|OP|PRECISION)\w+ | ALLOW_\w+ | COMPATIBLE_IMPL | MM_BMM_ND_ENABLE
    | NPU_FUZZY_COMPILE_BLACKLIST | ASCEND_PROFILER_OUTPUT | F8_\w+ | MAX_DEVICES | OPP_KERNEL
    | PREMUL_SUM | SC_PAGESIZE | CERTIFICATE_VERIFY_FAILED | WRONG_VERSION_NUMBER
"""


def test_it_lists_exactly_the_variables_that_the_code_names():
    names = set(re.findall(r'"([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)"', SOURCE))
    ours = {name for name in names if not re.fullmatch(f"(?x){OF_OTHERS}|{NOT_VARIABLES}", name)}
    assert ours == VARIABLES.keys() - {"TORCH_DEVICE_BACKEND_AUTOLOAD"}  # PyTorch reads that.


def test_its_defaults_are_those_of_the_cpp_code():
    reads = re.findall(r'settings::\w+\("(\w+)"[^()]*\)\.value_or\("?(\w+)"?\)', SOURCE)
    reads = [(name, value) for name, value in reads if name in VARIABLES]
    as_typed = {"false": "0", "true": "1"}
    pairs = {(name, default(VARIABLES[name]), as_typed.get(value, value)) for name, value in reads}
    assert len(pairs) > 15
    assert {name for name, given, actual in pairs if given not in (None, actual)} == {
        "P2P_HCCL_BUFFSIZE"  # It is read as 0, which stands for the default.
    }


@pytest.mark.parametrize(
    ("read", "switch"),
    [(watchdog.read, "TORCH_HCCL_STATUS_SAVE_ENABLE"), (corruption.read_limits, "NPU_ASD_ENABLE")],
)
def test_setting_a_variable_to_its_default_changes_nothing(monkeypatch, read, switch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    off = read()
    monkeypatch.setenv(switch, "1")
    on = read()
    for name, row in VARIABLES.items():
        monkeypatch.setenv(name, default(row) or "")
    assert read() == off != on
    monkeypatch.setenv(switch, "1")
    assert read() == on


def test_it_lists_the_keys_of_the_check_for_corruption_with_their_defaults(monkeypatch):
    keys = {key: default(row) for key, row in rows(PAGE, "Key").items()}
    assert keys.keys() == dataclasses.asdict(corruption.Config()).keys()
    monkeypatch.setenv("NPU_ASD_CONFIG", ",".join(map(":".join, keys.items())))
    assert corruption.read_config() == corruption.Config()


def test_it_lists_exactly_the_faults():
    forms = re.findall(r'\{"(\w+)", FaultKind::.*"(.*)"\}', SOURCE)
    assert list(rows(PAGE, "Fault")) == list(map(":".join, forms))
