"""What is particular to the cann driver: vendor errors, set-up, the rank table and the abort."""

import ctypes
import json
import os
import re
import signal
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path

import cann_double
import pytest
import torch
import torch.distributed as dist
from programs import be_late, eventually

from multiproc.harness import run_ranks
from multiproc.hccl.vendor_log import vendor_log
from multiproc.reference import assert_group_works
from multiproc.verdicts import error_of, gist, ones, set_timeout
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

pytestmark = pytest.mark.cann_only


@pytest.fixture
def env(tmp_path):
    return {"CANN_DOUBLE_LOG": f"{tmp_path}/log", "TORCH_NPU_INCIDENT_DIR": str(tmp_path)}


def group_with(timeout=None, **config):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = config
    return dist.new_group(pg_options=options, timeout=timeout)


def start(me, inject=None):
    if inject:
        os.environ["CANN_DOUBLE_INJECT"] = inject
    torch.npu.set_device(me.rank)
    me.init()


@pytest.mark.parametrize("pause", [0, 0.2], ids=["while it waits", "before the call"])
@pytest.mark.parametrize(
    ("code", "marker"), [(507053, "UCE ERROR"), (507054, "HBM MULTI BIT ECC ERROR"), (507015, "")]
)
def test_a_failed_task_is_a_device_error_for_the_whole_job(env, code, marker, pause):
    def body(me):
        start(me, f"task:aclrtMemcpyAsync={code}@1" if me.rank == 1 else None)
        assert_group_works()
        me.meet("healthy")
        with pytest.raises(RuntimeError) as caught:
            data = torch.ones(4).pin_memory().to("npu", non_blocking=True)
            be_late(pause)
            dist.all_reduce(data)
            data.cpu()
        return str(caught.value)

    errors = run_ranks(body, 3, env=env, init=False)
    assert all(marker in error and f"CANN error {code}" in error for error in errors), errors
    assert gist(errors[0]) == gist(errors[2]) == ("device_error", [1])


def test_a_rank_that_hccl_refuses_is_named_when_it_leaves(env):
    def body(me):
        start(me, "HcclAllReduce=4@2" if me.rank == 1 else None)
        assert_group_works()
        me.meet("healthy")
        return error_of(lambda: dist.all_reduce(ones()))

    others, own = run_ranks(body, 2, env=env, init=False)
    assert gist(others) == ("dead", [1]) and "HCCL error 4" in own


@pytest.mark.parametrize("ahead", [1, 20])
def test_a_mismatch_behind_unfinished_operations(env, ahead):
    def body(me):
        start(me, "hang:HcclAllReduce@2")
        assert_group_works()
        me.meet("healthy")
        data = ones()
        for _ in range(ahead):
            dist.all_reduce(data)
        return error_of(lambda: dist.broadcast(data, me.rank // 2))

    for error in run_ranks(body, 3, env=env, init=False):
        assert gist(error) == ("mismatch", [2]) and f"broadcast #{ahead + 2} " in error


def test_a_refused_call_gives_the_vendors_code_and_text(env):
    def body(me):
        os.environ["CANN_DOUBLE_INJECT"] = "aclrtCreateStreamWithConfig=207008"
        with pytest.raises(RuntimeError, match=r"(?s)WithConfig failed.* 207008\.\n\w.*ERR00100"):
            torch.npu.current_stream().synchronize()

    run_ranks(body, 1, env=env, init=False)


def test_an_event_of_a_capture_is_refused_as_such_while_its_stream_is_busy():
    def body(me):
        data, event = ones(), torch.npu.Event(enable_timing=True)
        with torch.npu.graph(torch.npu.NPUGraph()):
            data.add_(1)
            event.record()
        with pytest.raises(NotImplementedError, match="recorded in a capture"):
            event.elapsed_time(event)

    run_ranks(body, 1, env={"CANN_DOUBLE_LATENCY": 0.2}, init=False)


def test_npu_stream_is_the_vendors_handle():
    def body(me):
        stream = torch.npu.Stream()
        handle = ctypes.c_void_p(stream.npu_stream)
        runtime = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so")
        assert runtime.aclrtSynchronizeStream(handle) == 0
        assert torch.npu.ExternalStream(stream.npu_stream) == stream

    run_ranks(body, 1, init=False)


def test_a_hung_collective_is_ended_by_the_abort_and_the_job_can_start_over(env):
    def body(me):
        start(me, "hang:HcclAllReduce@2")
        assert_group_works()
        me.meet("healthy")
        set_timeout(1)
        error = error_of(lambda: dist.all_reduce(ones()))
        dist.destroy_process_group()
        assert re.search("(?s)aclrtDeviceTaskAbort.*HcclCommDestroy", vendor_log())
        me.init()
        assert_group_works()
        assert "refused" not in vendor_log()
        return gist(error)

    assert run_ranks(body, 2, env=env, init=False) == [("hung", [])] * 2


def test_a_kernel_that_never_ends(env):
    def body(me):
        start(me, "hang:aclrtMemcpyAsync" if me.rank == 1 else None)
        assert_group_works()
        me.meet("healthy")
        set_timeout(1)
        data = torch.ones(4).pin_memory().to("npu", non_blocking=True)
        return gist(error_of(lambda: dist.all_reduce(data)))

    assert run_ranks(body, 3, env=env, init=False) == [("stalled", [1])] * 3


def test_a_signal_handler_gets_the_usual_errors_while_a_group_connects(env):
    def body(me):
        aborted, data, errors = dist.new_group(), ones(), []
        aborted.abort()

        def handler(number, frame):
            if frame.f_code.co_name == "all_reduce":
                signal.setitimer(signal.ITIMER_REAL, 0)
                errors.append(error_of(lambda: dist.all_reduce(data, group=aborted)))
                me.announce("handled")

        if me.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
        else:
            me.wait_for("handled")
        dist.all_reduce(data)
        return errors

    (error,), _ = run_ranks(body, 2, env=env)
    assert "destroyed or aborted" in error


def test_the_users_timeout_governs_connecting(env):
    def body(me):
        large = torch.ones(1 << 16, device="npu")  # For which HCCL takes another algorithm.
        calls = (
            assert_group_works,
            partial(dist.broadcast, ones(), 0),
            partial(dist.all_reduce, large),
        )
        for call in calls:
            be_late(1.5 * me.rank)
            call()
        set_timeout(1)
        if me.rank == 1:
            return me.wait_for("told")
        error = error_of(lambda: dist.reduce(ones(), 0))
        me.announce("told")
        return gist(error)

    env["CANN_DOUBLE_CONNECT_TIMEOUT"] = "1"
    assert run_ranks(body, 2, env=env)[0] == ("stalled", [1])


@pytest.mark.parametrize("days", [0.1, 7])
def test_an_all_to_all_that_blocks_its_caller_has_a_deadline_and_leaks_nothing(env, days):
    def body(me):
        group = group_with(timedelta(days=days), group_name="experts")
        exchange = partial(dist.all_to_all_single, ones(), ones(), [2, 2], [2, 2], group=group)
        exchange()
        set_timeout(1, group)
        if me.rank == 1:
            return me.wait_for("told")
        error = error_of(exchange)
        dist.destroy_process_group()
        me.announce("told")
        assert re.search("(?m)^HcclCommDestroy rank=0 name=experts$", vendor_log())
        assert "HcclCommDestroy" not in vendor_log().partition("aclrtDeviceTaskAbort")[0]
        return gist(error)

    env.update(CANN_DOUBLE_STAGED=1, CANN_DOUBLE_HOST_GRACE=600)
    assert run_ranks(body, 2, nodes="ab", env=env)[0] == ("stalled", [1])


@pytest.mark.parametrize(
    ("seconds", "config"),
    [
        ((600, 600), {}),
        ((2**16 + 1, 2**16 + 2), {}),
        pytest.param((600, 2**16 + 1), {}, marks=pytest.mark.long),
        pytest.param((600, 600), {"hccl_exec_timeout": 0}, marks=pytest.mark.long),
    ],
    ids=["usual", "longer than 16 bits", "longer on one rank", "none"],
)
def test_an_all_to_all_across_servers_waits_for_a_late_peer(env, seconds, config):
    def body(me):
        group = group_with(timedelta(seconds=seconds[me.rank]), **config)
        for delay in (0, 3):
            sent, received = torch.arange(2, device="npu") + 2 * me.rank, ones(2, torch.int64)
            be_late(delay * me.rank)
            dist.all_to_all_single(received, sent, [1, 1], [1, 1], group=group)
            assert received.tolist() == [me.rank, me.rank + 2]
        return re.findall(r"exec_timeout=(\d+)", vendor_log())

    env.update(CANN_DOUBLE_STAGED=1, CANN_DOUBLE_HOST_GRACE=2)
    for (limit,), timeout in zip(run_ranks(body, 2, nodes="ab", env=env), seconds, strict=True):
        assert int(limit) == 0 or timeout < int(limit) < 2**16


def test_an_abort_waits_for_a_communicator_that_is_being_destroyed(env):
    def body(me):
        leaving = group_with(group_name="leaving")
        assert_group_works(leaving)
        assert_group_works()
        os.environ["CANN_DOUBLE_DESTROY_TIME"] = "1"
        destroying = threading.Thread(target=dist.destroy_process_group, args=(leaving,))
        destroying.start()
        eventually(lambda: "HcclCommDestroy rank=0 name=leaving" in vendor_log(), "HCCL's call")
        torch.npu.stop_device(0)
        destroying.join()
        del os.environ["CANN_DOUBLE_DESTROY_TIME"]
        return vendor_log()

    (log,) = run_ranks(body, 1, env=env)
    assert "aclrtDeviceTaskAbort" in log and "refused" not in log


def distinct_sums(rank, group=None):
    """Of numbers whose sum depends on the order."""
    sums = [torch.tensor([1e8, 1.0, -1e8][rank], device="npu") for _ in range(3)]
    for each in sums:
        dist.all_reduce(each, group=group)
    return len({each.item() for each in sums})


def test_reductions_follow_deterministic_mode(env):
    def body(me):
        assert distinct_sums(me.rank) > 1
        torch.use_deterministic_algorithms(True)
        be_late(2.5 * (me.rank == 1))  # For longer than HCCL waits to connect the new algorithm.
        later = dist.new_group()
        assert distinct_sums(me.rank) == distinct_sums(me.rank, later) == 1
        torch.use_deterministic_algorithms(False)
        assert distinct_sums(me.rank) > 1 and distinct_sums(me.rank, later) > 1
        torch.use_deterministic_algorithms(me.rank == 0)
        return error_of(lambda: dist.reduce(ones(), 0))

    env.update(CANN_DOUBLE_REORDER=1, CANN_DOUBLE_CONNECT_TIMEOUT=2)
    errors = run_ranks(body, 3, env=env)
    assert any("use_deterministic_algorithms(True) is set on 1 of the 3" in each for each in errors)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("CANN_DOUBLE_HCCL_CAPABILITY", 4, "too old"), ("HCCL_DETERMINISTIC", "false", "is set")],
)
def test_deterministic_mode_is_refused_where_it_comes_too_late(env, name, value, cause):
    def body(me):
        assert distinct_sums(me.rank) > 1
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match=f"use_deterministic_algorithms.*{cause}"):
            dist.all_reduce(ones())
        dist.all_reduce(count := ones(1, torch.int32))
        assert count.item() == 3
        assert distinct_sums(me.rank, dist.new_group()) == 1
        torch.use_deterministic_algorithms(True, warn_only=True)
        assert distinct_sums(me.rank) > 1

    run_ranks(body, 3, env=env | {"CANN_DOUBLE_REORDER": 1, name: value})


def test_groups_with_one_buffer_name_share_a_stream(env):
    def body(me):
        groups = [group_with(hccl_buffer_name="shared") for _ in range(2)]
        data = ones()
        for group in groups * 2:
            dist.all_reduce(data.add_(1), group=group)
            dist.all_reduce(data, group=group, async_op=True).wait()
            dist.all_to_all_single(data, data - 1, group=group)
        assert data.tolist() == [511] * 4
        dist.destroy_process_group(groups[0])
        assert_group_works(groups[1])
        assert "buffer_name=shared" in vendor_log() and "refused" not in vendor_log()

    run_ranks(body, 2, env=env)


def test_dropping_work_from_a_shared_stream_fails_the_other_groups_on_it(env):
    def body(me):
        first, second = (group_with(hccl_buffer_name="shared") for _ in range(2))
        for group in (first, second):
            assert_group_works(group)
        if me.rank == 1:
            return me.wait_for("told")
        dist.all_reduce(ones(), group=first, async_op=True)
        work = dist.all_reduce(data := ones(), group=second, async_op=True)
        first.abort()
        error = error_of(lambda: (work.wait(), data.cpu()))
        me.announce("told")
        return error

    assert "hccl_buffer_name" in run_ranks(body, 2, env=env | {"TORCH_NPU_WATCHDOG": 0})[0]


SENDS = {
    "tag": ((4, torch.float32, 1), "send(4 x float32, tag 1)"),
    "count": ((8, torch.float32, 0), "send(8 x float32)"),
    "nothing": ((0, torch.float32, 0), "send(0 x float32)"),
    "dtype": ((4, torch.int32, 0), "send(4 x "),
}


@pytest.mark.parametrize("difference", SENDS)
def test_a_later_send_and_receive_that_disagree_both_fail_and_write_nothing(env, difference):
    (count, dtype, tag), phrase = SENDS[difference]

    def body(me):
        room = torch.zeros(4, device="npu")
        for good in (0, -1, 2**31 - 1):
            dist.recv(room, 0, tag=good) if me.rank else dist.send(room, 1, tag=good)
        work = dist.irecv(room, 0) if me.rank else dist.isend(ones(count, dtype), 1, tag=tag)
        eventually(work.is_completed, "the failure of work that nobody waits for")
        error = error_of(work.wait)
        dist.destroy_process_group()
        assert room.count_nonzero() == 0 and "refused" not in vendor_log()
        return error

    for error in run_ranks(body, 2, env=env | {"TORCH_NPU_WATCHDOG": 0}):
        assert "Transfer mismatch" in error
        assert f"rank 0 called {phrase}" in error and "rank 1 called recv(4 x " in error


def test_the_watchdog_names_both_ends_of_swapped_tags(env):
    def body(me):
        call, tags = (dist.irecv, (2, 1)) if me.rank else (dist.isend, (1, 2))
        batch = [dist.P2POp(call, ones(), 1 - me.rank, tag=tag) for tag in tags]
        return error_of(lambda: [work.wait() for work in dist.batch_isend_irecv(batch)])

    for error in run_ranks(body, 2, env=env):
        assert gist(error) == ("mismatch", [0, 1]) and "tag 1" in error and "tag 2" in error


def test_the_tags_of_a_send_to_the_rank_itself_are_compared(env):
    def body(me):
        batch = [dist.P2POp(dist.isend, ones(), 0, tag=1), dist.P2POp(dist.irecv, ones(), 0)]
        return error_of(lambda: [work.wait() for work in dist.batch_isend_irecv(batch)])

    assert "Transfer mismatch" in run_ranks(body, 1, env=env | {"TORCH_NPU_WATCHDOG": 0})[0]


def test_a_cann_that_cannot_compare_tags_refuses_them(env):
    def body(me):
        transfer = partial(dist.recv if me.rank else dist.send, data := ones() * me.rank)
        with pytest.raises(RuntimeError, match="cannot compare tags"):
            transfer(1 - me.rank, tag=1)
        transfer(1 - me.rank)
        assert data.tolist() == [0] * 4

    env["ASCEND_HOME_PATH"] = str(cann_double.home().with_name("old-cann"))
    run_ranks(body, 2, env=env)


def test_an_old_hccl_is_given_every_setting(env):
    def body(me):
        assert_group_works()
        return vendor_log()

    env.update(CANN_DOUBLE_HCCL_CAPABILITY=4, HCCL_BUFFSIZE=64, HCCL_DETERMINISTIC="true")
    log = run_ranks(body, 2, env=env)[0]
    assert "buffer=64" in log and "deterministic=1" in log


def test_a_batch_is_enqueued_stream_by_stream_in_turn(env):
    def body(me):
        for _ in range(2):  # The first connects.
            transfers = [
                dist.P2POp(op, ones(), 1 - me.rank) for op in [dist.isend] * 3 + [dist.irecv] * 3
            ]
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
        torch.npu.synchronize()
        return re.findall("Hccl(Send|Recv)", vendor_log())[-6:]

    assert run_ranks(body, 2, env=env) == [["Send", "Recv"] * 3] * 2


@pytest.mark.parametrize("way", ["Ctrl-C", "abort"])
def test_connecting_can_be_interrupted(env, way):
    def body(me):
        data = ones()
        if me.rank == 1:
            return me.wait_for("freed")
        if way == "abort":
            timer = threading.Timer(0.5, dist.distributed_c10d._abort_process_group)
        else:
            timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        with pytest.raises(dist.DistBackendError if way == "abort" else KeyboardInterrupt):
            dist.all_reduce(data)
        timer.join()
        me.announce("freed")

    run_ranks(body, 2, env=env, timeout=3600)


def test_hccl_config_reaches_the_vendor(env):
    def body(me):
        group = group_with(group_name="experts", hccl_buffer_size=77)
        backend = group._get_backend(torch.device("npu"))
        assert backend.get_hccl_comm(me.rank) != 0
        return next(line for line in vendor_log().splitlines() if "experts" in line)

    assert all("77" in line for line in run_ranks(body, 2, env=env))


def test_two_ranks_on_one_device(env):
    def body(me):
        me.init()
        return error_of(lambda: dist.all_reduce(ones()))

    assert any("shares device 0" in error for error in run_ranks(body, 2, env=env, init=False))


def table(*servers):
    def device(index, rank):
        return {"device_id": index, "rank_id": rank, "device_ip": f"192.0.2.{rank}"}

    listed = [
        {"server_id": f"node{number}", "device": [device(*each) for each in enumerate(ranks)]}
        for number, ranks in enumerate(servers)
    ]
    return {
        "status": "completed",
        "version": 1.0,
        "server_count": len(listed),
        "server_list": listed,
    }


def test_a_rank_table_as_people_save_it_makes_the_world_and_its_parts(env, tmp_path):
    text = json.dumps(table([0, 1, 2]), indent=2).replace("\n", "\r\n")
    (tmp_path / "saved.json").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "ranks.json").symlink_to("saved.json")

    def body(me):
        assert_group_works()
        pair = dist.new_group([1, 2])
        if me.rank > 0:
            assert_group_works(pair)
            (dist.send if me.rank == 1 else dist.recv)(ones(), 3 - me.rank)
        dist.barrier()
        return vendor_log()

    log = run_ranks(body, 3, env=env | {"RANK_TABLE_FILE": str(tmp_path / "ranks.json")})[1]
    assert "HcclCommInitClusterInfoConfig" in log and "HcclCreateSubCommConfig" in log
    assert "RootInfo" not in log and "refused" not in log
    assert not list(Path(os.environ["TMPDIR"]).glob("rank-table-*"))


def test_only_the_servers_of_one_super_pod_need_no_device_ip(env, tmp_path):
    def in_pods(*pods):
        listed = [
            {"super_pod_id": number, "server_list": [{"server_id": name} for name in pod]}
            for number, pod in enumerate(pods)
        ]
        return table([0], [1]) | {"version": "1.2", "super_pod_list": listed}

    tables = table([0], [1]), in_pods(["node0"], ["node1"]), in_pods(["node0", "node1"])
    for number, each in enumerate(tables):
        for server in each["server_list"]:
            del server["device"][0]["device_ip"]
        (tmp_path / f"{number}.json").write_text(json.dumps(each))

    def body(me):
        for number in range(2):
            os.environ["RANK_TABLE_FILE"] = f"{tmp_path}/{number}.json"
            with pytest.raises(RuntimeError, match=r"device\[0\].device_ip is needed"):
                me.init()
        os.environ["RANK_TABLE_FILE"] = f"{tmp_path}/2.json"
        start(me)
        assert_group_works()
        assert "HcclCommInitClusterInfoConfig" in vendor_log()

    run_ranks(body, 2, env=env, init=False)


def test_a_malformed_rank_table_names_the_file_and_the_entry(tmp_path):
    good = json.dumps(table([0]))
    cases = {
        good.replace('"rank_id": 0', '"rank_id": "first"'): "server_list[0].device[0].rank_id",
        good.replace('"device_id": 0, ', ""): "server_list[0].device[0].device_id is missing",
        good.replace("completed", "initializing"): "status must be 'completed'",
        good.replace('"server_count": 1', '"server_count": 2'): "server_count is 2",
        json.dumps(table([0, 0])): "device[1].rank_id repeats 0",
        json.dumps(table([0], [1])): "server_list[1].device[0].rank_id is 1, but the job has 1",
        good.replace(
            '"device": [', '"device": 7, "other": ['
        ): "server_list[0].device must be a list",
        "[" * 100_000 + "]" * 100_000: "nested more than 64 deep",
        good[:-9]: "at line 1, column",
        "": "at line 1, column 1",
    }
    path = tmp_path / "ranks.json"

    def body(me):
        os.environ["RANK_TABLE_FILE"] = str(path)
        for text, phrase in cases.items():
            path.write_text(text)
            with pytest.raises(RuntimeError) as caught:
                me.init()
            assert str(path) in str(caught.value) and phrase in str(caught.value)
        path.unlink()
        me.init()
        assert_group_works()

    run_ranks(body, 1, init=False)
