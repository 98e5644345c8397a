"""`torch-npu selftest`, on a card that works and on one that does not."""

import json

import cann_double
import pytest
from programs import SAMPLES, run
from scrapes import TORCH_NPU

pytestmark = pytest.mark.slow

SAMPLE = SAMPLES / "selftest.json"


def selftest(tmp_path, *options, **settings):
    env = cann_double.environment(CANN_DOUBLE_DEVICES=2, **settings)
    outcome = run([*TORCH_NPU, "selftest", *options], env, cwd=tmp_path, check=False)
    file = tmp_path / "torch-npu-selftest.json"
    return outcome, json.loads(file.read_text()) if file.exists() else None


def test_it_passes_on_the_double_and_keeps_its_format(tmp_path):
    outcome, report = selftest(tmp_path)
    assert outcome.status == 0 and report["passed"] and "refused" not in outcome.stderr, str(
        outcome
    )
    assert {each["part"] for each in report["results"]} == {"runtime", "operators", "collectives"}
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


def test_without_cann_the_report_says_what_is_missing(tmp_path):
    outcome, report = selftest(tmp_path, "--json", ASCEND_HOME_PATH=tmp_path)
    assert outcome.status == 1 and json.loads(outcome.stdout) == report
    assert all("libascendcl.so" in each["problem"] for each in report["results"])


def test_more_ranks_than_devices(tmp_path):
    outcome, _ = selftest(tmp_path, "--ranks=3")
    assert outcome.status == 2 and "only 2 devices" in outcome.stderr
