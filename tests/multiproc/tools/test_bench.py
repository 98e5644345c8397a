"""`torch-npu bench`."""

import json
import signal
import sys

import pytest
import torch
from programs import Program, run, torchrun

from torch_npu.cli._bench.cases import Case
from torch_npu.cli._bench.measure import measure

pytestmark = pytest.mark.slow

BENCH = ["-m", "torch_npu.cli", "bench"]


def test_json_follows_the_conventions_of_nccl_tests():
    options = ["--ranks=4", "--sizes=64, 1 mib", "--time-ms=5", "--json"]
    report = json.loads(run([sys.executable, *BENCH, *options]).stdout)
    assert (report["driver"], report["ranks"], report["wrong"]) == ("host", 4, 0)
    factors = {"all_reduce": 1.5, "broadcast": 1}
    assert [row["size_bytes"] for row in report["results"]] == [64, 1 << 20] * 5
    for row in report["results"]:
        assert row["algbw_gb_s"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1000)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factors.get(row["op"], 0.75))


def test_the_table_under_torchrun_says_that_there_is_no_card():
    lines = run(
        torchrun(2, *BENCH, "--ops=all_gather", "--sizes=1k", "--time-ms=5")
    ).stdout.splitlines()
    assert "no card" in lines[0] and "busbw" in lines[1]
    assert [line.split()[:3] for line in lines[2:]] == [["all_gather", "1024", "256"]]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--sizes=12 apples", "apples"), ("--ranks=9", "TORCH_NPU_HOST_DEVICES")],
)
def test_bad_options(option, message):
    outcome = run([sys.executable, *BENCH, option], check=False)
    assert outcome.status == 2 and message in outcome.stderr and "Traceback" not in outcome.stderr


def test_ctrl_c_leaves_no_rank_behind():
    options = ["--ranks=2", "--time-ms=600000", "--timeout=86400"]  # 27 days for all cases.
    with Program([sys.executable, *BENCH, *options]) as program:
        program.wait_for_output("busbw")
        program.process.send_signal(signal.SIGINT)
        assert program.wait().status == 130


def test_a_library_that_moves_no_data_is_caught():
    class Idle:
        rank = 0
        copy_in = staticmethod(torch.clone)
        barrier = synchronize = staticmethod(lambda: None)
        bind = staticmethod(lambda op, output, source: lambda: None)
        share = staticmethod(lambda value: [value])

    assert measure(Idle(), Case("all_gather", 16, torch.float32, 2), seconds=0.001).wrong == 16
