"""One thread's wait is not its whole rank's, and a checkpoint's work makes no straggler."""

import contextlib
import threading
import time
from concurrent.futures import Future
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from profiler.traces import report_on
from programs import eventually, quiet_period, stall_until_killed, work_for

from multiproc.harness import run_ranks
from multiproc.verdicts import (
    await_fatal_verdict,
    awaited_queues,
    error_of,
    gist,
    incidents,
    ones,
    set_timeout,
    state_of,
    sum_of_ones,
)
from torch_npu.distributed import watchdog
from torch_npu.distributed.checkpoint import CheckpointFolder
from torch_npu_watchdog.board import folders, reading
from torch_npu_watchdog.dumps.incidents import explain


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def in_thread(function, own_stream=True):
    result, device = Future(), torch.npu.current_device()

    def run():
        torch.npu.set_device(device)
        try:
            with torch.npu.stream(torch.npu.Stream()) if own_stream else contextlib.nullcontext():
                result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def control_group(me):
    """With both neighbours connected, since a card's first transfer blocks its group."""
    group, data = dist.new_group(timeout=timedelta(hours=1)), ones(2)
    ring = [(dist.isend, data[:1], me.rank + 1), (dist.irecv, data[1:], me.rank - 1)]
    for work in dist.batch_isend_irecv(
        [dist.P2POp(op, part, peer % me.size, group) for op, part, peer in ring]
    ):
        work.wait()
    dist.barrier(group)
    return group


def receive(me, group):
    dist.recv(command := ones(1), (me.rank - 1) % me.size, group)
    return command.item()


def await_own_call(me):
    """That of another thread."""
    eventually(lambda: awaited_queues(state_of(me.rank)), "a thread to wait in its call")


def listen(me, group, **options):
    listener = in_thread(lambda: receive(me, group), **options)
    await_own_call(me)
    return listener


@pytest.mark.both_drivers
@pytest.mark.parametrize("nodes", ["aa", long("ab")])
def test_threads_that_wait_for_commands_are_no_fault(env, tmp_path, nodes):
    def body(me):
        torch.npu.set_device(me.rank)
        me.meet("started")
        me.init()
        control, orders = control_group(me), control_group(me)
        sum_of_ones()
        listener = listen(me, control)
        order = lambda: (dist.broadcast(data := ones(1), 0, orders), data.item())[1]  # noqa: E731
        follower = in_thread(order) if me.rank == 1 else None
        assert sum_of_ones() == 2
        quiet_period(3)  # Past the stall limit, with no call at all.
        assert watchdog.status()["incident"] is None
        jobs = reading.read_jobs(folders.running_boards(print), time.monotonic())
        (job,) = (each for each in jobs if each.info.job == watchdog.status()["job"])
        for seat in job.slots:
            assert not seat.state.blocked
            assert not any(seat.pending(g, q) for g in seat.state.groups for q in g.queues)
        watchdog.dump(tmp_path / f"trace_{me.rank}")
        me.meet("looked")
        dist.send(ones(1) * 7, 1 - me.rank, control)
        return listener.result(), follower.result() if follower else order()

    env["TORCH_HCCL_STALL_WARN_SEC"] = "2"
    assert run_ranks(body, 2, nodes=nodes, env=env, init=False) == [(7, 1)] * 2
    # A loaded machine may have made a rank late for something else.
    assert [each["report"] for each in incidents(tmp_path) if "recv" in each["report"]] == []
    assert explain(tmp_path.glob("trace_*")).reports[0].kind == ""


def train_on(thread, function):
    return function() if thread == "main" else in_thread(function, own_stream=False).result()


@pytest.mark.both_drivers
@pytest.mark.parametrize("thread", ["main", long("other")])
def test_a_stall_beside_such_threads_is_named(env, tmp_path, thread):
    def body(me):
        listen(me, control_group(me))

        def train():
            sum_of_ones()
            me.meet("healthy")
            set_timeout(1.5)
            if me.rank == 1:  # Not for ever, since its dump is wanted.
                await_fatal_verdict()
            return error_of(sum_of_ones)

        return train_on(thread, train)

    for error in run_ranks(body, 3, env=env):
        assert gist(error) == ("stalled", [1]) and "recv" not in error.partition("stack")[0], error
    (report,) = explain(tmp_path.glob("trace-*")).reports
    assert (report.kind, report.culprit_ranks) == ("stalled", [1])


@pytest.mark.parametrize("thread", [long("main"), "other"])
def test_a_deadlock_beside_such_threads_spares_the_bystander(env, thread):
    def body(me):
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        listen(me, control_group(me))
        group = groups[me.rank] if me.rank < 2 else None
        me.meet("healthy")
        set_timeout(1, group)
        return train_on(thread, lambda: error_of(lambda: sum_of_ones(group)))

    assert [gist(error) for error in run_ranks(body, 3, env=env)] == [("deadlock", [0, 1])] * 3


@pytest.mark.parametrize("blocker", ["the default stream", long("synchronize"), long("join")])
def test_such_threads_deadlock_a_rank_that_does_wait_for_them(env, blocker):
    def body(me):
        control = control_group(me)
        me.meet("healthy")
        set_timeout(1.5, control)
        listener = listen(me, control, own_stream=blocker != "the default stream")
        waits = {"synchronize": torch.npu.synchronize, "join": listener.result}
        return error_of(waits.get(blocker, sum_of_ones))

    assert [gist(error) for error in run_ranks(body, 2, env=env)] == [("deadlock", [0, 1])] * 2


@pytest.mark.long
def test_a_listeners_own_timeout_is_no_deadlock(env):
    def body(me):
        control = control_group(me)
        me.meet("healthy")
        set_timeout(1.5, control)
        listener = listen(me, control)
        sum_of_ones()
        return error_of(listener.result)

    for error in run_ranks(body, 2, env=env):
        assert gist(error)[0] == "stalled" and "on a background thread" in error, error


def test_waits_of_different_threads_make_no_cycle(env):
    """Rank 0's helper waits for rank 1's, which is slow, while rank 1 waits for rank 0."""

    def body(me):
        side = control_group(me)
        in_thread(lambda: sum_of_ones(side)).result()
        if me.rank == 0:
            in_thread(lambda: sum_of_ones(side))
            await_own_call(me)
            me.announce("waiting")
            stall_until_killed()
        me.wait_for("waiting")
        set_timeout(1)
        return error_of(sum_of_ones)

    assert gist(run_ranks(body, 2, env=env, killed=[0])[1]) == ("stalled", [0])


def test_a_listener_does_not_wait_in_a_profile(tmp_path):
    def body(me):
        control = control_group(me)
        with torch.profiler.profile() as recording:
            listener = listen(me, control)
            quiet_period(0.5)
            dist.send(ones(1), 1 - me.rank, control)
            listener.result()
        recording.export_chrome_trace(str(tmp_path / f"{me.rank}.json"))

    run_ranks(body, 2)
    for row in report_on(tmp_path)["steps"]:
        assert row["idle_ms"] > 400, row


def slow_commits(seconds):
    """What only the first rank does for a checkpoint, on a slow file system."""
    finish = dcp.FileSystemWriter.finish
    dcp.FileSystemWriter.finish = lambda *args, **kwargs: (
        work_for(seconds),
        finish(*args, **kwargs),
    )[1]


@pytest.mark.parametrize("saver", ["folder", long("background"), long("dcp")])
def test_checkpoints_make_no_straggler(env, tmp_path, saver):
    def body(me):
        slow_commits(0.04)
        state = {"weight": ones()}
        folder = CheckpointFolder(tmp_path / "steps", keep=1)
        for step in range(30):
            sum_of_ones()
            if saver == "dcp":
                dcp.save(state, checkpoint_id=tmp_path / f"step-{step}")
            else:
                folder.save(state, step, blocking=saver == "folder")
        folder.wait()
        quiet_period(0.5)  # For the watchdog to look.
        folder.close()

    run_ranks(body, 2, env=env)
    assert [each["summary"] for each in incidents(tmp_path)] == []


@pytest.mark.long
def test_a_straggler_beside_checkpoints_is_named(env, tmp_path):
    def body(me):
        slow_commits(0.08)
        with CheckpointFolder(tmp_path / "steps", keep=1) as folder:
            step, is_named = 0, ones(1).zero_()
            while not is_named.item():
                folder.save({"weight": ones()}, step := step + 1)
                work_for(0.06 * me.rank)
                dist.all_reduce(is_named.fill_(bool(watchdog.status()["incident"])))

    run_ranks(body, 2, env=env, deadline=60)
    assert [(each["kind"], each["culprit_ranks"]) for each in incidents(tmp_path)] == [
        ("straggler", [1])
    ]
