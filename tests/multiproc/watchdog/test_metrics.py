"""Metrics and `torch-npu status` on real jobs."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.parse
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from programs import CHECKOUT, Program, eventually, free_port, run, torchrun
from scrapes import TORCH_NPU, exporter, fetch, prometheus_program, promtool, series

from multiproc.harness import run_ranks
from multiproc.verdicts import die, monitor_pid

TRAINING = """
import os, time, torch, torch.distributed as dist
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
data = torch.zeros(256, device="npu")
dist.all_reduce(data)
os.write(1, f"rank {dist.get_rank()} is process {os.getpid()}\\n".encode())
while True:
    dist.all_reduce(data)
    data[0].item()
    time.sleep(0.02)  # A step's work.
"""


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def env(tmp_path, port):
    return {"TMPDIR": str(tmp_path), "TORCH_NPU_METRICS_PORT": str(port)}


@contextmanager
def training(tmp_path, env, *options):
    """Two ranks under torchrun. Gives the program and the run id."""
    script, run_id = tmp_path / "train.py", uuid.uuid4().hex
    script.write_text(TRAINING)
    with Program(torchrun(2, f"--rdzv-id={run_id}", *options, script), env) as job:
        job.wait_for_output("is process", 2)
        yield job, run_id


def pid_of(job, rank):
    return int(re.findall(rf"rank {rank} is process (\d+)", job.outcome().stdout)[-1])


def test_counters_are_exact_after_synchronize(env, port):
    def body(me):
        pair = dist.new_group([0, 1])
        data = torch.ones(100, device="npu")
        for step in range(1, 6):
            for _ in range(7):
                dist.all_reduce(data, async_op=True)
            torch.npu.synchronize()
            counts = series(fetch(port), "collectives_total", "op", rank=str(me.rank))
            assert counts == {"all_reduce": 7 * step}
        dist.all_gather_single(torch.empty(300, device="npu"), data)
        if me.rank < 2:
            dist.broadcast(data, 0, pair)
            (dist.recv if me.rank else dist.send)(data[:10], 1 - me.rank)
        dist.barrier()
        torch.npu.synchronize()
        me.meet("done")
        page = fetch(port), torch.npu.memory_allocated()
        me.meet("scraped")
        return page

    page, memory = run_ranks(body, 3, env=env)[0]
    assert series(page, "rank_up", "rank") == {"0": 1, "1": 1, "2": 1}
    counts = series(page, "collectives_total", "group", "op", rank="0")
    assert counts == {
        ("0", "all_reduce"): 35,
        ("0", "all_gather"): 1,
        ("0", "send"): 1,
        ("0", "barrier"): 1,
        ("1", "broadcast"): 1,
    }
    assert series(page, "collective_duration_seconds_count", "group", "op", rank="0") == counts
    sizes = series(page, "collective_bytes_total", "op", rank="0")
    assert (sizes["all_reduce"], sizes["all_gather"], sizes["send"]) == (35 * 400, 400, 40)
    assert series(page, "memory_allocated_bytes", "rank")["0"] == memory
    assert not any(series(page, "collective_pending_seconds", "rank", "group").values())
    promtool("check", "metrics", page=page)


def test_each_node_serves_its_own_ranks(env):
    ports = free_port(), free_port()

    def body(me):
        os.environ["TORCH_NPU_METRICS_PORT"] = str(ports[me.rank // 2])
        torch.npu.set_device(me.rank)
        me.init()
        me.meet("started")
        ranks = list(series(fetch(ports[me.rank // 2]), "rank_up", "rank"))
        me.meet("scraped")
        return ranks

    assert run_ranks(body, 3, nodes="aab", env=env, init=False) == [["0", "1"], ["0", "1"], ["2"]]


def test_the_endpoint_outlives_the_rank_that_started_it(env, port):
    def body(me):
        me.meet("started")
        if me.rank == 0:
            die()
        eventually(
            lambda: series(fetch(port), "rank_up", "rank") == {"0": 0, "1": 1}, "rank 0 to be down"
        )
        return series(fetch(port), "rank_finished", "rank")

    assert run_ranks(body, 2, env=env, killed=[0])[1] == {"0": 0, "1": 0}


def test_the_monitor_takes_an_address_and_does_not_load_torch(env, port):
    def body(me):
        assert series(fetch(port, host="127.0.0.2"), "rank_up", "rank") == {"0": 1}
        return Path(f"/proc/{monitor_pid()}/maps").read_text()

    (maps,) = run_ranks(body, 1, env=env | {"TORCH_NPU_METRICS_ADDR": "127.0.0.2"})
    assert "msgspec" in maps and "libtorch" not in maps


def test_a_rank_that_holds_the_gil_is_up_and_suspect(env, port, tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)

    def body(me):
        import ctypes

        if me.rank == 0:
            ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY)  # Blocks, and keeps the GIL.
        work = dist.all_reduce(torch.ones(1, device="npu"), async_op=True)
        page = None
        if me.rank == 1:
            work.wait()
            eventually(lambda: series(fetch(port), "rank_suspect", "rank"), "a suspect")
            page = fetch(port)
            gate.write_text("")
        torch.npu.synchronize()
        eventually(lambda: not series(fetch(port), "rank_suspect", "rank"), "the warning to end")
        me.meet("recovered")
        return page

    page = run_ranks(body, 2, env={**env, "TORCH_HCCL_STALL_WARN_SEC": "1"})[1]
    assert series(page, "rank_suspect", "rank", "kind") == {("0", "stalled"): 1}
    assert series(page, "rank_up", "rank") == {"0": 1, "1": 1}
    pending = series(page, "collective_pending_seconds", "rank")
    assert pending["0"] == 0 < pending["1"]


def test_a_new_default_group_gets_the_port_back(env, port):
    def body(me):
        torch.npu.set_device(me.rank)
        store = me.store
        for attempt in range(1, 4):
            me.store = dist.PrefixStore(str(attempt), store)
            me.init()
            for _ in range(attempt):
                dist.barrier()
            torch.npu.synchronize()
            me.meet("done")
            counts = series(fetch(port), "collectives_total", "rank")
            assert counts == {"0": attempt, "1": attempt}
            me.meet("scraped")
            dist.destroy_process_group()

    run_ranks(body, 2, env=env, init=False)


@pytest.mark.parametrize("setting", ["taken", "http", "0"])
def test_an_unusable_port_only_warns(env, port, tmp_path, setting):
    def body(me):
        import warnings

        warnings.simplefilter("error", UserWarning)
        log = tmp_path / f"{me.rank}.log"
        torch.npu.set_device(me.rank)
        with log.open("w") as sys.stderr:
            me.init()
        sys.stderr = sys.__stderr__
        data = torch.ones(1, device="npu")
        dist.all_reduce(data)
        return data.item(), log.read_text()

    if setting != "taken":
        env["TORCH_NPU_METRICS_PORT"] = setting
    with socket.create_server(("127.0.0.1", port)):
        (total, warning), other = run_ranks(body, 2, env=env, init=False)
    assert total == 2 and other == (2, "")
    cause = f"{port}: Address already in use" if setting == "taken" else "is not a port number"
    assert cause in warning and "TORCH_NPU_METRICS_PORT" in warning


def test_a_killed_job_leaves_no_endpoint_open_pipe_or_board(env, port):
    program = f"""if True:
        import os, torch, torch.distributed as dist, urllib.request
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        import psutil
        from torch_npu_watchdog.rank import job
        (monitor,) = psutil.Process().children()
        print(monitor.pid, job.current().board, flush=True)
        os.kill(os.getpid(), {signal.SIGKILL})
    """
    outcome = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | env, capture_output=True, timeout=120
    )
    assert outcome.returncode == -signal.SIGKILL, outcome.stderr
    pid, board = outcome.stdout.split()
    with suppress(psutil.NoSuchProcess):
        eventually(
            lambda: psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE, "the monitor to end"
        )
    socket.create_server(("127.0.0.1", port)).close()
    assert not os.path.exists(board)


def test_a_restarted_job_gets_its_port_back_and_the_exporter_keeps_the_verdict(env, port, tmp_path):
    with exporter(tmp_path) as exporter_port:
        with training(tmp_path, env, "--max-restarts=1") as (job, run_id):
            os.kill(pid_of(job, 1), signal.SIGKILL)
            job.wait_for_output("is process", 4)
            for page in (fetch(port), fetch(exporter_port)):
                assert series(page, "rank_up", "rank", run_id=run_id) == {"0": 1, "1": 1}
            assert not series(fetch(port), "rank_suspect")
            job.process.terminate()
            job.wait()
        page = fetch(exporter_port)
    assert not series(page, "rank_up", run_id=run_id)
    assert series(page, "rank_suspect", "rank", "kind", run_id=run_id) == {("1", "dead"): 1}


@contextmanager
def prometheus(tmp_path, target_port, launcher_port):
    """A server with our alert rules. Gives a function that calls its API."""
    configuration = (CHECKOUT / "deploy/prometheus.yml").read_text()
    configuration = configuration.replace("5s", "1s").replace("9479", str(target_port))
    configuration = configuration.replace(":9480", f":{launcher_port}")
    configuration = configuration.replace("alerts.yml", f'"{CHECKOUT}/deploy/alerts.yml"')
    (tmp_path / "prometheus.yml").write_text(configuration)
    port = free_port()
    command = [
        prometheus_program("prometheus"),
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def api(path, **parameters):
        answer = fetch(port, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        return json.loads(answer)["data"]

    with Program(command) as server:
        server.wait_for_output("ready to receive web requests", stream="stderr")
        yield api


def test_prometheus_alerts_on_a_frozen_rank_and_answers_the_dashboard(env, port, tmp_path):
    dashboard = json.loads((CHECKOUT / "deploy/grafana-dashboard.json").read_text())
    with prometheus(tmp_path, port, free_port()) as api, training(tmp_path, env) as (job, run_id):
        eventually(
            lambda: api("query", query="rate(torch_npu_collectives_total[1m]) > 0")["result"],
            "a rate of collectives",
        )
        assert not api("alerts")["alerts"]

        os.killpg(pid_of(job, 0), signal.SIGSTOP)  # torchrun gives each rank its own group.
        (alert,) = eventually(
            lambda: [a for a in api("alerts")["alerts"] if a["state"] == "firing"], "an alert"
        )
        expected = {"alertname": "TorchNpuRankSuspect", "rank": "0", "kind": "frozen"}
        assert alert["labels"] == {**expected, "run_id": run_id, "severity": "warning"}
        assert series(fetch(port), "rank_up", "rank") == {"0": 0, "1": 1}

        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            if "torch_npu_launcher" in target["expr"]:  # The launcher's tests run that one.
                continue
            query = target["expr"].replace("$run_id", run_id).replace("$__rate_interval", "5m")
            results = api("query", query=query)["result"]
            assert results and all(each["value"][1] != "NaN" for each in results), query
        variable = dashboard["templating"]["list"][1]["query"]
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        assert api(f"label/{label}/values", **{"match[]": selector}) == [run_id]

        jobs = json.loads(run([*TORCH_NPU, "status", "--json"], env).stdout)["jobs"]
        ((frozen, waiting),) = (each["ranks"] for each in jobs if each["run_id"] == run_id)
        assert (frozen["state"], frozen["suspect"]) == ("frozen", "frozen")
        assert frozen["pid"] == pid_of(job, 0)
        assert (waiting["state"], waiting["operation"]) == ("waiting", "all_reduce")
        assert "train.py:9" in waiting["site"] and waiting["suspect"] is None
