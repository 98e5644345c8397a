"""The watchdog when its own parts fail: the monitor, a whole node, the disk, the allocator."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from programs import be_late, eventually, quiet_period, run, stall_until_killed, wait_for_exit

from multiproc.harness import run_ranks
from multiproc.verdicts import (
    HOUR,
    assert_all_told,
    die,
    error_of,
    gist,
    incidents,
    monitor_pid,
    ones,
    set_timeout,
    stderr_so_far,
    store_on_rank_0,
)
from torch_npu.distributed import watchdog
from torch_npu_watchdog.rank import supervisor

on_both_backends = pytest.mark.parametrize("backend", ["hccl", "gloo"])


@pytest.fixture
def env(env):
    return env | {"TORCH_NPU_WATCHDOG": "all"}


def join(me, backend):
    if backend == "hccl":
        torch.npu.set_device(me.rank)
    me.init(backend, timeout=HOUR)
    monitor_pid()


def total():
    data = torch.ones(1, device="cpu" if dist.get_backend() == "gloo" else "npu")
    dist.all_reduce(data)
    return data.item()


@on_both_backends
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_monitor_that_goes_is_replaced_and_nobody_is_blamed(env, tmp_path, backend, fate):
    def body(me):
        join(me, backend)
        me.meet("watched")
        if me.rank == 0:  # The others wait for it meanwhile.
            os.kill(old := monitor_pid(), getattr(signal, fate))
            eventually(lambda: monitor_pid() != old, "a new monitor")
            wait_for_exit(old)
        assert total() == 3 and not incidents(tmp_path)
        me.meet("healthy")
        return die() if me.rank == 1 else error_of(total)

    errors = run_ranks(body, 3, nodes="aab", env=env, init=False, killed=[1])
    assert_all_told(errors, "dead", [1])


def test_deadlines_hold_without_a_monitor(env):
    def body(me):
        supervisor._MOST_STARTS = 0
        me.meet("watched")
        if me.rank == 0:
            os.kill(monitor_pid(), signal.SIGKILL)
            stall_until_killed()
        set_timeout(1)
        return error_of(total)

    assert "timed out after 1 s, waiting for rank 0" in run_ranks(body, 2, env=env, killed=[0])[1]


@on_both_backends
@pytest.mark.parametrize(("fate", "kind"), [("SIGKILL", "dead"), ("SIGSTOP", "unreachable")])
def test_the_others_name_the_node_that_had_the_store_and_the_root_monitor(env, backend, fate, kind):
    def body(me):
        meeting, me.store = me.store, store_on_rank_0(me)
        join(me, backend)
        total()
        me.store = meeting
        me.store.set(f"pid {me.rank}", str(os.getpid()))
        if me.rank == 0:
            me.store.set("monitor", str(monitor_pid()))
        me.meet("watched")
        pids = [int(me.store.get(key)) for key in ("monitor", "pid 1", "pid 0")]
        if me.rank == 0:
            for pid in pids:
                os.kill(pid, getattr(signal, fate))
        if me.rank < 2:
            stall_until_killed()
        error = error_of(total)
        me.announce(f"told {me.rank}")
        me.wait_for("told 2", "told 3")
        if fate == "SIGSTOP" and me.rank == 2:
            os.kill(pids[0], signal.SIGKILL)
        return error

    env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] = "2"
    errors = run_ranks(body, 4, nodes="aabc", env=env, init=False, killed=[0, 1])
    assert_all_told(errors, kind, [0, 1])


def test_ranks_that_are_stopped_together_while_their_monitor_runs_are_not_frozen(env, tmp_path):
    def body(me):
        me.store.set(f"pid {me.rank}", str(os.getpid()))
        if me.rank < 2:
            me.size = 2
            join(me, "hccl")
            me.announce(f"joined {me.rank}")
            eventually(lambda: me.store.check(["test/resumed"]), "the end of the stop")
            return total()
        me.wait_for("joined 0", "joined 1")
        first, second = (int(me.store.get(f"pid {rank}")) for rank in range(2))
        for pid in first, second:
            os.kill(pid, signal.SIGSTOP)
        quiet_period(3.5)  # Past the heartbeat limit.
        me.announce("resumed")
        os.kill(first, signal.SIGCONT)
        be_late(0.5)
        os.kill(second, signal.SIGCONT)

    env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] = "3"
    assert run_ranks(body, 3, env=env, init=False) == [2, 2, None]
    assert not incidents(tmp_path)


@contextlib.contextmanager
def hung_file_system(folder):
    """A FUSE mount that nobody serves."""
    if (os.geteuid() != 0 or not os.path.exists("/dev/fuse")) and not os.environ.get("CI"):
        pytest.skip("it needs root and FUSE")
    folder.mkdir()
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"hung", bytes(folder), b"fuse", 0, options) == 0
    try:
        yield folder
    finally:
        os.close(device)
        run(["umount", "--lazy", folder])


@on_both_backends
def test_a_hung_file_system_holds_back_neither_the_verdict_nor_the_exit(env, tmp_path, backend):
    def body(me):
        join(me, backend)
        me.meet("watched")
        if me.rank == 1:
            die()
        error, monitor = error_of(total), monitor_pid()
        dist.destroy_process_group()
        wait_for_exit(monitor)
        return error, stderr_so_far()

    with hung_file_system(tmp_path / "hung") as hung:
        env |= {"TORCH_NPU_INCIDENT_DIR": hung, "TORCH_HCCL_STATUS_SAVE_PATH": hung}
        env |= {"TORCH_HCCL_STATUS_SAVE_ENABLE": 1}
        (error, log), _ = run_ranks(body, 2, env=env, init=False, killed=[1], deadline=60)
    assert gist(error) == ("dead", [1]) and "Incident file" not in error
    assert "dead: culprit rank 1" in log


@pytest.mark.cann_only
def test_a_long_allocation_is_no_frozen_rank(env, tmp_path):
    def body(me):
        assert total() == 2
        monitor_pid()
        me.meet("watched")
        if me.rank == 1:
            # The allocator's lock is held meanwhile.
            thread = threading.Thread(target=torch.empty, args=(1 << 28,), kwargs={"device": "npu"})
            began = time.monotonic()
            thread.start()
            thread.join()
            assert time.monotonic() - began >= 3.5
        dist.all_reduce(data := ones(1))
        return data.item(), watchdog.status()["incident"]

    env |= {"TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": "2", "CANN_DOUBLE_SECONDS_PER_GIB": "3.5"}
    assert run_ranks(body, 2, env=env) == [(2, None)] * 2
    assert not incidents(tmp_path)
