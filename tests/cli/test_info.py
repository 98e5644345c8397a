"""torch-npu info."""

import contextlib
import json
import os
import sys

import torch
from programs import run

from torch_npu import cli


def test_it_lists_the_driver_versions_devices_and_settings(capsys, monkeypatch):
    monkeypatch.setenv("HCCL_ALGO", "ring\x1b[2J")
    monkeypatch.setenv("TORCH_NPU_ETCD_PASSWORD", "hunter2")
    monkeypatch.setenv("TORCH_NPU_ENDPOINT", "https://me:hunter2@node")
    monkeypatch.setenv("TORCH_NPU_JOB_SECRET", "hunter2")
    monkeypatch.setenv("UNRELATED", "hunter2")
    assert cli.main(["info"]) == 0
    text = capsys.readouterr().out
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert {"driver host", f"torch {torch.__version__}", r"setting HCCL_ALGO=ring\x1b[2J"} <= set(
        rows
    )
    assert sum(row.startswith("npu:") for row in rows) == 8
    assert "hunter2" not in text and "has run on an Ascend card" in text


def test_it_reports_a_broken_setting_instead_of_failing_on_it():
    command = [sys.executable, "-m", "torch_npu.cli", "info", "--json"]
    outcome = run(command, {"TORCH_NPU_HOST_MEMORY": "lots"}, check=False)
    report = json.loads(outcome.stdout)
    assert (outcome.status, report["schema"], report["devices"]) == (1, 1, [])
    (problem,) = report["problems"]
    assert problem.startswith("TORCH_NPU_HOST_MEMORY='lots' is not valid")
    assert report["settings"]["TORCH_NPU_HOST_MEMORY"] == "lots"


def test_output_survives_a_narrow_encoding_and_a_reader_that_leaves(monkeypatch):
    monkeypatch.setenv("HCCL_ALGO", "环")
    reader, writer = os.pipe()
    with open(writer, "w", encoding="ascii") as pipe, contextlib.redirect_stdout(pipe):
        assert cli.main(["info"]) == 0
        assert rb"HCCL_ALGO=\u73af" in os.read(reader, 1 << 16)
        os.close(reader)
        assert cli.main(["info"]) == 0
