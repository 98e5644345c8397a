"""Ranks that disagree, stay away, die or are interrupted: always an error, never wrong data.

This is the process group by itself. ../watchdog has the verdicts on top of it.
"""

import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from programs import be_late, eventually, quiet_period, stall_until_killed
from torch.distributed import ReduceOp

from multiproc import harness
from multiproc.reference import assert_group_works
from multiproc.verdicts import await_blocked, die, error_of, ones, when_blocked
from torch_npu.distributed import reduce_scatter_tensor_uneven

near_and_far = pytest.mark.parametrize("nodes", ["aa", "ab"])
run_ranks = partial(harness.run_ranks, env={"TORCH_NPU_WATCHDOG": "0"})

# What the odd rank calls or the others do, and what the error must say.
MISMATCHES = {
    "operation": (
        lambda odd: dist.broadcast(ones(), 0) if odd else dist.all_reduce(ones()),
        ["called broadcast(4 x float32, root 0)", "called all_reduce(4 x float32, SUM)"],
    ),
    "barrier": (lambda odd: dist.barrier() if odd else dist.all_reduce(ones()), ["barrier()"]),
    "count": (lambda odd: dist.all_reduce(ones(10**6 if odd else 4)), ["1000000 x", "(4 x"]),
    "empty": (lambda odd: dist.all_reduce(ones(0 if odd else 4)), ["(0 x"]),
    "dtype": (
        lambda odd: dist.reduce(ones(1, torch.float32 if odd else torch.int32), 0),
        ["float32", "int32"],
    ),
    "root": (lambda odd: dist.broadcast(ones(), int(odd)), ["root 0", "root 1"]),
    "reduction": (
        lambda odd: dist.all_reduce(ones(), ReduceOp.MAX if odd else ReduceOp.SUM),
        ["MAX", "SUM"],
    ),
    "splits": (
        lambda odd: dist.all_to_all_single(
            ones(3), ones(4 if odd else 3), [1, 1, 1], [2 if odd else 1, 1, 1]
        ),
        ["rank 2 sends 2 elements to rank 0, which expects 1"],
    ),
}


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
@pytest.mark.parametrize("kind", MISMATCHES)
def test_ranks_that_disagree_get_an_error(kind, nodes):
    call, phrases = MISMATCHES[kind]

    def body(me):
        assert_group_works()
        # Across nodes, a rank whose own data is right may learn of it only at its next call.
        return error_of(lambda: (call(me.rank == 2), dist.barrier()))

    errors = run_ranks(body, 3, nodes=nodes)
    for error in errors if nodes == "aaa" else [max(errors, key=lambda text: "mismatch" in text)]:
        assert "mismatch" in error and "collective 2" in error
        assert all(phrase in error for phrase in phrases), error


def test_ranks_of_one_node_that_disagree_about_a_remote_share():
    def body(me):
        shares = [1, 1, 500_000 if me.rank == 0 else 1]
        share, data = ones(shares[me.rank]), ones(sum(shares))
        return error_of(lambda: reduce_scatter_tensor_uneven(share, data, shares))

    assert "send 500000 and 1 elements to rank 2" in run_ranks(body, 3, nodes="aab")[0]


@near_and_far
@pytest.mark.parametrize("difference", ["count", "dtype", "tag"])
def test_a_send_and_receive_that_disagree_write_nothing(nodes, difference):
    def body(me):
        room = torch.zeros(8, device="npu")
        if me.rank == 0:
            data = ones(
                8 if difference == "count" else 4, torch.int32 if difference == "dtype" else None
            )
            error = error_of(lambda: dist.send(data, 1, tag=int(difference == "tag")))
        else:
            error = error_of(lambda: dist.recv(room[:4], 0))
        dist.destroy_process_group()
        assert room.count_nonzero() == 0
        return error

    assert any("Transfer mismatch" in error for error in run_ranks(body, 2, nodes=nodes))


def test_the_output_of_a_failed_collective_cannot_be_read():
    def body(me):
        data = ones(4 + me.rank)
        other = dist.new_group()
        work = dist.all_reduce(data, async_op=True)
        eventually(work.is_completed, "the collective to fail")
        stream = torch.npu.current_stream()
        uses = (work.wait, data.cpu, data.sum, torch.npu.synchronize, stream.query,
                work.get_future().wait, lambda: dist.all_reduce(data, group=other))  # fmt: skip
        for use in uses:
            with pytest.raises(RuntimeError, match="mismatch"):
                use()
        dist.destroy_process_group()
        me.init()
        assert_group_works()

    run_ranks(body, 2)


def test_an_error_that_nobody_saw_survives_the_group():
    def body(me):
        data = ones(4 + me.rank)
        work = dist.all_reduce(data, async_op=True)
        eventually(work.is_completed, "the collective to fail")
        dist.destroy_process_group()
        assert "mismatch" in error_of(data.cpu)
        assert ones(1).item() == 1

    run_ranks(body, 2)


def test_a_failure_does_not_flow_into_another_group_as_data():
    def body(me):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        data = ones(5 if me.rank == 0 else 4)
        if me.rank == 1:
            with torch.npu.stream(torch.npu.Stream()):
                dist.all_reduce(data, group=first)
                dist.all_reduce(data, group=second)
            me.announce("both queued")
            return error_of(lambda: None)
        me.wait_for("both queued")
        return error_of(lambda: dist.all_reduce(data, group=second if me.rank else first))

    assert all("mismatch" in error for error in run_ranks(body, 3))


WAITS = {
    "blocking": lambda: dist.all_reduce(ones()),
    "barrier": dist.barrier,
    "item": lambda: (dist.all_reduce(data := ones(1), async_op=True).wait(), data.item()),
    "synchronize": lambda: (dist.irecv(ones(), 1), torch.npu.synchronize()),
    "send": lambda: (dist.send(data := ones(), 1), data.cpu()),
    "future": lambda: dist.all_reduce(ones(), async_op=True).get_future().wait()[0].cpu(),
}


@near_and_far
@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_ends_at_the_timeout_and_names_who_is_missing(nodes, wait):
    def body(me):
        if me.rank == 1:
            return me.wait_for("timed out")
        dist.group.WORLD._get_backend(torch.device("npu"))._set_default_timeout(
            timedelta(seconds=0.5)
        )
        start = time.monotonic()
        error = error_of(WAITS[wait])
        assert time.monotonic() - start > 0.4
        assert "timed out after 0.5 s, waiting for rank 1" in error and "ERR02011" in error
        me.announce("timed out")

    run_ranks(body, 2, nodes=nodes)


def test_a_timeout_given_to_one_call():
    def body(me):
        groups = [dist.new_group() for _ in range(2)]
        if me.rank == 1:
            return me.wait_for("timed out")
        moment = timedelta(seconds=0.2)
        work = dist.all_reduce(ones(), group=groups[0], async_op=True)
        assert "timed out after 0.2 s" in error_of(lambda: work.wait(moment))
        dist.destroy_process_group(groups[0])
        assert "timed out after 0.2 s" in error_of(lambda: dist.barrier(groups[1], timeout=moment))
        me.announce("timed out")

    run_ranks(body, 2)


def test_an_extended_timeout_lasts_for_one_slow_operation():
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        if me.rank == 1:
            me.wait_for("started")
            be_late(1)
            dist.barrier()
            return me.wait_for("timed out")
        backend._set_default_timeout(timedelta(seconds=0.3))
        backend._add_ephemeral_timeout(timedelta(seconds=60))
        me.announce("started")
        dist.barrier()
        assert "timed out after 0.3 s" in error_of(dist.barrier)
        assert backend.get_error().name == "TIMEOUT"
        me.announce("timed out")

    run_ranks(body, 2)


@pytest.mark.parametrize("absent", [0, 2])
def test_creating_a_group_names_the_rank_that_does_not_come(absent):
    def body(me):
        me.meet("started")
        if me.rank == absent:
            return me.wait_for(*(f"done/{rank}" for rank in range(3) if rank != absent))
        error = error_of(lambda: dist.new_group(timeout=timedelta(seconds=2)))
        assert f"timed out after 2 s, waiting for rank {absent}" in error
        me.announce(f"done/{me.rank}")

    run_ranks(body, 3)


def test_stopping_the_whole_job_counts_toward_no_deadline():
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        backend._set_default_timeout(timedelta(seconds=2))
        me.meet("started")
        if me.rank == 0:
            work = dist.barrier(async_op=True)
            me.store.set("pid", str(os.getpid()))
            return work.wait()
        pid = int(me.store.get("pid"))
        os.kill(pid, signal.SIGSTOP)
        quiet_period(2.5)  # Past the timeout.
        os.kill(pid, signal.SIGCONT)
        be_late(0.2)  # For rank 0 to look at its deadline.
        return dist.barrier(async_op=True).wait()

    assert harness.run_ranks(body, 2) == [True, True]


@pytest.mark.parametrize("nodes", ["aaa", "aab", "abb"])
@pytest.mark.parametrize("moment", ["before its first call", "in a large transfer"])
def test_a_dead_rank_is_noticed_long_before_the_timeout(nodes, moment):
    def body(me):
        data = ones(8 << 20)
        me.meet("healthy")
        if me.rank == 2:
            if moment == "before its first call":
                die()
            threading.Timer(0.3, die).start()

        def train():
            while True:
                dist.all_reduce(data, ReduceOp.MAX)

        return error_of(train)

    errors = run_ranks(body, 3, nodes=nodes, killed=[2], timeout=3600)
    assert "2" in errors[1].partition("\n")[0].rpartition("rank")[2]
    assert "exited" in errors[0] and "exited" in errors[1]


@near_and_far
@pytest.mark.parametrize("wait", ["send", "synchronize"])
def test_a_transfer_notices_that_its_peer_has_left(nodes, wait):
    def body(me):
        if me.rank == 0:
            assert "rank 1 has exited or destroyed the group" in error_of(WAITS[wait])

    run_ranks(body, 2, nodes=nodes, timeout=3600)


@near_and_far
def test_a_child_does_not_keep_its_dead_parent_looking_alive(nodes):
    def body(me):
        assert_group_works()
        if me.rank == 0:
            me.wait_for("forked")
            error = error_of(dist.barrier)
            os.kill(int(me.store.get("child")), signal.SIGKILL)
            return error
        if (child := os.fork()) == 0:
            stall_until_killed()
        me.store.set("child", str(child))
        me.announce("forked")
        os._exit(1)

    error = run_ranks(body, 2, nodes=nodes, killed=[1], timeout=3600)[0]
    assert "rank 1" in error and "exited" in error


def in_backward():
    leaf = ones().requires_grad_()
    leaf.register_hook(lambda grad: dist.all_reduce(grad.clone()))
    leaf.sum().backward()


@near_and_far
@pytest.mark.parametrize("wait", [*WAITS, "backward", "new_group", "destroy"])
def test_every_wait_answers_ctrl_c(nodes, wait):
    waits = WAITS | {
        "backward": in_backward,
        "new_group": dist.new_group,
        "destroy": lambda: (dist.isend(ones(), 1), dist.destroy_process_group()),
    }

    def body(me):
        ones().requires_grad_().sum().backward()  # Starts autograd's threads.
        if me.rank == 1:
            return me.wait_for("answered")
        # A wait on one of autograd's threads listens for Ctrl-C only from its first poll on.
        when_blocked(os.kill, os.getpid(), signal.SIGINT, seconds=0.5 * (wait == "backward"))
        with pytest.raises(KeyboardInterrupt):
            try:
                waits[wait]()
            finally:
                ctypes.pythonapi.PyErr_CheckSignals()  # After backward, it is still pending.
        dist.destroy_process_group()  # As a `finally` would. It must not wait all over again.
        me.announce("answered")

    harness.run_ranks(body, 2, nodes=nodes, timeout=3600)


@pytest.mark.parametrize("is_watched", [0, 1])
def test_a_rank_that_blocks_on_the_store_for_a_large_group_answers_ctrl_c(is_watched):
    def body(me):
        def interrupt():
            eventually(lambda: any("greeting/0" in key for key in me.store.list_keys()))
            os.kill(os.getpid(), signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            dist.init_process_group("hccl", store=me.store, rank=0, world_size=100)
        return [key.rpartition("/")[0].rpartition("/")[2] for key in me.store.list_keys()]

    (keys,) = harness.run_ranks(body, 1, init=False, env={"TORCH_NPU_WATCHDOG": is_watched})
    assert "greeting" in keys and "report" not in keys


def test_a_signal_handler_may_use_the_device_during_a_wait():
    def body(me):
        data = ones()
        if me.rank == 1:
            me.wait_for("in handler")
            return dist.all_reduce(data)
        saved = []
        signal.signal(
            signal.SIGUSR1, lambda *_: (me.announce("in handler"), saved.append(data.tolist()))
        )
        when_blocked(os.kill, os.getpid(), signal.SIGUSR1)
        dist.all_reduce(data)
        assert saved == [[2, 2, 2, 2]]

    harness.run_ranks(body, 2)


@near_and_far
def test_abort_frees_a_blocked_thread_and_the_job_can_start_over(nodes):
    def body(me):
        if me.rank == 0:
            aborter = when_blocked(dist.distributed_c10d._abort_process_group)
            assert "aborted" in error_of(lambda: dist.all_reduce(ones()))
            aborter.join()
            me.announce("aborted")
        else:
            me.wait_for("aborted")
            error_of(lambda: dist.all_reduce(ones()))
            dist.destroy_process_group()
        me.init()
        assert_group_works()

    harness.run_ranks(body, 2, nodes=nodes, timeout=3600)


def test_aborting_work_that_nobody_awaits_fails_only_that_work():
    def body(me):
        if me.rank == 1:
            return me.wait_for("aborted")
        work = dist.all_reduce(ones(), async_op=True)
        dist.distributed_c10d._abort_process_group()
        assert ones(1).item() == 1
        error_of(work.wait)
        me.announce("aborted")

    run_ranks(body, 2)


def test_the_largest_timeout_does_not_overflow_into_the_past():
    def body(me):
        group = dist.new_group(timeout=timedelta(days=10**6))
        data = ones(1)
        if me.rank == 1:
            await_blocked(0, seconds=0.2)
        work = dist.all_reduce(data, group=group, async_op=True)
        work.wait(timedelta(days=10**6))
        return data.item()

    assert harness.run_ranks(body, 2) == [2, 2]
