"""What docs/reference/security.md claims about a job's ranks.

A stranger is played with the plain store, which every rank of a test has, and without the secret.
"""

import contextlib
import hmac
import json
import os
import pickle
import selectors
import signal
import socket
import stat
import sys
import urllib.error
import urllib.request
from datetime import timedelta
from pathlib import Path

import msgspec
import psutil
import pytest
import torch
import torch.distributed as dist
from programs import CHECKOUT, eventually, free_port, run, torchrun
from scrapes import fetch
from torch._C._distributed_c10d import HashStore
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _BackendRendezvousStateHolder

from multiproc.harness import run_ranks
from multiproc.verdicts import (
    die,
    error_of,
    freeze,
    gist,
    incidents,
    monitor_pid,
    ones,
    stderr_so_far,
    store_on_rank_0,
    sum_of_ones,
)
from torch_npu._C._distributed_c10d import AuthenticatedStore, ProcessGroupHCCL
from torch_npu.distributed import watchdog
from torch_npu.distributed.hccl import _network
from torch_npu_watchdog.board import folders
from torch_npu_watchdog.board.records import Incident, Roster
from torch_npu_watchdog.monitor import messages
from torch_npu_watchdog.monitor.connection import Connection
from torch_npu_watchdog.rank import job

SECRET = "correct horse battery staple"
VERDICT = (CHECKOUT / "tests/samples/incident-sample-1-node0.json").read_bytes()
NOBODY = 65534


def contents(store, part="/hccl/"):
    """Without waiting for a key that has gone meanwhile."""
    found = {key: store.compare_set(key, "?", "?") for key in store.list_keys() if part in key}
    return {key: value for key, value in found.items() if value != b"?"}


def tell_monitor(secret, incident):
    """Plays the job's last node, with the roster's salt, which a reader of the store can have."""
    roster = folders.read_record(Roster, job.current().board / "roster.json")
    key = hmac.digest(secret.encode(), f"{roster.job} {roster.salt}".encode(), "sha256")
    with selectors.DefaultSelector() as selector:
        sock = socket.create_connection((roster.nodes[0].address, roster.nodes[0].port))
        heard = []
        link = Connection(selector, sock, key, True, lambda _, m: heard.append(m), lambda: None)
        link.send(messages.encode(messages.Digest(1, 0, 0, False, {})))
        link.send(
            messages.encode(messages.Announcement(msgspec.json.decode(incident, type=Incident)))
        )
        while link.is_open and not heard:
            ((ready, events),) = selector.select(60)
            ready.data(events)
        link.close()
    return bool(heard)


@pytest.mark.parametrize(
    ("secret", "guess"),
    [(SECRET, SECRET), ("", ""), (SECRET, ""), (SECRET, "a guess")],
    ids=["with the secret", "if there is none", "without it", "with another"],
)
def test_who_can_stop_a_job_through_its_monitor(env, tmp_path, secret, guess):
    def body(me):
        monitor_pid()
        me.meet("joined")
        if me.rank == 0:
            assert tell_monitor(guess, VERDICT) == (guess == secret)
        me.meet("told")
        if guess == secret:
            return gist(error_of(lambda: eventually(lambda: sum_of_ones() != 2, "an error")))
        return sum_of_ones(), incidents(tmp_path)

    results = run_ranks(body, 2, nodes="ab", env={**env, "TORCH_NPU_JOB_SECRET": secret})
    assert results == [("mismatch", [2]) if guess == secret else (2, [])] * 2


def test_a_running_job_leaves_its_store_alone():
    def body(me):
        assert sum_of_ones() == 2
        monitor_pid()
        me.meet("joined")
        return contents(me.store, "watchdog/")

    assert run_ranks(body, 2, nodes="ab") == [{}, {}]


@pytest.mark.both_drivers
@pytest.mark.parametrize(("prefix", "is_watched"), [("watchdog/", 1), ("hccl/", 0)])
def test_ranks_that_wait_for_a_late_one_outlast_deleted_and_replayed_keys(prefix, is_watched):
    def body(me):
        torch.npu.set_device(me.rank)
        recorded = {}
        for late in 2, 0:
            me.meet(f"round {late}")
            if me.rank == late:
                others = [f"{prefix}greeting/{rank}" for rank in range(3) if rank != late]
                me.store.wait(others)
                recorded = {key: me.store.get(key) for key in others}
                for key in contents(me.store, prefix):
                    me.store.delete_key(key.removeprefix("/"))
                me.store.wait(others)
                if late == 2:
                    me.store.set("old greeting", recorded[f"{prefix}greeting/1"])
                else:
                    me.store.set(f"{prefix}greeting/1", me.store.get("old greeting"))
                    me.store.set(f"{prefix}greeting/2", recorded[f"{prefix}greeting/1"])
            backend = ProcessGroupHCCL(me.store, me.rank, me.size, timedelta(seconds=60))
            backend.allreduce([data := ones(1)]).wait()
            assert data.item() == 3
            del backend

    run_ranks(body, 3, init=False, env={"TORCH_NPU_WATCHDOG": is_watched})


@pytest.mark.cann_only
@pytest.mark.parametrize("deed", ["delete", "inflate", "put back"])
def test_ranks_that_wait_to_connect_outlast_changes_to_their_counter(deed):
    def body(me):
        def counters():
            return {k: v for k, v in contents(me.store, "/link/").items() if k.endswith("/-1")}

        if me.rank == 1:
            me.wait_for("rank 0 counted")
        if me.rank == 2:
            ((key, first),) = eventually(counters, "a counter").items()
            me.announce("rank 0 counted")
            eventually(lambda: counters()[key] != first, "the counter to change")
            if deed == "delete":
                me.store.delete_key(key)
            else:
                me.store.set(key, first if deed == "put back" else "3")
            # The count is a token, the number of writes and the sum.
            signed = AuthenticatedStore(me.store, SECRET)
            eventually(
                lambda: signed.compare_set(key, "?", "?").endswith(b" 2 2"),
                "the counter to be restored",
            )
            assert not contents(me.store, "/root")  # Nobody has gone on without this rank.
        return sum_of_ones()

    assert run_ranks(body, 3, env={"TORCH_NPU_JOB_SECRET": SECRET}) == [3] * 3


@pytest.mark.parametrize("other", ["another secret", ""])
def test_ranks_with_different_secrets_are_told_so(env, tmp_path, other):
    def body(me):
        os.environ["TORCH_NPU_JOB_SECRET"] = [SECRET, other][me.rank]
        me.meet("started")
        with pytest.raises(dist.DistBackendError) as caught:
            me.init(timeout=3 if other else 1)
        return str(caught.value), stderr_so_far()

    for rank, (error, log) in enumerate(run_ranks(body, 2, env=env, init=False)):
        advice = (
            f"from rank {1 - rank} is not signed with rank {rank}'s secret. "
            "Give every rank the same TORCH_NPU_JOB_SECRET."
        )
        assert advice in error and SECRET not in error + log
        assert log.count(advice) == (1 if other else 0)  # Long before a usual timeout.
    assert incidents(tmp_path) == []


ONE_NODE = """
import os, pathlib, psutil, torch, torch.distributed as dist
from torch_npu._C._distributed_c10d import AuthenticatedStore, _with_job_secret
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
store = dist.group.WORLD.get_group_store()
_with_job_secret(store).set("key", "signed")
(file,) = pathlib.Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1].glob(".*secret")
assert len(file.read_text()) == 32 and file.stat().st_mode & 0o077 == 0
assert AuthenticatedStore(store, file.read_text()).check(["key"])
assert not AuthenticatedStore(store, b"\\0").check(["key"])
# A store of the script's own may be shared with processes that this torchrun did not start.
_with_job_secret(own := dist.HashStore()).set("key", "signed")
assert AuthenticatedStore(own, b"\\0").check(["key"])
# Whatever --master-addr says.
(address,) = [c.laddr for c in psutil.Process().parent().net_connections() if c.status == "LISTEN"]
assert address.ip in ("::", "0.0.0.0")
dist.barrier()
dist.destroy_process_group()
"""


def test_torchrun_on_one_node_gets_a_secret_with_no_setting(tmp_path):
    (script := tmp_path / "job.py").write_text(ONE_NODE)
    run(torchrun(2, script), {"TORCH_NPU_JOB_SECRET": None})


def test_torchruns_c10d_rendezvous_unpickles_what_is_in_its_store(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "made",)

    backend = C10dRendezvousBackend(HashStore(), "run")
    backend.set_state(pickle.dumps(MakesFolder()))
    with contextlib.suppress(AttributeError):  # What it has loaded is no state.
        _BackendRendezvousStateHolder(backend, None).sync()
    assert (tmp_path / "made").exists()


def test_the_secret_is_in_no_output_and_metrics_are_only_for_reading(env, tmp_path):
    port = free_port()

    def body(me):
        assert sum_of_ones() == 2
        page = eventually(lambda: "collectives_total" in (text := fetch(port)) and text, "metrics")
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="501"):
            without_proxy.open(f"http://127.0.0.1:{port}/metrics", data=b"stop", timeout=60)
        me.meet("scraped")
        error = error_of(lambda: dist.all_reduce(ones(1 + me.rank)))
        eventually(lambda: list(tmp_path.glob(f"trace-*/*_{me.rank}")), "the dump")
        texts = [page, error, stderr_so_far(), json.dumps(watchdog.status())]
        return "".join(texts).encode() + b"".join(contents(me.store).values())

    def serving(me):
        if me.rank == 0:
            os.environ["TORCH_NPU_METRICS_PORT"] = str(port)
        torch.npu.set_device(me.rank)
        me.init()
        me.meet("joined")
        return body(me)

    env["TORCH_NPU_JOB_SECRET"] = SECRET
    outputs = run_ranks(serving, 2, nodes="ab", env=env, init=False)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) >= 3 and all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in files)
    for output in [*outputs, *map(Path.read_bytes, files)]:
        assert SECRET.encode() not in output


def test_gloos_port_admits_nobody_once_the_group_is_made():
    def body(me):
        bystanders, connect = [], _network.connect_gloo

        def connect_beside_another_listener(*arguments):
            bystanders.append(socket.create_server(("127.0.0.1", 0)))
            return connect(*arguments)

        _network.connect_gloo = connect_beside_another_listener
        torch.npu.set_device(me.rank)
        me.init()
        socket.create_connection(bystanders[0].getsockname(), timeout=60).close()
        bystanders[0].close()
        (address,) = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        with pytest.raises(TimeoutError):
            socket.create_connection(address, timeout=0.2)
        return sum_of_ones()

    assert run_ranks(body, 2, nodes="ab", init=False) == [2, 2]


@pytest.mark.parametrize("answer", ["a guess", "the rank's own proof", "nothing"])
def test_a_peer_on_gloo_that_cannot_prove_the_secret_gets_no_data(env, answer):
    """Rank 1 takes part in Gloo's set-up, and then has only what a stranger at the port has."""

    def body(me):
        def pose(*arguments):
            gloo, proof = connect(*arguments), torch.zeros(40, dtype=torch.uint8)
            gloo.recv([proof], 0, 0).wait()
            if answer != "nothing":
                gloo.send([proof.fill_(ord("0")) if answer == "a guess" else proof], 0, 0).wait()
            with pytest.raises(RuntimeError, match=r"closed|reset"):
                gloo.recv([proof], 0, 0).wait(timedelta(seconds=60))
            raise SystemExit

        torch.npu.set_device(me.rank)
        me.meet("started")
        if me.rank == 1:
            connect, _network.connect_gloo = _network.connect_gloo, pose
        with pytest.raises(SystemExit if me.rank else dist.DistBackendError) as caught:
            me.init(timeout=3 if answer == "nothing" else 60)
        return str(caught.value)

    error, _ = run_ranks(body, 2, nodes="ab", env=env, init=False)
    assert "did not prove that it has the job's secret" in error


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_neither_a_ranks_memory_nor_its_secret(tmp_path):
    def pry(pid, address):
        os.setuid(NOBODY)
        for path in f"/proc/{pid}/environ", f"/proc/{pid}/fd/0":
            with pytest.raises(PermissionError):
                open(path)  # noqa: SIM115
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
            channel.connect(address)
            channel.send((1).to_bytes(4, sys.byteorder))  # "I am the node's second rank."
            freeze()
            with contextlib.suppress(ConnectionResetError):
                assert socket.recv_fds(channel, 4, 1)[:2] == (b"", [])

    def body(me):
        me.store.set(f"pid {me.rank}", str(os.getpid()))
        if me.rank == 1:
            pid = int(me.store.get("pid 0"))
            (name,) = eventually(
                lambda: [c.laddr for c in psutil.Process(pid).net_connections("unix") if c.laddr],
                "rank 0 to listen",
            )
            if (child := os.fork()) == 0:
                status = 1
                try:
                    pry(pid, name.replace("@", "\0"))
                    status = 0
                finally:
                    os._exit(status)
            assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
            os.kill(child, signal.SIGCONT)
        torch.npu.set_device(me.rank)
        me.init()
        assert sum_of_ones() == 2
        assert me.rank == 0 or os.waitpid(child, 0)[1] == 0

    run_ranks(body, 2, init=False, env={"TORCH_NPU_WATCHDOG": 0})


@pytest.mark.both_drivers
def test_no_frames_bury_the_verdict_when_the_stores_host_dies(env):
    def body(me):
        meeting, me.store = me.store, store_on_rank_0(me)
        torch.npu.set_device(me.rank)
        me.init()
        assert sum_of_ones() == 3
        lost, me.store = me.store, meeting
        me.meet("ready")
        if me.rank == 0:
            die()
        error = error_of(sum_of_ones)
        dist.destroy_process_group()
        ours = stderr_so_far()
        with pytest.raises(dist.DistError):
            lost.check(["key"])
        return error, ours, stderr_so_far()

    _, *survivors = run_ranks(body, 3, nodes="abb", env=env, init=False, killed=[0])
    for error, ours, with_the_scripts in survivors:
        assert gist(error) == ("dead", [0])
        assert "frame #" not in ours and len(ours.splitlines()) < 25, ours
        assert "frame #" in with_the_scripts  # Other calls are as PyTorch has them.
