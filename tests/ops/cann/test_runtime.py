"""What the driver asks of the vendor's runtime, as the double's log shows it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import cann_double
import pytest
import torch
import torch.distributed as dist
from multiproc.harness import run_ranks
from programs import run_python

from torch_npu._C._distributed_c10d import ProcessGroupHCCL

pytestmark = pytest.mark.cann_only


@pytest.fixture
def logged(tmp_path):
    """Runs a function in a fresh process, and gives its result and what the double has logged."""

    def run(function, **settings):
        env = {"CANN_DOUBLE_LOG": tmp_path / "log", **settings}
        ((result, pid),) = run_ranks(lambda me: (function(), os.getpid()), 1, env=env, init=False)
        return result, (tmp_path / f"log{pid}").read_text()

    return run


def test_a_high_priority_stream_outranks_the_others(logged):
    def body():
        streams = [
            torch.npu.Stream(priority=-1),
            torch.Stream("npu", priority=-5),
            torch.npu.Stream(),
            torch.npu.default_stream(),
        ]
        with torch.npu.stream(streams[0]):
            assert torch.ones(2, device="npu").sum().item() == 2
        return [stream.native_handle for stream in streams]

    handles, log = logged(body)
    priorities = dict(re.findall(r"stream=(\w+) priority=(\d)", log))
    assert [priorities[hex(handle)] for handle in handles] == ["0", "0", "1", "1"]


@pytest.mark.parametrize(("is_high", "priority"), [(True, "0"), (False, "1")])
def test_a_groups_streams_have_the_priority_of_its_options(logged, is_high, priority):
    def body():
        options = ProcessGroupHCCL.Options()
        options.is_high_priority_stream = is_high
        dist.init_process_group(
            "hccl", store=dist.HashStore(), rank=0, world_size=1, pg_options=options
        )
        dist.all_reduce(torch.ones(2, device="npu"), async_op=True).wait()
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        identity = {"device_index": 0, "device_type": torch.npu.Stream().device_type}
        return torch.npu.Stream(stream_id=backend._get_stream_id(), **identity).native_handle

    handle, log = logged(body)
    assert dict(re.findall(r"stream=(\w+) priority=(\d)", log))[hex(handle)] == priority


def pin():
    return torch.ones(4).pin_memory().is_pinned()


def pin_on_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pin).result()


@pytest.mark.parametrize(
    ("select", "first_use"),
    [
        (torch.npu.set_device, pin),
        (torch.accelerator.set_device_index, pin_on_a_new_thread),
        (torch.npu.set_device, lambda: torch.npu.set_op_timeout_ms(1000)),
    ],
    ids=["pinning", "pinning on a thread", "a timeout"],
)
def test_a_call_that_names_no_device_opens_only_the_chosen_one(logged, select, first_use):
    def body():
        select(3)
        first_use()
        torch.npu.host_empty_cache()
        torch.ones(1, device="npu")

    assert set(re.findall(r"aclrtSetDevice device=(\d)", logged(body)[1])) == {"3"}


def test_no_wait_for_slow_work_expires(logged):
    def body():
        data, event = torch.ones(1).pin_memory(), torch.npu.Event()
        data.to("npu", non_blocking=True)
        event.record()
        event.synchronize()
        return data.to("npu", non_blocking=True).item()

    value, log = logged(body, CANN_DOUBLE_LATENCY=0.2)
    assert value == 1 and "expired" not in log


def test_the_one_wait_that_expires_is_for_work_that_is_aborted(logged):
    def body():
        torch.ones(1).pin_memory().to("npu", non_blocking=True)
        with pytest.raises(RuntimeError, match="still busy"):
            torch.npu.synchronize()
        torch.npu.set_op_timeout_ms(1000)  # A line in the log, between the wait and the abort.
        torch.npu.stop_device(0)

    _, log = logged(body, CANN_DOUBLE_INJECT="hang:aclrtMemcpyAsync", ACL_DEVICE_SYNC_TIMEOUT=1)
    assert re.findall("TimeOut|expired|TaskAbort", log) == ["TimeOut", "expired", "TaskAbort"]


@pytest.mark.parametrize("is_started_by_us", [True, False])
def test_the_runtime_is_finalized_last_and_by_whoever_started_it(tmp_path, is_started_by_us):
    program = f"""
        import atexit, ctypes, os
        if not {is_started_by_us}:
            ctypes.CDLL(os.environ["ASCEND_HOME_PATH"] + "/lib64/libascendcl.so").aclInit(None)
        atexit.register(lambda: print(kept.sum().item()))
        import torch
        kept, side = torch.ones(2, device="npu"), torch.npu.Stream()
        with torch.npu.stream(side):
            never_copied = torch.ones(1).pin_memory().to("npu", non_blocking=True)
        kept.record_stream(side)
        event = side.record_event()
    """
    env = cann_double.environment(
        CANN_DOUBLE_LOG=tmp_path / "log", CANN_DOUBLE_INJECT="hang:aclrtMemcpyAsync@1"
    )
    outcome = run_python(program, env)
    assert (outcome.stdout, outcome.stderr) == ("2.0\n", "")
    (log,) = tmp_path.iterdir()
    assert log.read_text().endswith("\naclFinalize\n") == is_started_by_us
