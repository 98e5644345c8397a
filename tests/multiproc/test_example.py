"""The FSDP2 example, under the real torchrun."""

import json
import sys

import pytest
from programs import CHECKOUT, run, torchrun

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
