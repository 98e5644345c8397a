"""What is particular to the cann driver: vendor errors, set-up, the rank table and the abort."""

import ctypes
import json
import os
import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from multiproc.verdicts import error_of, gist, ones, set_timeout
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

pytestmark = pytest.mark.cann_only


@pytest.fixture
def env(tmp_path):
    return {"CANN_DOUBLE_LOG": f"{tmp_path}/log", "TORCH_NPU_INCIDENT_DIR": str(tmp_path)}


def vendor_log():
    return Path(f"{os.environ['CANN_DOUBLE_LOG']}{os.getpid()}").read_text()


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
            time.sleep(pause)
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


def test_the_users_timeout_governs_connecting(env):
    def body(me):
        large = torch.ones(1 << 16, device="npu")  # For which HCCL takes another algorithm.
        calls = (
            assert_group_works,
            partial(dist.broadcast, ones(), 0),
            partial(dist.all_reduce, large),
        )
        for call in calls:
            time.sleep(1.5 * me.rank)
            call()
        set_timeout(1)
        if me.rank == 1:
            return me.wait_for("told")
        error = error_of(lambda: dist.reduce(ones(), 0))
        me.announce("told")
        return gist(error)

    env["CANN_DOUBLE_CONNECT_TIMEOUT"] = "1"
    assert run_ranks(body, 2, env=env)[0] == ("stalled", [1])


def test_an_all_to_all_that_blocks_its_caller_has_a_deadline(env):
    def body(me):
        dist.all_to_all_single(ones(), ones())
        set_timeout(1)
        if me.rank == 1:
            return me.wait_for("told")
        error = error_of(lambda: dist.all_to_all_single(ones(), ones()))
        me.announce("told")
        return gist(error)

    assert run_ranks(body, 2, env={**env, "CANN_DOUBLE_STAGED": 1})[0] == ("stalled", [1])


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
        options = ProcessGroupHCCL.Options()
        options.hccl_config = {"group_name": "experts", "hccl_buffer_size": 77}
        backend = dist.new_group(pg_options=options)._get_backend(torch.device("npu"))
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


def test_a_malformed_rank_table_names_the_file_and_the_entry(tmp_path):
    good = json.dumps(table([0]))
    cases = {
        good.replace('"rank_id": 0', '"rank_id": "first"'): "server_list[0].device[0].rank_id",
        good.replace('"device_id": 0, ', ""): "server_list[0].device[0].device_id is missing",
        good.replace("completed", "initializing"): "status must be 'completed'",
        good.replace('"server_count": 1', '"server_count": 2'): "server_count is 2",
        json.dumps(table([0, 0])): "device[1].rank_id repeats 0",
        json.dumps(table([0], [1])): "server_list[1].device[0].rank_id is 1, but the job has 1",
        good[:-9]: "at byte",
        "": "at byte",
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
