"""The watchdog on a backend that is not ours, with `TORCH_NPU_WATCHDOG=all`."""

import gc
import json
import os
import pickle
import signal
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from programs import eventually, free_port, stall_until_killed, wait_for_exit, work_for
from scrapes import fetch, series
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_npu_watchdog as watchdog
from multiproc.harness import run_ranks
from multiproc.verdicts import (
    HOUR,
    assert_all_told,
    await_blocked,
    await_incident,
    die,
    error_of,
    freeze,
    gist,
    hold_the_gil,
    incidents,
    monitor_pid,
    repeat_until_error,
    state_of,
)
from torch_npu_watchdog.cli import main

near_and_far = pytest.mark.parametrize("nodes", ["aaa", "abb"])


@pytest.fixture
def env(env):
    return env | {"TORCH_NPU_WATCHDOG": " All "}


def on_gloo(body, size, env, timeout=HOUR, **options):
    def joined(me):
        me.meet("started")
        me.init("gloo", timeout=timeout)
        monitor_pid()
        me.meet("watched")
        return body(me)

    return run_ranks(joined, size, env=env, init=False, **options)


def total(group=None):
    dist.all_reduce(data := torch.ones(4), group=group)
    return data[0].item()


def test_every_call_gives_what_it_gives_unwatched(env, tmp_path):
    def body(me):
        rank, mine = me.rank, torch.full((6,), me.rank + 1.0)
        results = [total()]
        dist.broadcast(data := mine.clone(), 1)
        dist.reduce(summed := mine.clone(), 2, dist.ReduceOp.MAX)
        dist.all_gather(parts := [torch.zeros(6) for _ in range(3)], mine)
        dist.all_gather_single(whole := torch.zeros(18), mine)
        dist.reduce_scatter_single(part := torch.zeros(2), mine)
        dist.all_to_all_single(uneven := torch.zeros(3 * rank + 3), mine, [rank + 1] * 3, [1, 2, 3])
        dist.gather(mine, parts if rank == 0 else None, 0)
        dist.scatter(piece := torch.zeros(6), parts if rank == 0 else None, 0)
        dist.all_gather_object(objects := [None] * 3, "x" * rank)
        dist.all_reduce(sparse := mine.to_sparse())
        dist.monitored_barrier()
        with torch.inference_mode():
            results.append(functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist())
        results.append(functional.reduce_scatter_tensor(mine, "sum", 0, dist.group.WORLD).tolist())
        # Gloo matches by tag, and not in order.
        sends = [dist.isend(torch.ones(tag), (rank + 1) % 3, tag=tag) for tag in (1, 2)]
        for tag in 2, 1:
            dist.recv(torch.zeros(tag), (rank - 1) % 3, tag=tag)
        for work in sends:
            work.wait()
        pair = dist.new_group([0, 2])
        if rank != 1:
            results.append(
                dist.recv(torch.zeros(1), group=pair) if rank else dist.send(mine[:1], 2, pair)
            )
            dist.destroy_process_group(pair)
        dist.barrier()
        # Calls that are refused, on one rank or on all, leave the group usable.
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_reduce(mine, dist.ReduceOp.BAND)
        if rank == 0:
            with pytest.raises((RuntimeError, ValueError)):
                dist.all_gather([mine], mine)
        # Not a barrier: Gloo's raises again the error of a call that its thread has yet to drop.
        results.append(total())
        tensors = data, summed * (rank == 2), *parts, whole, part, uneven, piece, sparse.to_dense()
        return results, objects, [tensor.tolist() for tensor in tensors]

    assert on_gloo(body, 3, env, nodes="aab") == run_ranks(
        lambda me: (me.init("gloo"), body(me))[1], 3, init=False
    )
    assert not incidents(tmp_path)


def test_no_tensor_is_kept_alive_and_a_waits_own_limit_ends_nothing(env, tmp_path):
    def body(me):
        if me.rank == 1:
            me.wait_for("gave up")
        data = torch.ones(4)
        work, storage = dist.all_reduce(data, async_op=True), weakref.ref(data.untyped_storage())
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timeout=timedelta(seconds=0.05))
            me.announce("gave up")
        work.wait()
        del data, work
        eventually(lambda: gc.collect() >= 0 and storage() is None, "the tensor to be freed")

    on_gloo(body, 2, env)
    assert not incidents(tmp_path)


def test_dynamo_compiles_nothing_of_the_recorder(env):
    def body(me):
        @torch.compile(backend="eager")
        def step(data):
            work = dist.all_reduce(data := data + 1, async_op=True)
            work.wait()
            return data * 2

        assert [step(torch.ones(1)).item() for _ in range(3)] == [8] * 3
        seen = [each() for each in torch._dynamo.convert_frame.input_codes.seen]
        return {code.co_filename for code in seen if code}

    for files in on_gloo(body, 2, env):
        assert files and not any("torch_npu_watchdog" in file for file in files)


def test_a_listener_may_outlast_its_peer(env, tmp_path):
    def body(me):
        control = dist.new_group()
        total()
        if me.rank == 1:
            return me.wait_for("listening")

        def listen():
            work = dist.irecv(torch.ones(1), 1, control)
            me.announce("listening")
            with pytest.raises(RuntimeError, match="Connection"):
                work.wait()
            heard.append(True)

        heard, listener = [], threading.Thread(target=listen)
        listener.start()
        listener.join()
        assert heard

    on_gloo(body, 2, env)
    assert not incidents(tmp_path)


def test_a_call_lets_go_of_the_gil(env):
    def body(me):
        if me.rank == 0:
            # By the clock, since the board shows a call a moment before it is made.
            threading.Timer(0.2, me.announce, ["another thread has run"]).start()
        else:
            me.wait_for("another thread has run")
        dist.monitored_barrier()

    on_gloo(body, 2, env, deadline=30)


@near_and_far
@pytest.mark.parametrize("fate", [die, lambda: 1 / 0, lambda: None], ids=["kill", "raise", "leave"])
def test_dead(env, nodes, fate):
    def body(me):
        total()
        me.meet("healthy")
        if me.rank != 1:
            return error_of(lambda: repeat_until_error(total))
        try:
            fate()
        except ZeroDivisionError:
            dist.destroy_process_group()

    errors = on_gloo(body, 3, env, nodes=nodes, killed=[1] * (fate is die))
    for error in assert_all_told(errors, "dead", [1]):
        assert "waits in all_reduce" in error or "wait in all_reduce" in error
        assert ("ZeroDivisionError" in error) == ("exception" in error.partition("\n")[0])


@near_and_far
def test_a_mismatch_that_hangs(env, nodes):
    def body(me):
        return error_of(lambda: dist.broadcast(torch.ones(4), 0) if me.rank == 2 else total())

    for error in assert_all_told(on_gloo(body, 3, env, nodes=nodes), "mismatch", [2]):
        assert "rank 2 called broadcast(4 x float32, root 0)" in error
        assert "ranks 0, 1 called all_reduce(4 x float32, SUM) at " in error and "in total" in error


@near_and_far
def test_a_mismatch_over_which_gloo_aborts_a_victim(env, tmp_path, nodes):
    def body(me):
        total()
        try:
            dist.all_reduce(torch.ones(4000 if me.rank == 2 else 1000))
            repeat_until_error(total)
        finally:
            os._exit(1)

    def watched(me):
        if me.rank < 3:
            me.size = 3
            me.init("gloo")
            return body(me)
        return await_incident(tmp_path, fatal=True)

    *_, incident = run_ranks(watched, 4, nodes=nodes + "c", env=env, init=False, killed=[0, 1, 2])
    assert (incident["kind"], incident["culprit_ranks"]) == ("mismatch", [2]), incident["report"]
    assert "rank 2 called all_reduce(4000 x float32, SUM)" in incident["report"]


@pytest.mark.parametrize(
    ("stall", "nodes", "spies"),
    [(stall_until_killed, "abb", False), (hold_the_gil, "aaa", False), (hold_the_gil, "abb", True)],
)
def test_stalled_with_its_stack_and_never_frozen(env, tmp_path, stall, nodes, spies):
    def body(me):
        total()
        return stall() if me.rank == 0 else error_of(total)

    if not spies:  # As where the kernel does not allow it.
        (tmp_path / "py-spy").symlink_to("/bin/false")
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    env |= {"TORCH_HCCL_STALL_WARN_SEC": "1", "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC": "2"}
    errors = on_gloo(body, 3, env, timeout=3.5, nodes=nodes, killed=[0])
    for error in assert_all_told(errors, "stalled", [0]):
        stack = error.partition("Its Python stack")[2]
        assert f"in {stall.__name__}\n" in stack
        # Only faulthandler knows no names.
        assert ("Thread MainThread" in stack) == (spies or stall is stall_until_killed)


def test_frozen(env):
    def body(me):
        total()
        me.meet("healthy")
        return freeze() if me.rank == 0 else error_of(total)

    env["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"] = "2"
    assert_all_told(on_gloo(body, 3, env, nodes="aab", killed=[0]), "frozen", [0])


def test_a_deadlock_of_groups_spares_the_bystander(env):
    def body(me):
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        total()
        if me.rank == 0:
            groups[0].set_timeout(timedelta(seconds=1))
        return error_of(lambda: total(groups[me.rank] if me.rank < 2 else None))

    assert_all_told(on_gloo(body, 3, env), "deadlock", [0, 1])


def test_a_rank_that_never_joins(env):
    def body(me):
        if me.rank == 1:
            stall_until_killed()
        return error_of(lambda: dist.new_group(timeout=timedelta(seconds=1.5)))

    for error in assert_all_told(on_gloo(body, 2, env, killed=[1]), "stalled", [1]):
        assert "not joined" in error

    def late(me):
        me.meet("started")
        return (
            stall_until_killed() if me.rank == 1 else error_of(lambda: me.init("gloo", timeout=1))
        )

    assert_all_told(run_ranks(late, 3, env=env, init=False, killed=[1]), "stalled", [1])


def test_nonfinite(env):
    def body(me):
        total()
        me.meet("healthy")
        return error_of(lambda: dist.all_reduce(torch.ones(2) * (torch.nan if me.rank else 1)))

    assert_all_told(on_gloo(body, 2, env | {"TORCH_HCCL_NAN_CHECK": "1"}), "nonfinite", [1])


@pytest.mark.parametrize("style", ["plain", "DDP"])
def test_straggler(env, tmp_path, style):
    def body(me):
        model = DistributedDataParallel(nn.Linear(4, 4))
        for _ in range(25):
            work_for(0.08 if me.rank == 1 else 0.03)
            model(torch.ones(4)).sum().backward() if style == "DDP" else total()
        return await_incident(tmp_path, kind="straggler")["culprit_ranks"]

    assert on_gloo(body, 3, env) == [[1]] * 3


def test_a_listener_and_a_late_wait_are_no_fault(env, tmp_path):
    def body(me):
        control = dist.new_group()
        listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - me.rank, control))
        total()
        listener.start()
        for _ in range(20):  # Rank 0 waits at once, and rank 1 overlaps.
            work_for(0.05 * (me.rank == 0))
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work_for(0.05 * me.rank)
            work.wait()
        dist.send(torch.ones(1), 1 - me.rank, control)
        listener.join()

    on_gloo(body, 2, env | {"TORCH_HCCL_STALL_WARN_SEC": "0.8"})
    assert not incidents(tmp_path)


@pytest.mark.both_drivers
@pytest.mark.parametrize("default", ["hccl", "gloo", "cpu:gloo,npu:hccl"])
def test_a_wait_is_followed_from_hccl_into_gloo(env, default):
    def body(me):
        torch.npu.set_device(me.rank)
        me.init(default)
        on_device, on_host = (
            dist.new_group([0, 1], backend="hccl"),
            dist.new_group([1, 2], backend="gloo"),
        )
        me.meet("healthy")
        if me.rank == 2:
            stall_until_killed()
        if me.rank == 1:
            return error_of(lambda: total(on_host))
        on_device.set_timeout(timedelta(seconds=1.5))
        return error_of(lambda: dist.all_reduce(torch.ones(1, device="npu"), group=on_device))

    for error in assert_all_told(
        run_ranks(body, 3, env=env, init=False, killed=[2]), "stalled", [2]
    ):
        assert "Suspect" not in error


def test_a_job_can_start_over_after_a_verdict(env):
    def body(me):
        error_of(lambda: dist.barrier() if me.rank else total())
        dist.destroy_process_group()
        me.store = dist.PrefixStore("again", me.store)
        me.init("gloo")
        return total(), watchdog.status()["incident"]

    assert on_gloo(body, 2, env) == [(2, None)] * 2


def test_metrics_status_and_dumps_are_those_of_hccl(env, tmp_path, capsys):
    port = free_port()

    def body(me):
        seen = []
        watchdog.on_incident(seen.append)
        for _ in range(3):
            total()
        counts = series(fetch(port), "collectives_total", "op", rank=str(me.rank))
        own = state_of(me.rank)
        entries = pickle.loads(watchdog.dump(tmp_path / f"own{me.rank}.x").read_bytes())["entries"]
        me.meet("looked")
        error_of(lambda: dist.barrier() if me.rank == 2 else total())
        assert eventually(lambda: seen, "the callback")[0]["kind"] == "mismatch"
        return counts, own["groups"][0]["queues"][0]["completed"], entries[-1]["profiling_name"]

    results = on_gloo(body, 3, env | {"TORCH_NPU_METRICS_PORT": port})
    assert results == [({"all_reduce": 3}, 3, "gloo:all_reduce")] * 3
    assert main(["explain", "--json", *map(str, tmp_path.glob("trace-*"))]) == 0
    assert gist(json.loads(capsys.readouterr().out)["summary"]) == ("mismatch", [2])


@pytest.mark.parametrize("place", ["backward", "recv", "monitored_barrier"])
def test_a_rank_that_cannot_be_interrupted_is_ended(env, place):
    def body(me):
        model, side = DistributedDataParallel(nn.Linear(2, 2)), dist.new_group()
        me.store.set(f"pid {me.rank}", str(os.getpid()))
        me.meet("ready")
        if me.rank == 1:
            await_blocked(0)
            error = error_of(lambda: dist.barrier(side))
            wait_for_exit(int(me.store.get("pid 0")))
            return error
        dist.all_reduce(torch.ones(1), group=side, async_op=True)
        if place == "backward":
            model(torch.ones(2)).sum().backward()
        dist.recv(torch.ones(1), 1) if place == "recv" else dist.monitored_barrier()

    assert_all_told(on_gloo(body, 2, env, killed=[0], deadline=60), "mismatch", [0, 1])


def test_ranks_that_a_launcher_stops_are_no_culprits(env, tmp_path):
    def body(me):
        if me.rank < 3:
            me.size = 3
            me.init("gloo")
            monitor_pid()
            me.meet("watched")
            os.kill(os.getpid(), signal.SIGKILL if me.rank == 1 else signal.SIGTERM)
        return await_incident(tmp_path, fatal=True)

    *_, incident = run_ranks(body, 4, env=env, init=False, killed=[0, 1, 2])
    assert (incident["kind"], incident["culprit_ranks"]) == ("dead", [1])


def test_a_rank_that_holds_the_gil_after_a_verdict_is_killed(env):
    def body(me):
        me.store.set(f"pid {me.rank}", str(os.getpid()))
        total()
        if me.rank == 0:
            hold_the_gil()
        error_of(total)
        dist.destroy_process_group()
        wait_for_exit(int(me.store.get("pid 0")))

    on_gloo(body, 2, env | {"TORCH_HCCL_GRACE_PERIOD_SEC": "1"}, timeout=2, killed=[0])


def test_the_switch():
    def body(me):
        os.environ["TORCH_NPU_WATCHDOG"] = "every"
        with pytest.raises(ValueError, match=r"TORCH_NPU_WATCHDOG='every'.*0, 1 or all"):
            me.init("gloo")
        del os.environ["TORCH_NPU_WATCHDOG"]
        me.init("gloo")
        with pytest.raises(RuntimeError, match="No watchdog is running"):
            watchdog.status()

    run_ranks(body, 1, init=False)
