"""Environment variables, as people type them."""

import json

import pytest
from programs import run_python

DEVICES, MEMORY, VISIBLE = (
    "TORCH_NPU_HOST_DEVICES",
    "TORCH_NPU_HOST_MEMORY",
    "ASCEND_RT_VISIBLE_DEVICES",
)
COUNTS = [
    (DEVICES, "", 8),
    (DEVICES, " 2 ", 2),
    (DEVICES, "64", 64),
    (VISIBLE, "1, 3,5", 3),
    (VISIBLE, "0,1,", 2),
    (VISIBLE, "0,1,9,2", 2),
]
SIZES = [
    (MEMORY, "512MiB", 512 << 20),
    (MEMORY, "1.5 gib", 3 << 29),
    (MEMORY, "2G", 2 << 30),
    (MEMORY, "1GB", 10**9),
    (MEMORY, "67108864", 64 << 20),
]
REFUSALS = [
    *((DEVICES, value, "from 1 to 64") for value in ("0", "-1", "65", "four", "2.0", "0,1")),
    *((MEMORY, value, "such as 512MiB") for value in ("512", "lots", "1,5GB", "-1G", "50%", "nan")),
    (VISIBLE, "", "hides every device"),
    (VISIBLE, "1,0", "do not ascend"),
    (VISIBLE, "all", "not a device id"),
    ("TORCH_NPU_HOST_STRICT", "maybe", "0 or 1"),
    ("ASCEND_LAUNCH_BLOCKING", "2", "0 or 1"),
    ("NPU_ASD_ENABLE", "4", "from 0 to 3"),
    ("NPU_ASD_CONFIG", "cooldown:5, Enable: Ture", "true or false"),
    ("TASK_QUEUE_ENABLE", "3", "from 0 to 2"),
    ("ACL_DEVICE_SYNC_TIMEOUT", "0", "from 1 to"),
    ("INF_NAN_MODE_ENABLE", "0", "INF_NAN_MODE_FORCE_DISABLE=1"),
]


@pytest.fixture(scope="module")
def outcomes():
    # Settings are read at first use, so one import serves a forked child for each case.
    cases = [case[:2] for case in COUNTS + SIZES + REFUSALS]
    program = f"""
        import json, os, torch
        for name, value in {cases!r}:
            if os.fork() == 0:
                os.environ[name] = value
                try:
                    torch.ones(1, device="npu")
                    outcome = dict(count=torch.npu.device_count(), size=torch.npu.mem_get_info()[1])
                except RuntimeError as error:
                    outcome = dict(error=str(error))
                print(json.dumps(outcome), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """
    return dict(zip(cases, map(json.loads, run_python(program).stdout.splitlines()), strict=True))


@pytest.mark.parametrize(("name", "value", "count"), COUNTS)
def test_the_number_of_devices(outcomes, name, value, count):
    assert outcomes[name, value]["count"] == count


@pytest.mark.parametrize(("name", "value", "size"), SIZES)
def test_the_capacity(outcomes, name, value, size):
    assert outcomes[name, value]["size"] == size


@pytest.mark.parametrize(("name", "value", "advice"), REFUSALS)
def test_a_refusal_names_the_setting(outcomes, name, value, advice):
    error = outcomes[name, value]["error"]
    assert f"{name}='{value}'" in error and advice in error
