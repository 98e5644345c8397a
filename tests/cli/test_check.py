"""`torch-npu check` and `pytest --npu-check`, on whole programs."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from programs import SAMPLES, Program, run, torchrun

CHECK = [sys.executable, "-m", "torch_npu.cli", "check"]

FAULTY = """
import torch, torch_npu, torch.distributed as dist
dist.init_process_group("hccl")
torch.npu.set_device(dist.get_rank())
model = torch.nn.Linear(8, 8).npu()
print("set up", model.weight.sum().item())
for step in range(3):
    data = torch.ones(4, 8, device="npu")
    loss = model(data).sum() + torch.erfinv(data / 2).sum()  # fallback
    loss = loss + torch.logit(model.bias.sigmoid()).sum()  # backward
    loss = loss + model.bias.unfold(0, 2, 1).sum()  # view
    loss.backward()
    float(loss.detach())  # item
    data[data > 0] = data.flatten().clone()  # put
    data[data > 0]  # mask
    torch.ones(2).npu()  # upload
    torch_npu.npu_rotary_mul(data.view(1, 1, 4, 8), *[data.half().view(1, 1, 4, 8)] * 2)  # rotary
wide = torch.ones(2, 2, dtype=torch.float64, device="npu")  # float64
wide @ wide  # product
dist.all_reduce(wide)  # reduction
work = dist.all_reduce(data, async_op=True)  # earlier
if dist.get_rank() == 1:
    data.sum()  # race
    large = torch.empty(3 << 20, dtype=torch.uint8, device="npu")  # peak
    del large
    torch.npu.reset_peak_memory_stats()
work.wait()
dist.destroy_process_group()
"""


def line_of(remark):
    return next(n for n, line in enumerate(FAULTY.split("\n"), 1) if line.endswith(f"# {remark}"))


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    script = tmp_path_factory.mktemp("job") / "train.py"
    script.write_text(FAULTY)
    return run([*CHECK, "--json", "--memory", "2 mib", "--", *torchrun(2, script)], check=False)


@pytest.fixture(scope="module")
def report(outcome):
    return json.loads(outcome.stdout)


def at(report, kind, remark):
    [finding] = [
        each
        for each in report["findings"]
        if each["kind"] == kind and each["location"]["line"] == line_of(remark)
    ]
    assert Path(finding["location"]["file"]).name == "train.py"
    return finding


def test_job_goes_on_past_findings_and_fails_the_check(outcome, report):
    assert (outcome.status, report["passed"], report["exit_status"]) == (1, False, 0), outcome
    assert (report["processes"], report["steps"]) == (2, 3)
    assert "set up" in outcome.stderr


def test_worst_comes_first_and_each_has_a_remedy(report):
    kinds = list(dict.fromkeys(each["kind"] for each in report["findings"]))
    assert kinds == ["refused", "race", "memory", "fallback", "synchronization", "float64"]
    for each in report["findings"]:
        assert each["fails"] == (each["kind"] in kinds[:3])
        assert each["text"].endswith(".") and each["remedy"].endswith(".")


@pytest.mark.parametrize(
    ("kind", "remark", "text", "remedy", "count"),
    [
        ("refused", "product", "but got float64.", "Convert the operands", 2),
        ("refused", "reduction", "HCCL cannot reduce float64.", "Use float32", 2),
        ("refused", "rotary", "A card needs one dtype", "Convert the cosines", 6),
        ("fallback", "fallback", "aten::erfinv", "Use one that", 6),
        ("synchronization", "item", "item()", "Keep the value on the device", 6),
        ("synchronization", "mask", "indexing with a mask", "torch.where", 6),
        ("synchronization", "put", "indexing with a mask", "torch.where", 6),
        ("fallback", "view", "aten::unfold_backward", "Use one that", 6),
        ("synchronization", "upload", "copy to the device", "non_blocking=True", 6),
        ("float64", "float64", "float64", "Use float32", 2),
    ],
)
def test_ranks_are_merged_by_line(report, kind, remark, text, remedy, count):
    finding = at(report, kind, remark)
    assert text in finding["text"] and remedy in finding["remedy"]
    assert (finding["ranks"], finding["count"]) == ([0, 1], count)


def test_waits_outside_the_step_are_left_out(report):
    lines = {e["location"]["line"] for e in report["findings"] if e["kind"] == "synchronization"}
    assert lines == set(map(line_of, ["item", "put", "mask", "upload"]))


def test_backward_kernel_is_listed_at_its_forward_line(report):
    [finding] = [each for each in report["findings"] if "logit_backward" in each["text"]]
    assert finding["location"]["line"] == line_of("backward")
    assert finding["stack"][-1]["function"] == "LogitBackward0"


def test_race_names_its_rank_and_both_lines(report):
    race = at(report, "race", "race")
    assert race["ranks"] == [1] and "work.wait()" in race["remedy"]
    assert race["earlier_location"]["line"] == line_of("earlier")


def test_peak_is_each_ranks_own_whatever_the_script_resets(report):
    assert at(report, "memory", "peak")["ranks"] == [1]
    first, second = report["peaks"]
    assert [(each["rank"], each["device"]) for each in report["peaks"]] == [(0, 0), (1, 1)]
    assert first["bytes"] < 1 << 20 and 3 << 20 < second["bytes"] < 4 << 20


def test_report_has_all_that_schema_1_has(report):
    def shape(value):
        if isinstance(value, dict):
            return {f"{key}.{rest}" for key in value for rest in shape(value[key])}
        return set().union(*map(shape, value)) if isinstance(value, list) else {""}

    assert report["schema"] == 1
    assert shape(json.loads((SAMPLES / "check-v1.json").read_text())) <= shape(report)


def check_python(code, tmp_path, name="job.py"):
    (tmp_path / name).write_text("import os, torch, torch_npu\n" + textwrap.dedent(code))
    return run([*CHECK, "--", sys.executable, name], cwd=tmp_path, check=False)


def test_slow_job_passes_and_its_file_name_stays_text(tmp_path):
    code = """
        data = torch.ones(2, 4, 64, device="npu", requires_grad=True)
        for _ in range(2):
            torch_npu.npu_fusion_attention(data, data, data, 2, "BSH")[0].sum().backward()
            torch_npu.npu_cross_entropy_loss(data[0], torch.zeros(4, device="npu").long())
            data.sum().item()
    """
    outcome = check_python(code, tmp_path, "a\x1b[31m.py")
    assert outcome.status == 0, outcome
    assert "a\\x1b[31m.py:7: slow: The host waits inside the step\n" in outcome.stdout
    assert "Seen 2 times, in 2 of 2 steps." in outcome.stdout
    assert "Passed: 0 findings would fail on a card, and 1 would be slow." in outcome.stdout


def test_killed_job_keeps_its_findings(tmp_path):
    code = "torch.ones([1] * 9, device='npu').neg(); os.kill(os.getpid(), 9)"
    outcome = check_python(code, tmp_path)
    assert outcome.status == 1
    assert "job.py:2: error: A card would refuse this" in outcome.stdout
    assert "The command ended with status 137." in outcome.stdout


def test_job_that_uses_no_device_does_not_pass():
    outcome = run([*CHECK, "true"], check=False)
    assert outcome.status == 1 and "nothing was checked" in outcome.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--"], "give the job after --"), (["--", "no-such-job"], "cannot start 'no-such-job'")],
)
def test_bad_command_is_named(arguments, cause):
    outcome = run([*CHECK, *arguments], check=False)
    assert outcome.status == 2 and cause in outcome.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_job_and_leaves_nothing(tmp_path, number):
    job = ["sh", "-c", "sleep 600 & echo started; wait"]
    with Program([*CHECK, "--", *job], env={"TMPDIR": tmp_path}) as program:
        program.wait_for_output("started")
        [folder] = tmp_path.glob("torch-npu-check-*")
        assert folder.stat().st_mode & 0o077 == 0
        program.process.send_signal(number)
        outcome = program.wait()
    assert outcome.status == 1 and "ended with status 130" in outcome.stdout
    assert not folder.exists()


TESTS = """
import torch

def race(me=None):
    data = torch.ones(4, device="npu")
    with torch.npu.Stream():
        data.sum()

def test_clean():
    torch.erfinv(torch.zeros(4, device="npu"))

def test_race():
    race()

def test_race_in_a_rank(npu_ranks):
    npu_ranks(race, 1)

def test_clean_again():
    test_clean()
"""


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--numprocesses=2"], marks=pytest.mark.slow)]
)
def test_pytest_fails_the_tests_that_a_card_would(tmp_path, options):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["torch_npu.testing.fixtures"]')
    (tmp_path / "test_job.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--npu-check", *options]
    env = {"PYTHONPATH": os.fspath(tmp_path)}
    outcome = run(command, env, cwd=tmp_path, check=False)
    assert outcome.status == 1 and "2 failed, 2 passed" in outcome.stdout, outcome
    assert "FAILED test_job.py::test_race " in outcome.stdout
    assert "FAILED test_job.py::test_race_in_a_rank" in outcome.stdout
    assert "test_job.py:10: slow: Falls back to the CPU" in outcome.stdout
