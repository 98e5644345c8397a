"""Each kind of fault, in real processes: every survivor is told the kind and the culprit.

A verdict reaches a rank wherever it is, so ranks meet before a fault that one of them plants alone.
"""

import copy
import functools
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from programs import be_late, eventually, quiet_period, stall_until_killed, work_for
from torch.distributed.fsdp import fully_shard

import torch_npu
from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works, connect
from multiproc.verdicts import (
    HOUR,
    assert_all_told,
    await_incident,
    die,
    error_of,
    freeze,
    gist,
    hold_the_gil,
    incidents,
    ones,
    repeat_until_error,
    set_timeout,
    state_of,
    store_on_rank_0,
)
from torch_npu._C._distributed_c10d import _finish_all_groups, _set_label, _set_process_ending
from torch_npu.distributed import watchdog
from torch_npu_watchdog.dumps.incidents import explain, files_of_latest_job

pytestmark = pytest.mark.both_drivers

near_and_far = pytest.mark.parametrize("nodes", ["aaa", "abb"])
HERE = "<dynamic-code>"  # The file of a function that has been sent to a rank.


def reduce_and_read(group=None):
    dist.all_reduce(data := ones(1), group=group, async_op=True).wait()
    return data.item()


def run_from_one_start(body, size, **options):
    """For a short limit, which would otherwise also count how far apart the processes start."""

    def joined(me):
        torch.npu.set_device(me.rank)
        me.meet("started")
        me.init()
        return body(me)

    return run_ranks(joined, size, init=False, **options)


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [("aaa", 0), ("aab", 1), pytest.param("abb", 0, marks=pytest.mark.host_only)],
)
def test_a_kill_in_the_middle_of_a_large_transfer(env, tmp_path, nodes, culprit):
    def body(me):
        data = ones(16 << 20)
        dist.all_reduce(data)
        torch.npu.synchronize()
        me.meet("healthy")
        if me.rank == culprit:
            me.store.set("pid", str(os.getpid()))
            threading.Timer(0.1, die).start()

        def train():
            while True:
                dist.all_reduce(data, dist.ReduceOp.MAX)

        error = error_of(train)
        assert incidents(tmp_path), "the file must be there before the error is raised"
        assert f"host {socket.gethostname()}, pid {me.store.get('pid').decode()}" in error
        # Every later use gives the verdict again.
        for use in data.cpu, dist.barrier, torch.npu.synchronize:
            assert gist(error_of(use)) == gist(error)
        return error

    errors = run_ranks(body, 3, nodes=nodes, env=env, killed=[culprit], timeout=HOUR)
    assert_all_told(errors, "dead", [culprit])
    # A monitor outlives its ranks.
    eventually(lambda: len(incidents(tmp_path)) == len(set(nodes)), "a file from each node")
    assert all(each["culprit_ranks"] == [culprit] for each in incidents(tmp_path))


@near_and_far
def test_a_rank_that_destroys_the_group_early_is_dead(env, nodes):
    def body(me):
        me.meet("healthy")
        return None if me.rank == 1 else error_of(reduce_and_read)

    assert_all_told(run_ranks(body, 3, nodes=nodes, env=env, timeout=HOUR), "dead", [1])


@pytest.mark.parametrize("nodes", ["aaaa", "aabb"])
def test_an_all_gather_of_unequal_sizes_is_blamed_and_not_the_barrier(env, nodes):
    def body(me):
        count = 12 if me.rank == 0 else 1
        room = torch.zeros(4, 16, device="npu")

        def gather_and_meet():
            dist.all_gather([row[:count] for row in room], ones(count))
            dist.barrier()

        error = error_of(gather_and_meet)
        dist.destroy_process_group()
        assert room[:, count:].count_nonzero() == 0
        return error

    for error in assert_all_told(run_ranks(body, 4, nodes=nodes, env=env), "mismatch", [0]):
        assert "all_gather #1" in error and "barrier" not in error
        assert "rank 0 called all_gather(12 x float32)" in error
        assert "ranks 1, 2, 3 called all_gather(1 x float32)" in error


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_a_metric_that_is_a_float_on_one_rank(env, dtype):
    def body(me):
        if me.rank == 0:
            return error_of(lambda: dist.reduce(ones(1), 0))
        return error_of(lambda: dist.reduce(ones(1, getattr(torch, dtype)), 0))

    first_line = body.__code__.co_firstlineno
    for error in assert_all_told(run_ranks(body, 4, env=env), "mismatch", [0]):
        assert f"reduce(1 x float32, SUM, root 0) at {HERE}:{first_line + 2} " in error
        assert f"reduce(1 x {dtype}, SUM, root 0) at {HERE}:{first_line + 3} " in error


def test_a_tie_names_both_sides_and_shapes_may_differ(env):
    def body(me):
        dist.all_reduce(ones(6).view((2, 3) if me.rank else (3, 2)))
        return error_of(lambda: dist.broadcast(ones(), me.rank))

    for error in assert_all_told(run_ranks(body, 2, env=env), "mismatch", [0, 1]):
        assert "broadcast #2" in error


def run_an_endless_kernel():
    ones(1).expand(10**5, 10**5, 10**5).sum()


@pytest.mark.parametrize(
    ("stall", "nodes"),
    [
        (stall_until_killed, "aaa"),
        (hold_the_gil, "aaa"),
        (hold_the_gil, "abb"),
        pytest.param(run_an_endless_kernel, "aab", marks=pytest.mark.host_only),
    ],
)
def test_a_stalled_rank_is_named_with_its_stack(env, tmp_path, stall, nodes):
    def body(me):
        dist.barrier()
        me.meet("healthy")
        set_timeout(2)
        _set_label("layers.7 in backward")
        return stall() if me.rank == 0 else error_of(reduce_and_read)

    env["TORCH_HCCL_STALL_WARN_SEC"] = "1"
    errors = run_ranks(body, 3, nodes=nodes, env=env, killed=[0])
    for error in assert_all_told(errors, "stalled", [0]):
        assert "all_reduce of layers.7 in backward" in error.partition("\n")[0]
        assert f"in {stall.__name__}\n" in error.partition("Its Python stack")[2]
        assert "rank/job.py" not in error
    reports = [each["report"] for each in incidents(tmp_path) if each["fatal"]]
    assert len(reports) >= len(set(nodes[1:])) and all(stall.__name__ in each for each in reports)


@pytest.mark.parametrize("nodes", ["aaaa", "abab"])
def test_waits_are_followed_across_groups(env, nodes):
    def body(me):
        pairs = [dist.new_group([rank, rank + 1]) for rank in range(3)]
        me.meet("healthy")
        if me.rank == 3:
            stall_until_killed()
        # Rank 0 times out first, and waits only for a victim.
        set_timeout(1.5 if me.rank == 0 else HOUR, pairs[me.rank])
        return error_of(lambda: reduce_and_read(pairs[me.rank]))

    assert_all_told(run_ranks(body, 4, nodes=nodes, env=env, killed=[3]), "stalled", [3])


@near_and_far
def test_a_rank_that_never_joins_a_new_group(env, nodes):
    def body(me):
        me.meet("healthy")
        if me.rank == 0:
            stall_until_killed()
        return error_of(lambda: dist.new_group(timeout=timedelta(seconds=1.5)))

    errors = run_ranks(body, 3, nodes=nodes, env=env, killed=[0])
    for error in assert_all_told(errors, "stalled", [0]):
        assert "not joined" in error and "stall_until_killed" in error and HERE in error


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_joins_the_job(env, tmp_path, absent):
    def body(me):
        torch.npu.set_device(me.rank)
        me.meet("started")
        if me.rank == absent:
            stall_until_killed()
        return error_of(lambda: me.init(timeout=2))

    assert_all_told(run_ranks(body, 3, env=env, init=False, killed=[absent]), "stalled", [absent])
    (file,) = files_of_latest_job(tmp_path)
    assert explain([file]).reports[0].culprit_ranks == [absent]


def test_a_slow_loader_is_a_warning_until_the_users_timeout(env, tmp_path):
    def body(me):
        seen = []
        watchdog.on_incident(seen.append)
        watchdog.on_incident(lambda _: (tmp_path / f"told {me.rank}").touch())
        me.meet("listening")
        if me.rank == 1:
            assert not await_incident(tmp_path, kind="stalled", culprit_ranks=[1])["fatal"]
            eventually(lambda: len(list(tmp_path.glob("told *"))) == 2, "both callbacks")
        assert reduce_and_read() == 2
        await_incident(tmp_path, resolved=True)
        return [(each["kind"], each["culprit_ranks"], each["fatal"]) for each in seen]

    env |= {"TORCH_HCCL_STALL_WARN_SEC": "1", "CANN_DOUBLE_CONNECT_TIMEOUT": "1"}
    assert run_from_one_start(body, 2, env=env) == [[("stalled", [1], False)]] * 2


@near_and_far
def test_a_stopped_rank_ends_the_job_at_the_heartbeat_limit(env, nodes):
    def body(me):
        dist.barrier()
        me.meet("healthy")
        if me.rank == 0:
            freeze()
        return error_of(reduce_and_read)

    env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] = "2"
    errors = run_ranks(body, 3, nodes=nodes, env=env, killed=[0], timeout=HOUR)
    assert_all_told(errors, "frozen", [0])


@pytest.mark.parametrize(("fate", "kind"), [("SIGKILL", "dead"), ("SIGSTOP", "frozen")])
def test_the_culprit_hosts_the_store(env, fate, kind):
    def body(me):
        meeting, me.store = me.store, store_on_rank_0(me)
        torch.npu.set_device(me.rank)
        me.init()
        dist.barrier()
        set_timeout(2)
        me.store = meeting
        me.meet("ready")
        if me.rank == 0:
            os.kill(os.getpid(), getattr(signal, fate))
        return error_of(reduce_and_read)

    errors = run_ranks(body, 3, nodes="abb", env=env, init=False, killed=[0])
    assert_all_told(errors, kind, [0])


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_swap_works_as_a_batch_and_deadlocks_without(env, nodes):
    def body(me):
        peer, mine, theirs = 1 - me.rank, ones(4 << 20), ones(4 << 20)
        for step in range(100 if nodes == "aa" and torch_npu.driver_name() == "host" else 3):
            mine.fill_(2 * step + me.rank)
            swap = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
            for work in dist.batch_isend_irecv(swap):
                work.wait()
            assert theirs.aminmax() == (2 * step + peer,) * 2
        set_timeout(1)
        return error_of(lambda: (dist.send(mine, peer), dist.recv(theirs, peer), theirs.cpu()))

    assert_all_told(run_ranks(body, 2, nodes=nodes, env=env), "deadlock", [0, 1])


def test_a_deadlock_of_groups_spares_the_bystander(env):
    def body(me):
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        group = groups[me.rank] if me.rank < 2 else None
        dist.barrier()
        me.meet("healthy")
        set_timeout(1, group)
        return error_of(lambda: reduce_and_read(group))

    assert_all_told(run_ranks(body, 3, env=env), "deadlock", [0, 1])


@near_and_far
def test_nan_is_stopped_before_it_spreads(env, nodes):
    def body(me):
        dist.all_reduce(ones() * torch.inf)
        torch.npu.synchronize()
        me.meet("healthy")
        return error_of(lambda: dist.all_reduce(ones() * (torch.nan if me.rank == 2 else 1)))

    env["TORCH_HCCL_NAN_CHECK"] = "1"
    assert_all_told(run_ranks(body, 3, nodes=nodes, env=env), "nonfinite", [2])


@near_and_far
def test_a_straggler_is_named_and_ends_nothing(env, tmp_path, nodes):
    def body(me):
        is_named = ones(1).zero_()
        while not is_named.item():
            work_for(0.08 if me.rank == 1 else 0.04)
            dist.all_reduce(is_named.fill_(bool(watchdog.status()["incident"])))
        assert_group_works()

    run_ranks(body, 3, nodes=nodes, env=env, deadline=60)
    found = {(each["kind"], *each["culprit_ranks"], each["fatal"]) for each in incidents(tmp_path)}
    assert found == {("straggler", 1, False)}


def test_two_faults_at_once(env):
    def body(me):
        dist.barrier()
        me.meet("healthy")
        if me.rank == 1:
            freeze()
        if me.rank == 3:
            eventually(lambda: state_of(1)["silent"] > 2, "rank 1 to fall silent")
            die()
        return error_of(reduce_and_read)

    errors = run_ranks(body, 4, env=env, killed=[1, 3], timeout=HOUR)
    assert all("Suspect: rank 1." in error for error in assert_all_told(errors, "dead", [3]))


def test_a_victim_that_exits_is_not_blamed(env):
    def body(me):
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        me.meet("healthy")
        if me.rank == 0:
            die()
        if me.rank == 1:
            error_of(lambda: reduce_and_read(pairs[0]))
            os._exit(1)
        return error_of(lambda: reduce_and_read(pairs[1]))

    assert_all_told(run_ranks(body, 3, env=env, killed=[0, 1], timeout=HOUR), "dead", [0])


@near_and_far
def test_what_is_no_fault(env, tmp_path, nodes):
    def body(me):
        pair = dist.new_group([1, 2])
        dist.barrier()
        if me.rank == 0:
            return me.announce("finished")  # Nobody needs it any more.
        me.wait_for("finished")
        connect(3 - me.rank)
        if me.rank == 1:
            dist.irecv(ones(), 2)  # Nobody awaits it.
        quiet_period(1.5)  # Past the stall limit.
        dist.barrier(pair)
        return watchdog.status()["incident"]

    env["TORCH_HCCL_STALL_WARN_SEC"] = "1"
    assert run_from_one_start(body, 3, nodes=nodes, env=env) == [None] * 3
    assert not incidents(tmp_path)


def step_with_many_gradients():
    work_for(0.04 * (1 + dist.get_rank()))
    for _ in range(12):
        dist.all_reduce(ones())


@functools.cache
def sharded_model():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(6))).npu()
    for module in (*model, model):
        fully_shard(module)
    # On a loaded machine FSDP2's own time would hide the difference between the ranks.
    for _ in range(2):
        start = time.monotonic()
        model(ones()).sum().backward()
    own_time = torch.tensor(time.monotonic() - start, device="npu")
    dist.all_reduce(own_time, dist.ReduceOp.MAX)
    seconds = max(0.02, own_time.item() / 3)
    for layer in model:
        layer.register_forward_hook(lambda *_: work_for(seconds * (1 + dist.get_rank())))
    return model


def step_with_slow_layers():
    sharded_model()(ones()).sum().backward()


@pytest.mark.host_only
@pytest.mark.parametrize("step", [step_with_many_gradients, step_with_slow_layers])
def test_a_straggler_among_many_collectives_a_step(env, tmp_path, step):
    def body(me):
        for _ in range(20):
            step()
        torch.npu.synchronize()
        return await_incident(tmp_path, kind="straggler")["culprit_ranks"]

    assert run_ranks(body, 2, env=env) == [[1], [1]]


def test_loading_and_checkpoints_make_no_straggler(env, tmp_path):
    def body(me):
        for _ in range(20):
            work_for(0.02 * (me.rank == 0))
            dist.broadcast(ones(), 0)
        for step in range(40):
            work_for(0.3 if me.rank == 0 and step % 8 == 0 else 0.005)
            reduce_and_read()

    run_ranks(body, 3, env=env)
    assert not incidents(tmp_path)


def test_a_slow_callback_does_not_pass_for_a_held_gil(env):
    def body(me):
        watchdog.on_incident(lambda _: stall_until_killed())
        dist.barrier()
        set_timeout(3)
        while me.rank == 0:
            copy.deepcopy([[{"deep": [[1]]}]] * 50)
        return error_of(reduce_and_read)

    env["TORCH_HCCL_STALL_WARN_SEC"] = "0.5"
    # Without the GIL, threads have no names, and reading a running one could crash it.
    assert "Thread MainThread" in run_ranks(body, 2, env=env, killed=[0])[1]


def test_a_rank_that_waits_in_gloo_is_only_a_suspect(env):
    def body(me):
        side = dist.new_group([1, 2], backend="gloo")
        dist.barrier()
        me.meet("healthy")
        set_timeout(1.5)
        if me.rank == 2:
            stall_until_killed()
        return dist.barrier(side) if me.rank == 1 else error_of(reduce_and_read)

    error = run_ranks(body, 3, env=env, killed=[1, 2])[0]
    assert gist(error) == ("stalled", [2]) and "Suspect: rank 1" in error


def test_a_rank_that_waits_in_another_job_is_only_a_suspect(env):
    def body(me):
        torch.npu.set_device(me.rank)
        me.init("gloo")
        pairs = [dist.new_group([rank, rank + 1], backend="hccl") for rank in range(2)]
        me.meet("healthy")
        if me.rank > 0:
            stall_until_killed() if me.rank == 2 else reduce_and_read(pairs[1])
        set_timeout(1.5, pairs[0])
        return error_of(lambda: reduce_and_read(pairs[0]))

    error = run_ranks(body, 3, env=env, init=False, killed=[1, 2])[0]
    assert gist(error) == ("stalled", []) and "Suspect: rank 1" in error


def test_a_late_joiner_is_a_warning_that_is_resolved(env, tmp_path):
    def body(me):
        if me.rank == 1:
            await_incident(tmp_path, kind="stalled", culprit_ranks=[1], resolved=False)
        me.init()

    run_ranks(body, 2, env=env | {"TORCH_HCCL_STALL_WARN_SEC": "0.3"}, init=False)
    assert [each["resolved"] for each in incidents(tmp_path)] == [True]


def test_a_rank_that_has_used_no_group_is_told_too(env):
    def body(me):
        data, pair = ones(4 + me.rank), dist.new_group([0, 1])
        me.meet("healthy")
        if me.rank < 2:
            return error_of(lambda: dist.all_reduce(data, group=pair))
        error = error_of(lambda: repeat_until_error(data.cpu))
        dist.destroy_process_group()
        assert data.tolist() == [1] * 6
        return error

    assert_all_told(run_ranks(body, 3, env=env, deadline=60), "mismatch", [0, 1])


def test_the_end_of_a_stall_blames_nobody_else(env, tmp_path):
    def body(me):
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        if me.rank == 2:
            await_incident(tmp_path, kind="stalled")
        if me.rank > 0:
            reduce_and_read(pairs[1])
            be_late(0.15)  # Rank 0 has waited past the limit, and now only for rank 1.
        if me.rank < 2:
            reduce_and_read(pairs[0])
        await_incident(tmp_path, resolved=True)

    run_from_one_start(body, 3, env=env | {"TORCH_HCCL_STALL_WARN_SEC": "2"})
    assert [each["culprit_ranks"] for each in incidents(tmp_path)] == [[2]]


@pytest.mark.host_only
@pytest.mark.parametrize("nodes", ["aaaa", "aabb"])
def test_a_crashed_rank_is_no_victim_of_what_its_own_exit_fails(env, nodes):
    def body(me):
        side = dist.new_group()
        for group in side, None:
            assert_group_works(group)
        me.meet("healthy")
        if me.rank != 0:
            me.wait_for("gone")
            return error_of(lambda: [reduce_and_read() for _ in range(2)])
        # As with a checkpoint in the background. The second waits for the first on the stream.
        dist.all_reduce(ones(), group=side, async_op=True).wait()
        dist.all_reduce(torch.empty(1, device="npu"), async_op=True).wait()
        # What happens at the exit, with time between its steps.
        _set_process_ending("exception", "ValueError: a bad sample")
        side._get_backend(torch.device("npu")).abort()
        me.announce("gone")
        work_for(0.3)
        _finish_all_groups(drain=False)
        os._exit(1)

    errors = run_ranks(body, 4, nodes=nodes, env=env, killed=[0])
    assert_all_told(errors, "dead", [0])
