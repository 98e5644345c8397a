"""`torch-npu selftest`, on a card that works and on one that does not."""

import json
import sys

import cann_double
import pytest
from programs import SAMPLES, run
from scrapes import TORCH_NPU

pytestmark = pytest.mark.slow

SAMPLE = SAMPLES / "selftest.json"
PARTS = ["runtime", "operators", "collectives", "training"]

# The ranks are forked, so they inherit this. No part but training uses FSDP2.
WITH_A_WRONG_GRADIENT = """
import sys, torch_npu.cli
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

right = _fsdp_collectives.foreach_reduce_scatter_copy_in
_fsdp_collectives.foreach_reduce_scatter_copy_in = lambda gradients, *rest: right(
    [*gradients[:-1], -gradients[-1]], *rest
)
sys.exit(torch_npu.cli.main())
"""
WITH_A_FALLBACK = """
import sys, torch, torch_npu.cli
from torch.optim.optimizer import register_optimizer_step_pre_hook

def hook(optimizer, *_):
    torch.ones(2, device=optimizer.param_groups[0]["params"][0].device).digamma()

register_optimizer_step_pre_hook(hook)
sys.exit(torch_npu.cli.main())
"""


def selftest(tmp_path, *options, command=TORCH_NPU, **settings):
    env = cann_double.environment(CANN_DOUBLE_DEVICES=2, **settings)
    outcome = run([*command, "selftest", *options], env, cwd=tmp_path, check=False)
    file = tmp_path / "torch-npu-selftest.json"
    return outcome, json.loads(file.read_text()) if file.exists() else None


def test_it_passes_on_the_double_and_keeps_its_format(tmp_path):
    outcome, report = selftest(tmp_path)
    assert outcome.status == 0 and report["passed"] and "refused" not in outcome.stderr, str(
        outcome
    )
    assert list(dict.fromkeys(each["part"] for each in report["results"])) == PARTS
    assert report["info"]["driver"] == "cann" and "test double" in report["info"]["hardware"]
    sample = json.loads(SAMPLE.read_text())
    assert sample["schema"] == report["schema"] and sample.keys() <= report.keys()
    assert sample["results"][0].keys() <= report["results"][0].keys()


def test_errors_and_hangs_are_reported(tmp_path):
    faults = "aclrtMallocHost=207000;hang:HcclReduceScatter"
    outcome, report = selftest(tmp_path, "--timeout=40", CANN_DOUBLE_INJECT=faults)
    assert outcome.status == 1 and not report["passed"] and "FAILED" in outcome.stdout
    problems = {each["name"]: each["problem"] or "" for each in report["results"]}
    assert "207000" in problems["pinned_memory"] and "hung" in problems["reduce_scatter"]
    assert not problems["copies"] and not problems["all_gather"]
    assert problems["fsdp2_example"]


def test_one_device_of_the_host_driver_trains_too(tmp_path):
    outcome, report = selftest(tmp_path, "--ranks=1", "--json", TORCH_NPU_DRIVER="host")
    assert outcome.status == 0 and json.loads(outcome.stdout) == report, str(outcome)
    assert report["info"]["driver"] == "host" and report["results"][-1]["part"] == "training"


def test_a_wrong_gradient_fails_the_training(tmp_path):
    command = [sys.executable, "-c", WITH_A_WRONG_GRADIENT]
    outcome, report = selftest(tmp_path, "--ranks=3", command=command, TORCH_NPU_DRIVER="host")
    assert outcome.status == 1 and not report["passed"], str(outcome)
    (failure,) = (each for each in report["results"] if each["problem"])
    assert failure["name"] == "fsdp2_example" and "the loss of step 2 is" in failure["problem"]


def test_a_fallback_fails_the_training(tmp_path):
    command = [sys.executable, "-c", WITH_A_FALLBACK]
    strict = {"TORCH_NPU_DRIVER": "host", "TORCH_NPU_HOST_STRICT": 1}
    _, report = selftest(tmp_path, "--ranks=1", command=command, **strict)
    problems = {each["name"]: each["problem"] for each in report["results"]}
    assert "aten::digamma" in problems["no_fallback"] and not problems["fsdp2_example"]


def test_without_cann_the_report_says_what_is_missing(tmp_path):
    outcome, report = selftest(tmp_path, "--json", ASCEND_HOME_PATH=tmp_path)
    assert outcome.status == 1 and json.loads(outcome.stdout) == report
    assert all("libascendcl.so" in each["problem"] for each in report["results"])


def test_more_ranks_than_devices(tmp_path):
    outcome, _ = selftest(tmp_path, "--ranks=3")
    assert outcome.status == 2 and "only 2 devices" in outcome.stderr
