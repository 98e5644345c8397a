"""The FSDP2 example, under the real torchrun."""

import json
import sys

import pytest
from programs import CHECKOUT, run, torchrun

from multiproc.examples.running import run_example_on_ranks

EXAMPLE = CHECKOUT / "examples" / "train_fsdp2.py"


def test_eight_ranks_follow_a_one_process_cpu_run(tmp_path):
    sharded, plain = tmp_path / "npu.json", tmp_path / "cpu.json"
    outcome = run(torchrun(8, EXAMPLE, "--report", sharded), env={"TORCH_NPU_DRIVER": None})
    run([sys.executable, EXAMPLE, "--device=cpu", "--report", plain])
    losses, expected = (json.loads(each.read_text())["losses"] for each in (sharded, plain))
    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert losses[-1] < losses[0] / 4
    for shown in ("8 ranks, FSDP2 over hccl", "loss", "tokens/s", "peak memory"):
        assert shown in outcome.stdout
    assert outcome.stderr.count("host driver") == 1


def test_a_run_resumes_on_another_number_of_ranks_with_the_same_losses(tmp_path):
    options = ["--layers=3", "--dim=32", "--save-every=2", f"--report={tmp_path / 'report.json'}"]
    saving = [*options, f"--checkpoints={tmp_path / 'saved'}"]

    def losses(ranks, *arguments):
        outputs = run_example_on_ranks(EXAMPLE, ranks, *arguments)
        return json.loads((tmp_path / "report.json").read_text())["losses"], outputs[0]

    expected, _ = losses(0, *options, "--steps=8", "--device=cpu")
    first, _ = losses(4, *saving, "--steps=5", "--prefetch=2")
    assert sorted(each.name for each in (tmp_path / "saved").iterdir()) == ["step-4", "step-5"]
    rest, output = losses(2, *saving, "--steps=8")
    assert "Resumed after step 5" in output
    assert first + rest == pytest.approx(expected, abs=1e-5, rel=0)
    with pytest.raises(AssertionError, match="was saved with --layers 3, not 2"):
        losses(2, *saving, "--layers=2")
