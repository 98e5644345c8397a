"""What somebody who can reach a launcher's ports, and lacks the job's secret, can do."""

import base64
import os
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousStateError

from launcher.jobs import HCCL, IDLE, assert_exits, letters, pid_on, values
from torch_npu._C._distributed_c10d import AuthenticatedStore
from torch_npu_launcher import run as launcher
from torch_npu_launcher.rendezvous._c10d import JsonBackend
from torch_npu_launcher.rendezvous._key_exchange import exchange_key
from torch_npu_launcher.state._codec import encode
from torch_npu_launcher.state._policy import Decision, NodeReport, RunState

pytestmark = pytest.mark.slow

SECRET = "TORCH_NPU_JOB_SECRET"
COLD = {"TORCH_NPU_WARM_START": 0}
long = pytest.mark.long


def contents(store):
    return {key: store.get(key) for key in store.list_keys()}


def secret_of(notes):
    (secret,) = set(values(notes, SECRET))
    return secret


def assert_hidden(secret, places):
    forms = [secret.encode(), base64.b64encode(secret.encode())]
    forms += [bytes.fromhex(secret)] if re.fullmatch("[0-9a-f]{64}", secret) else []
    assert not [name for name, data in places.items() for form in forms if form in data]


class Trap:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return Path.touch, (self._path,)


def test_a_rounds_key_reaches_its_nodes_and_cannot_be_read_from_the_store():
    def exchange(store):
        with ThreadPoolExecutor(3) as pool:
            (key,) = set(pool.map(lambda index: exchange_key(store, index, 3, 120), range(3)))
        return key

    key = exchange(store := dist.HashStore())
    assert re.fullmatch("[0-9a-f]{64}", key) and key != exchange(dist.HashStore())
    assert len(contents(store)) == 4
    assert_hidden(key, contents(store))
    assert exchange_key(store, 1, 3, 0.1) is None  # For one who comes later.


def test_the_c10d_state_is_never_unpickled_and_is_put_back(tmp_path):
    backend = JsonBackend(store := dist.HashStore())
    pickled, token = backend.get_state()
    (state := pickle.loads(pickled)).round = 7
    *_, token, has_set = backend.set_state(pickle.dumps(state), token)
    assert has_set and not backend.set_state(pickled, b"stale")[2]
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    endless = token.replace(b'"deadline": null', b'"deadline": 1e99')
    for forged in (trap, base64.b64encode(trap), endless, b"[" * 10**5):
        store.set("launcher/state", forged)
        assert pickle.loads(backend.get_state()[0]).round == 7
        assert store.get("launcher/state") == token
    store.delete_key("launcher/state")
    state.round = 8
    assert backend.set_state(pickle.dumps(state), token)[2]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("backend", "given"),
    [
        ("static", None),
        pytest.param("static", "open sesame", marks=long),
        pytest.param("c10d", None, marks=long),
        pytest.param("c10d", "open sesame", marks=long),
    ],
)
def test_a_stranger_learns_no_secret_and_forges_nothing_in_a_generation(job, backend, given):
    options = ["--nnodes=2", "--max-restarts=1", f"--log-dir={job.folder}/logs", "--tee=3", IDLE]
    env = {SECRET: given, "TORCHELASTIC_ERROR_FILE": job.folder / "error", **COLD}
    nodes = [job.start("ab"[at], *job.rendezvous(backend, at), *options, **env) for at in range(2)]
    first = job.working(2)
    stranger = dist.TCPStore("127.0.0.1", job.port)
    places = contents(stranger)
    for process in (each for node in nodes for each in node.processes()):
        places[f"pid {process.pid}"] = " ".join(process.cmdline()).encode()

    (beat,) = job.until(lambda: [key for key in stranger.list_keys() if key.endswith("/beat/0")])
    folder = beat.removesuffix("beat/0")
    for key in stranger.list_keys():
        stranger.set(key, "defaced")
    stranger.set(folder + "over", "1")
    stranger.set(folder + "alarm", "1")
    stranger.set(folder + "end/0", encode(NodeReport("failed", True, "forged")))
    stranger.set(folder + "end/agreed", encode(Decision("succeed", RunState("forged"))))
    for _ in range(3):  # By then both have looked.
        last = stranger.get(beat)
        job.until(lambda last=last: stranger.get(beat) != last)
    assert len(job.notes("working")) == 2 and not job.notes("terminated")

    os.kill(pid_on(first, "b"), signal.SIGKILL)
    second = job.working(2, after=0)
    os.kill(pid_on(second, "b"), signal.SIGKILL)
    assert_exits(1, *nodes)
    for at, node in enumerate(nodes):
        places[f"output {at}"] = (said := str(node.outcome())).encode()
        assert f"blame 1 of 3 for node {job.name('b')}" in said and "forged" not in said, job
    files = [job.folder / "error", *job.folder.glob("logs/**/*.*")]
    places |= {str(path): path.read_bytes() for path in files}
    secrets = [secret_of(first), secret_of(second)]
    assert secrets == [given] * 2 if given else secrets[0] != secrets[1]
    for secret in secrets:
        assert_hidden(secret, places)


@long
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_only_a_launcher_with_the_given_secret_can_take_a_free_place(job, backend):
    def start(letter, index, secret):
        options = [*job.rendezvous(backend, index), "--nnodes=2", IDLE]
        return job.start(letter, *options, **{SECRET: secret})

    a = start("a", 0, "open sesame")
    job.until_said(a, "waiting")
    store = dist.TCPStore("127.0.0.1", job.port)
    job.until(lambda: any("fingerprint" in key for key in store.list_keys()))
    for stranger in (start("x", 1, None), start("y", 1, "open barley")):
        job.until_said(stranger, f"this node's {SECRET} is not that of the run")
    b = start("b", 1, " open sesame\n")
    assert letters(notes := job.working(2)) == "ab" and secret_of(notes) == "open sesame"
    job.touch("finish")
    assert_exits(0, a, b)


@long
def test_what_ranks_and_link_probes_put_in_the_workers_store_is_signed_and_holds_no_secret(job):
    options = ["--nnodes=2", "--preflight", HCCL]
    nodes = [job.start("ab"[at], *job.rendezvous("static", at), *options) for at in range(2)]
    notes = job.working(2)
    store = dist.TCPStore("127.0.0.1", int(notes[0]["env"]["MASTER_PORT"]))
    assert_hidden(secret_of(notes), seen := contents(store))
    signed = AuthenticatedStore(store, secret_of(notes))
    probes = [key for key in seen if key.startswith("preflight/")]
    assert probes and signed.check(probes)
    assert any(signed.check([key]) for key in seen.keys() - probes)
    job.touch("finish")
    assert_exits(0, *nodes)


def test_etcd_hands_each_round_a_new_secret(run):
    nodes, secrets = [run.node(2), run.node(2)], []
    for _ in range(2):
        run.rendezvous(*nodes)
        (secret,) = {node.secret for node in nodes}
        secrets.append(secret)
    assert re.fullmatch("[0-9a-f]{64}", secrets[0]) and secrets[0] != secrets[1]


def test_a_given_secret_stays_out_of_etcd_and_a_node_with_another_is_refused(run, monkeypatch):
    monkeypatch.setenv(SECRET, "open sesame")
    run.rendezvous(member := run.node(1))
    assert member.secret == "open sesame"
    pairs = run.etcd.post("kv/range", {"key": "AA==", "range_end": "AA=="})["kvs"]
    stored = {pair["key"]: base64.b64decode(pair.get("value", "")) for pair in pairs}
    assert_hidden("open sesame", stored)
    for other in ("open barley", ""):
        monkeypatch.setenv(SECRET, other)
        with pytest.raises(RendezvousStateError, match=f"the run with its id has .*{SECRET}"):
            run.node(1).next_rendezvous()
    assert member.num_nodes_waiting() == 0


@long
def test_torchrun_on_etcd_hands_out_the_secret_and_serves_the_workers_store(job, etcd):
    options = [*job.rendezvous("etcd-v3", etcd=etcd), "--nnodes=2", IDLE]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    nodes = [
        job.start(letter, *options, launcher=torchrun, TORCH_NPU_GENERATION=0) for letter in "ab"
    ]
    notes = job.working(2)
    assert re.fullmatch("[0-9a-f]{64}", secret_of(notes))
    assert values(notes, "TORCHELASTIC_USE_AGENT_STORE") == ["True"] * 2
    sockets = psutil.Process(notes[0]["pid"]).parent().net_connections()
    port = int(notes[0]["env"]["MASTER_PORT"])
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]
    job.touch("finish")
    assert_exits(0, *nodes)
    assert_hidden(secret_of(notes), {"output": repr(job).encode()})


@pytest.mark.parametrize(
    ("options", "secret", "is_open"),
    [
        ("--nnodes=2 --master-addr=node0 --max-restarts=1", "", True),
        ("--nnodes=2 --master-addr=node0 --max-restarts=1", "ours", False),
        ("--nnodes=2 --master-addr=node0", "", False),
        ("--nnodes=2 --max-restarts=1", "", False),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node0", "", True),
        ("--nnodes=2 --rdzv-backend=etcd-v3 --rdzv-endpoint=a:1,b:1 --rdzv-id=1", "", False),
    ],
)
def test_a_run_that_would_take_any_substitute_says_so(monkeypatch, options, secret, is_open):
    monkeypatch.setenv(SECRET, secret)
    args = launcher._parser().parse_args([*options.split(), "script.py"])
    is_alone = launcher._choose_rendezvous(args)
    config, *_ = launcher.torchrun.config_from_args(args)
    limits = launcher._options(args, config, is_alone).limits
    assert launcher._admits_anybody(config, limits) == is_open
