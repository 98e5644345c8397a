import json
import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from programs import free_port

import torch_npu
from launcher.jobs import HCCL, IDLE, values
from torch_npu_launcher import run
from torch_npu_launcher.util._console import LaunchError
from torch_npu_launcher.workers import _standby, _store

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def test_orphans_that_ignore_sigterm_end_with_their_attempt_and_strangers_live(job):
    (job.folder / "pids").mkdir()
    # The stranger is the launcher's own child, as after `helper & exec torch_npu_run`.
    shell = ["sh", "-c", 'setsid sleep 600 & echo $! > "$JOB_FOLDER/stranger"; exec "$@"', "sh"]
    options = ["--nproc-per-node=2", "--max-restarts=1", HCCL, "exit"]
    node = job.start("a", *options, before=shell, STUBBORN_CHILDREN=1)
    for note in job.working(2) + job.notes("child"):
        job.touch(f"pids/{note['pid']}")
    assert len(os.listdir(job.folder / "pids")) == 4
    job.touch("go")

    job.working(2, after=0)
    assert [note["alive"] for note in job.notes("starting", 1)] == [[], []]
    assert [note["sum"] for note in job.notes("child", 1)] == [1024, 1024]
    node.process.terminate()
    assert node.process.wait(120) == 128 + signal.SIGTERM
    # Device memory is a memory file, which goes with the last process that has it.
    assert [each.pid for each in node.processes()] == [int((job.folder / "stranger").read_text())]
    assert "Root cause: dead: culprit rank 1" in node.outcome().stderr


@pytest.mark.long
def test_as_pid_1_it_ends_its_own_orphans_and_spares_those_of_others(job):
    container = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"], timeout=60, check=False).returncode:
        pytest.skip("this machine gives no pid namespace")
    # The stranger comes late and with a session of its own, as after `kubectl exec`.
    visitor = '(until [ -e "$JOB_FOLDER/visit" ]; do sleep 0.1; done; setsid sleep 601 &) &'
    worker = f'(setsid sleep "70$TORCH_NPU_GENERATION" &); exec {sys.executable} {IDLE}'
    before = [*container, "sh", "-c", f'{visitor} exec "$@"', "sh"]
    node = job.start("a", "--max-restarts=1", "--no-python", "sh", "-c", worker, before=before)
    job.working(1)
    (launcher,) = psutil.Process(node.process.pid).children()

    def adopted():
        found = psutil.process_iter(["ppid", "cmdline"])
        ours = [each for each in found if each.info["ppid"] == launcher.pid]
        return {" ".join(each.info["cmdline"] or ()): each for each in ours}

    job.touch("visit")
    job.until(lambda: {"sleep 601", "sleep 700"} <= adopted().keys())
    adopted()[f"{sys.executable} {IDLE}"].kill()
    job.working(1, after=0)
    assert adopted().keys() & {"sleep 601", "sleep 700"} == {"sleep 601"}
    job.touch("finish")
    assert node.wait().status == 0, job


@pytest.mark.parametrize(
    ("stuck", "bug"),
    [("frozen", "mismatch"), pytest.param("stalled", "deadlock", marks=pytest.mark.long)],
)
def test_a_stuck_rank_means_a_restart_and_a_repeated_bug_a_stop(job, stuck, bug):
    job.touch("go")
    options = ["--nproc-per-node=2", "--max-restarts=9", "--shutdown-timeout=500"]
    env = {"TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": 6, "TORCHELASTIC_ERROR_FILE": job.folder / "error"}
    outcome = job.start("a", *options, HCCL, stuck, bug, bug, **env).wait()
    causes = [line for line in outcome.stderr.splitlines() if "Root cause" in line]
    assert [line.split(": ")[2] for line in causes] == [stuck, bug, bug], outcome
    assert "culprit rank 1" in causes[0]
    assert outcome.status == 1 and len(job.notes("working")) == 6
    assert "a bug in the program" in outcome.stderr.splitlines()[-1]
    assert "a bug in the program" in (job.folder / "error").read_text()


def test_it_listens_on_loopback_takes_torchruns_options_and_leaves_nothing_if_killed(job):
    options = ["--nproc_per_node=2", "--enable_tiered_parallel_tcpstore", "True", "--role=r"]
    options += [
        "--virtual-local-rank",
        "--max-restarts=1",
        "--tee=1",
        f"--log-dir={job.folder}/logs",
    ]
    command = f'echo "hello $1"; sleep 600 & exec {sys.executable} {IDLE}'
    options += ["--no-python", "sh", "-c", command, "sh", "${local_rank}"]
    node = job.start("a", *options, ASCEND_RT_VISIBLE_DEVICES="5, 3")
    first = job.working(2)
    assert values(first, "LOCAL_RANK") == ["0", "0"]
    assert values(first, "ASCEND_RT_VISIBLE_DEVICES") == ["5", "3"]
    node.wait_for_output("[r1]:hello 1")
    launcher = psutil.Process(node.process.pid)
    listening = [each.laddr.ip for each in launcher.net_connections() if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
    assert not [each for each in launcher.memory_maps() if "memfd" in each.path]

    os.kill(first[1]["pid"], signal.SIGKILL)
    assert values(job.working(2, after=0), "TORCHELASTIC_RESTART_COUNT") == ["1", "1"]
    assert f"Root cause: exit: rank 1 (node {job.name('a')}" in node.outcome().stderr
    assert len(list(job.folder.glob("logs/*/attempt_*/*/stdout.log"))) == 4
    node.process.kill()
    node.wait()


SELF_PORTRAIT = '''"""Doc."""
import atexit, json, os, sys
import torch
def portrait():
    main = sys.modules["__main__"]
    return [
        sys.argv, sys.orig_argv, sys.path, __file__, __name__, __doc__, __spec__, __package__,
        sorted(vars(main)), main.portrait is portrait, os.environ["RANK"], sys.stdout.write_through,
        sorted(set(os.environ)), os.getsid(0) == os.getpid(), len(os.listdir("/proc/self/fd")),
    ]
stood_by = "_standby" in open("/proc/self/cmdline").read()
atexit.register(lambda: print(json.dumps(portrait()), stood_by))
sys.exit(3)
'''


@pytest.mark.long
def test_a_script_sees_the_same_in_an_interpreter_that_stood_by(job):
    script = job.folder / "script.py"
    script.write_text(SELF_PORTRAIT)
    options = ["--max-restarts=1", f"--log-dir={job.folder}/logs", "--redirects=1"]
    options += [script, "a b", "${local_rank}"]
    outcome = job.start("a", *options).wait()
    assert outcome.status == 1 and "exited with status 3" in outcome.stderr, outcome
    warm = next(job.folder.glob("logs/*/attempt_0/0/stdout.log")).read_text()
    options[1] = f"--log-dir={job.folder}/cold"
    job.start("a", *options[1:]).wait()
    cold = next(job.folder.glob("cold/*/attempt_0/0/stdout.log")).read_text()
    assert warm.endswith(" True\n") and cold.endswith(" False\n")
    assert warm.removesuffix("True\n") == cold.removesuffix("False\n")


def test_a_standby_whose_imports_have_failed_starts_anew_with_the_workers_arguments(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/torch.py").write_text("import os\nos.environ['IS_WORKER']")
    (tmp_path / "script.py").write_text("import sys, torch\nprint(sys.argv[1:])")
    order = {"env": {"IS_WORKER": ""}, "stdout": "", "stderr": "", "arguments": ["3"]}
    command = [sys.executable, _standby.__file__, "0", tmp_path / "script.py", "${local_rank}"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "lib")}
    output = subprocess.check_output(command, input=json.dumps(order).encode(), env=env, timeout=60)
    assert output == b"['3']\n"


@pytest.mark.parametrize(
    ("source", "early"),
    [
        ("\ufeffimport os\r\nimport torch.nn as nn\r\nx = 1\r\nimport numpy", 2),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport torch", 0),
        ("import setup_paths\nimport torch", 0),
        ("import torch\nimport random\nimport torch.fx", 1),  # The script's own random.py.
        ("import torch\nfrom . import x\nimport torch.fx", 1),
        ("import torch\n(", 0),
    ],
)
def test_only_the_imports_that_come_first_anyway_are_done_early(tmp_path, source, early):
    (tmp_path / "random.py").touch()
    (tmp_path / "script.py").write_bytes(source.encode())
    assert len(_standby.leading_imports(str(tmp_path / "script.py"))) == early


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (["--nnodes=two"], {}, "--nnodes must be N or MIN:MAX"),
        (["--nnodes=3:2"], {}, "min_nodes"),
        (["--nnodes=2", "--standalone"], {}, "--standalone is for one node"),
        (["--nproc-per-node=0"], {}, "at least 1"),
        (["--max-restarts=-1"], {}, "max_restarts"),
        (["--monitor-interval=0"], {}, "must be positive"),
        (["--signals-to-handle=SIGTERM,SIGKILL"], {}, "'SIGKILL' is no signal that can be"),
        (["--nnodes=2", "--node-rank=2"], {}, "--node-rank must be from 0 to 1"),
        (["--virtual-local-rank", "--nproc-per-node=2"], {VISIBLE: "4"}, "no device for rank 1"),
        (["--rdzv-endpoint=127.0.0.1"], {}, "has no port"),
        ([], {"TORCH_NPU_WARM_START": "perhaps"}, "TORCH_NPU_WARM_START"),
        (["--preflight"], {"TORCH_NPU_PREFLIGHT_SEC": "soon"}, "TORCH_NPU_PREFLIGHT_SEC='soon'"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(monkeypatch, options, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        run._plan(run._parser().parse_args([*options, "script.py"]))


@pytest.mark.parametrize(
    ("options", "is_alone"),
    [
        ([], True),
        (["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"], True),
        (["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--nnodes=1:2"], False),
        (["--rdzv-backend=etcd-v3", "--rdzv-endpoint=localhost:2379"], False),
    ],
)
def test_a_node_that_no_other_can_replace_is_known_as_alone(options, is_alone):
    assert run._choose_rendezvous(run._parser().parse_args([*options, "script.py"])) == is_alone


@pytest.mark.long
def test_two_jobs_without_an_id_on_one_c10d_endpoint_both_run(job):
    options = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", IDLE]
    nodes = [job.start(letter, *options) for letter in "ab"]
    job.until(lambda: len(job.notes("working")) == 2)
    job.touch("finish")
    assert [node.wait().status for node in nodes] == [0, 0], job


@pytest.mark.long
def test_a_local_addr_that_this_node_lacks_is_named(job):
    wrong = "::1%unplugged"  # Refused without a lookup.
    outcome = job.start("a", *job.rendezvous("c10d"), f"--local-addr={wrong}", IDLE).wait()
    last = outcome.stderr.splitlines()[-1]
    assert outcome.status == 1 and f"cannot reach itself as {wrong}" in last, outcome
    assert "--local-addr" in last and not job.notes("working")


@pytest.mark.long
def test_the_wait_for_a_local_addr_that_never_answers_ends(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        def served_elsewhere(host, port, is_server, timeout):
            return dist.TCPStore(*deaf.getsockname(), timeout=timeout)

        monkeypatch.setattr(_store, "ParallelStore", served_elsewhere)
        monkeypatch.setattr(_store, "_CONNECT_SECONDS", 1)
        with pytest.raises(LaunchError, match=r"timed out after 1000ms.*Check --local-addr"):
            _store.serve("127.0.0.1")


def test_parallel_store_is_a_store_that_listens_where_it_is_told():
    port, timeout = free_port(), timedelta(seconds=60)
    server = torch_npu.distributed.ParallelStore(
        "127.0.0.1", port, is_server=True, multi_tenant=True
    )
    tenant = torch_npu.distributed.ParallelStore(port=port, is_server=True, multi_tenant=True)
    with pytest.warns(UserWarning, match="no tiers"):
        client = torch_npu.distributed.ParallelStore(port=port, enable_tiered=True, timeout=timeout)
    dist.PrefixStore("job", server).set("key", "value")
    assert client.get("job/key") == tenant.get("job/key") == b"value"
    assert (client.add("n", 2), server.add("n", 3), client.timeout) == (2, 5, timeout)
    socket.create_server(("127.0.0.2", port)).close()  # Taken, if it listened everywhere.
    with pytest.raises(OSError, match="in use"):
        torch_npu.distributed.ParallelStore(port=port, is_server=True)
    with pytest.raises(ValueError, match="port must be"):
        torch_npu.distributed.ParallelStore(port=70000)
