"""`restartable` and `MemoryCheckpoint` under the launchers."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from multiproc.watchdog.test_metrics import prometheus
from programs import CHECKOUT, free_port
from scrapes import fetch, series

from launcher.jobs import Job, assert_exits, generation_of, letters

pytestmark = pytest.mark.slow

long = pytest.mark.long
WORKER = Path(__file__).with_name("restartable_worker.py")
# However loaded the machine is, a healthy worker has the time to unwind.
PATIENT = ["--max-restarts=9", "--shutdown-timeout=200"]
COLD = {"TORCH_NPU_WARM_START": 0}  # Interpreters that stand by in vain cost time here.
WITH_A_CHILD = """
import pathlib, signal, subprocess, sys, time
from torch_npu.distributed.checkpoint import MemoryCheckpoint
folder, memory = pathlib.Path(sys.argv[1]), int(sys.argv[2]) and MemoryCheckpoint()
child = subprocess.Popen("cat", stdin=subprocess.PIPE)
def end(*_):
    child.communicate()
    (folder / "child").write_text(str(child.returncode))
    sys.exit()
signal.signal(signal.SIGTERM, end)
(folder / "ready").touch()
while True:
    time.sleep(0.05)
"""


def final_losses(job):
    notes = sorted(job.notes("finished"), key=lambda note: note["env"]["RANK"])
    return [note["loss"] for note in notes]


def kept(before, after):
    return [old["pid"] == new["pid"] for old, new in zip(before, after, strict=True)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The losses of two ranks. Under torchrun the function simply runs."""
    with Job(tmp_path_factory.mktemp("undisturbed")) as job:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", WORKER]
        assert_exits(0, job.start("a", *options, launcher=torchrun, TORCH_NPU_GENERATION=0))
        return final_losses(job)


@pytest.mark.both_drivers
def test_only_a_killed_worker_is_replaced_and_at_most_a_step_is_lost(job, undisturbed):
    options = ["--nproc-per-node=2", *PATIENT, "--redirects=2", f"--log-dir={job.folder}/logs"]
    node = job.start("a", *options, WORKER, "kill:1:4", CHECKPOINTS=job.folder / "saved", **COLD)
    assert_exits(0, node)
    first, second = job.working(2), job.working(2, after=0)
    assert kept(first, second) == [True, False]
    assert second[0]["done"] in (2, 3) and second[0]["held"] == 0
    assert final_losses(job) == undisturbed
    assert [note["compilations"] for note in job.notes("finished")] == [1, 1]
    assert "step-6" in os.listdir(job.folder / "saved")
    # The launcher does not wait for a late verdict.
    assert re.search("Root cause: (dead: culprit|exit:) rank 1", node.outcome().stderr)
    assert "Traceback" not in next(job.folder.glob("logs/*/attempt_0/0/stderr.log")).read_text()


@pytest.mark.both_drivers
def test_a_device_error_costs_only_its_own_worker(job, undisturbed):
    node = job.start("a", "--nproc-per-node=2", *PATIENT, WORKER, "uce", **COLD)
    assert_exits(0, node)
    first, second = job.working(2), job.working(2, after=0)
    assert "UCE ERROR" in node.outcome().stderr
    assert kept(first, second) == [True, False] and second[0]["done"] > 0
    assert final_losses(job) == undisturbed


@long
def test_a_stall_a_freeze_and_a_kill_during_the_recovery_cost_only_the_culprit(job, undisturbed):
    faults = ["stall:1:2", "wait:1:4", "kill:1:0"]
    env = {"TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": 30}
    node = job.start("a", "--nproc-per-node=2", *PATIENT, WORKER, *faults, **env)
    job.until(lambda: len(job.notes("waiting")) == 2)
    os.kill(job.notes("waiting")[1]["pid"], signal.SIGSTOP)
    assert_exits(0, node)
    lines = [line for line in node.outcome().stderr.splitlines() if "Root cause" in line]
    assert {"stalled", "frozen"} <= {line.split(": ")[2] for line in lines}, job
    assert len({note["pid"] for note in job.notes("working") if note["env"]["RANK"] == "0"}) == 1
    assert final_losses(job) == undisturbed


@pytest.mark.parametrize(
    ("kind", "error", "why"),
    [
        ("bug", "ValueError: a bug in the script", "no restarts are left"),
        pytest.param("mismatch", "DistBackendError: mismatch", "a bug in the program", marks=long),
    ],
)
def test_a_bug_that_fails_every_time_ends_the_run_with_its_traceback(job, kind, error, why):
    options = ["--nproc-per-node=2", *PATIENT, "--max-restarts=1", WORKER, f"{kind}:1:2"]
    outcome = job.start("a", *options, **COLD).wait()
    assert outcome.status == 1 and why in outcome.stderr.splitlines()[-1], outcome
    lines = outcome.stderr.splitlines()
    assert any(line.startswith("[rank1]:") and error in line for line in lines), outcome
    assert any(line.startswith("[rank0]:") and "DistBackendError" in line for line in lines), (
        outcome
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=long)])
def test_a_spare_takes_the_first_nodes_place_without_waiting_for_its_lease(
    job, etcd, undisturbed, number
):
    lease = "--rdzv-conf=ttl=3000"  # Longer than any test.
    options = [*job.rendezvous("etcd-v3", etcd=etcd), lease, "--nnodes=2", *PATIENT]
    options += [WORKER, "wait:0:4", "pause:1:7"]
    port = free_port()
    a = job.start("a", *options, **COLD)
    job.until(lambda: any("/nodes/" in key for key in etcd.keys(job.id)))
    b = job.start("b", *options, TORCH_NPU_LAUNCHER_METRICS_PORT=port, **COLD)
    first = job.working(2)
    c = job.start("c", *options, **COLD)
    job.until_said(c, "spare")
    job.until(lambda: job.notes("waiting"))
    assert letters(job.notes("waiting")) == "a"
    assert series(fetch(port), "launcher_useful_seconds_total")[()] > 0

    lost = a.processes()
    for each in (signal.SIGSTOP, number):  # So that none sees another go.
        for process in lost:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(each)
    second = job.working(2, after=generation_of(first))
    assert (letters(second), kept(first, second)) == ("bc", [False, True])
    assert second[0]["done"] in (2, 3)
    if number == signal.SIGSTOP:
        assert "Root cause: unreachable: culprit rank 0" in b.outcome().stderr
        for process in lost:
            process.resume()
        job.until_said(a, "waits as a spare")
        assert not psutil.pid_exists(first[0]["pid"])
    job.touch("finish")
    assert_exits(0, b, c)
    assert final_losses(job) == undisturbed and len(job.notes("working")) == 4


@pytest.mark.parametrize("saves", [True, False])
def test_sigterm_spares_the_children_of_a_worker_until_it_has_saved(job, saves):
    script = job.folder / "script.py"
    script.write_text(WITH_A_CHILD)
    node = job.start("a", script, job.folder, int(saves), **COLD)
    job.until(lambda: (job.folder / "ready").exists())
    node.process.terminate()
    assert node.wait().status == 128 + signal.SIGTERM
    assert (job.folder / "child").read_text() == ("0" if saves else "-15")


@long
def test_a_worker_whose_rank_or_world_changes_is_replaced_and_reads_the_folder(job, etcd):
    options = [*job.rendezvous("etcd-v3", etcd=etcd), "--rdzv-conf=last_call_timeout=200"]
    options += ["--nnodes=1:2", *PATIENT, WORKER, "wait:1:7"]
    nodes = {each: job.start(each, *options, CHECKPOINTS=job.folder / "saved") for each in "ab"}
    first = job.working(2)
    job.until(lambda: job.notes("waiting") and (job.folder / "saved/step-6").exists())
    for process in nodes.pop(letters(first[1:])).processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    (second,) = job.working(1, after=generation_of(first))
    assert second["pid"] != first[0]["pid"] and second["done"] == 6
    assert_exits(0, *nodes.values())


@long
def test_prometheus_answers_the_dashboards_panel_of_useful_time(job):
    dashboard = json.loads((CHECKOUT / "deploy/grafana-dashboard.json").read_text())
    (panel,) = (each for each in dashboard["panels"] if "useful" in each["title"])
    query = panel["targets"][0]["expr"].replace("$run_id", job.id)
    port = free_port()
    options = [f"--rdzv-id={job.id}", "--nproc-per-node=2", "--max-restarts=1"]
    example = [CHECKOUT / "examples/train_fsdp2.py", "--layers=1", "--steps=1000000"]
    job.start("a", *options, *example, TORCH_NPU_LAUNCHER_METRICS_PORT=port, **COLD)
    with prometheus(job.folder, free_port(), port) as api:
        query = query.replace("$__rate_interval", "10s")
        job.until(lambda: api("query", query=f"{query} > 0")["result"])


@long
def test_under_torchrun_the_memory_outlives_the_workers_and_ends_with_the_agent(job, undisturbed):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", WORKER]
    env = {"TORCH_NPU_GENERATION": 0, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    assert_exits(0, job.start("a", *options, "kill:1:4", launcher=torchrun, **env))
    assert job.notes("working")[-1]["done"] in (2, 3)
    assert final_losses(job) == undisturbed
