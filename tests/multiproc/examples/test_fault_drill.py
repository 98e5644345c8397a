"""The fault drill example, under the real torchrun, and `torch-npu explain` after it."""

import json
import sys

import pytest
from programs import CHECKOUT, run, torchrun

from torch_npu.cli import main

pytestmark = [pytest.mark.both_drivers, pytest.mark.slow]

EXAMPLE = CHECKOUT / "examples" / "fault_drill.py"


@pytest.mark.parametrize(
    ("fault", "rank", "culprits"),
    [
        ("dead", 0, [0]),
        ("mismatch", 2, [2]),
        ("stalled", 1, [1]),
        ("frozen", 1, [1]),
        ("deadlock", 2, [0, 2]),
        ("nonfinite", 1, [1]),
        ("straggler", 2, [2]),
    ],
)
def test_the_job_ends_by_itself_with_the_verdict(
    tmp_path, monkeypatch, capsys, fault, rank, culprits
):
    monkeypatch.setenv("TORCH_NPU_INCIDENT_DIR", str(tmp_path / "incidents"))
    command = torchrun(3, EXAMPLE, fault, "--rank", rank)
    outcome = run(command, env={"TMPDIR": tmp_path}, check=False)
    is_fatal = fault != "straggler"
    assert (outcome.status != 0) == is_fatal, str(outcome)
    named = f"rank{'s' * (len(culprits) > 1)} {', '.join(map(str, culprits))}"
    assert f"{fault}: culprit {named}" in outcome.stderr, str(outcome)

    assert main(["explain", "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    expected = {"kind": fault, "fatal": is_fatal, "culprit_ranks": culprits, "notes": []}
    assert {key: verdict[key] for key in expected} == expected


@pytest.mark.host_only
def test_without_torchrun_it_says_how_to_start():
    outcome = run([sys.executable, EXAMPLE, "dead"], check=False)
    assert outcome.status == 2 and "torchrun --nproc_per_node=4" in outcome.stderr
