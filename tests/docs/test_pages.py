"""The README and the tutorials work as they are written, apart from their ports."""

import re
import shutil
from pathlib import Path

import pytest
from programs import CHECKOUT, free_port
from scrapes import prometheus_program

from docs.reader import Reader, read

pytestmark = pytest.mark.slow

# Stands for the script that a reader of the README brings along.
TRAIN = """
import os
import torch
import torch.distributed as dist
import torch_npu_watchdog

is_beside_gloo = os.environ.get("TORCH_NPU_WATCHDOG") == "all"
device = "cpu" if is_beside_gloo else f"npu:{os.environ['LOCAL_RANK']}"
dist.init_process_group("gloo" if is_beside_gloo else "hccl")
dist.all_reduce(torch.ones(8, device=device))
assert len(torch_npu_watchdog.status()["ranks"]) == 2
dist.destroy_process_group()
"""
# These would build the packages again. tests/package/test_packaging.py and
# tests/watchdog/test_distribution.py install them.
INSTALLATIONS = ("pip install .", "pip install ./watchdog")


def without_setting_up(steps):
    """Takes out the commands that CI runs in another way."""
    in_ci = (CHECKOUT / ".ci/run").read_text().splitlines()
    for step in steps:
        commands = [line.partition("  #")[0].strip() for line in step.commands.splitlines()]
        kept = [each for each in commands if each not in in_ci and each not in INSTALLATIONS]
        assert not any(each.startswith(("make", "pip")) for each in kept)
        step.commands = "\n".join(kept)
    return [step for step in steps if step.commands]


def test_the_readme(tmp_path):
    files, steps = read("README.md", {"node=8": "node=2"})
    verdict, *others = without_setting_up(steps)
    others[0].commands = f"export TORCH_NPU_HOST_DEVICES=2\n{others[0].commands}"
    with Reader(tmp_path) as reader:
        shutil.copytree(CHECKOUT / "examples", reader.folder / "examples")
        reader.follow({**files, "train.py": TRAIN}, [verdict, *others])


def test_installing(tmp_path):
    files, (_, *steps) = read("docs/guides/install.md")
    with Reader(tmp_path) as reader:
        reader.follow(files, without_setting_up(steps))


def test_training_with_a_planted_fault(tmp_path):
    with Reader(tmp_path) as reader:
        outputs = reader.follow(*read("docs/tutorials/train.md"))
    first, *_, last = map(float, re.findall(r"loss.* (\d+\.\d+)$", outputs[0], re.MULTILINE))
    assert last < first / 10


def test_watching_a_job(tmp_path):
    exporter, server = free_port(), free_port()
    page = read("docs/tutorials/monitor.md", {"9479": exporter, "9090": server})
    programs = [Path(prometheus_program(name)).parent for name in ("prometheus", "promtool")]
    with Reader(tmp_path, {"TORCH_NPU_METRICS_PORT": None}, programs) as reader:
        outputs = reader.follow(*page, varying=r"\d+\.\d+|@\[.*\]")
    (shares,) = (output for output in outputs if output.startswith('{rank="'))
    by_rank = dict(re.findall(r'rank="(\d)"} => (\S+)', shares))
    assert min(by_rank, key=lambda rank: float(by_rank[rank])) == "2"


def test_the_tutorials_alert_is_one_that_ships():
    files, _ = read("docs/tutorials/monitor.md")
    shipped = (CHECKOUT / "deploy/alerts.yml").read_text()
    assert files["alerts.yml"].partition("rules:\n")[2] in shipped


def test_surviving_a_killed_node(tmp_path):
    page = read("docs/tutorials/recover.md", {"29400": free_port()})
    with Reader(tmp_path) as reader:
        reader.follow(*page, varying=r"\d+\.\d+|(pid|step) \d+")
        log = (reader.folder / "a.log").read_text()
    assert len(set(re.findall(r"\[pid \d+\]", log))) == 1
    before, after = (
        dict(re.findall(r"step (\d+): loss (\S+)", part)) for part in log.split("resumed")
    )
    repeated = before.keys() & after.keys()
    assert len(repeated) <= 2 and all(before[step] == after[step] for step in repeated)
    assert sorted(map(int, before | after)) == list(range(1, len(before | after) + 1))
