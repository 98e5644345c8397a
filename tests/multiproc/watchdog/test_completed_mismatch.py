"""Ranks disagree about a call, and the transport completes it with a wrong result."""

import pytest
import torch
import torch.distributed as dist
from programs import run, torchrun

from multiproc.harness import run_ranks
from multiproc.verdicts import (
    assert_all_told,
    error_of,
    gist,
    incidents,
    monitor_pid,
    repeat_until_error,
)
from torch_npu.distributed.checkpoint import CheckpointFolder

BACKENDS = ["gloo", pytest.param("hccl", marks=pytest.mark.cann_only)]
ODD_CALLS = {"gloo": "all_reduce(4 x int32, SUM)", "hccl": "all_reduce(4 x float32, MAX)"}


@pytest.fixture
def env(env):
    # The double would refuse it on the card, where HCCL does not look.
    return env | {"TORCH_NPU_WATCHDOG": "all", "CANN_DOUBLE_UNCHECKED": "1"}


def join(me, backend):
    if backend == "hccl":
        torch.npu.set_device(me.rank)
    me.init(backend)
    reduce(backend, is_odd=True)  # HCCL compares arguments only at their first use.
    reduce(backend)
    monitor_pid()
    me.meet("healthy")


def reduce(backend, is_odd=False):
    if backend == "gloo":
        data, op = torch.ones(4, dtype=torch.int32 if is_odd else None), dist.ReduceOp.SUM
    else:
        data, op = torch.ones(4, device="npu"), dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM
    dist.all_reduce(data, op)
    return data[0].item()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["aaa", "abc"])
def test_a_job_that_goes_on_is_stopped(env, backend, layout):
    def body(me):
        def train():
            assert reduce(backend, me.rank == 2) != 3 or me.rank != 2
            repeat_until_error(lambda: reduce(backend), pause=0.002)

        join(me, backend)
        return error_of(train)

    errors = run_ranks(body, 3, nodes=layout, env=env, init=False)
    for error in assert_all_told(errors, "mismatch", [2]):
        assert "all_reduce #3 of group '0'" in error
        assert f"rank 2 called {ODD_CALLS[backend]}" in error


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["aaa", "abc"])
def test_one_in_the_last_call_is_raised_when_the_group_is_destroyed(env, backend, layout):
    def body(me):
        join(me, backend)
        return error_of(lambda: (reduce(backend, me.rank == 0), dist.destroy_process_group()))

    assert_all_told(run_ranks(body, 3, nodes=layout, env=env, init=False), "mismatch", [0])


def test_leaving_inside_an_exception_handler_does_not_skip_the_comparison(env, tmp_path):
    def body(me):
        join(me, "gloo")
        reduce("gloo", me.rank == 0)
        try:
            next(iter([]))
        except StopIteration:
            dist.destroy_process_group()
        return gist(incidents(tmp_path)[0]["summary"])

    assert run_ranks(body, 3, env=env, init=False) == [("mismatch", [0])] * 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("blocking", [True, False])
def test_no_later_step_is_committed(env, tmp_path, backend, blocking):
    def body(me):
        join(me, backend)
        folder = CheckpointFolder(tmp_path / "steps")
        folder.save({"weights": torch.ones(2)}, 1)
        return error_of(
            lambda: (
                reduce(backend, me.rank == 1),
                folder.save({"weights": torch.ones(2)}, 2, blocking=blocking),
            )
        )

    assert_all_told(run_ranks(body, 3, nodes="abc", env=env, init=False), "mismatch", [1])
    assert [path.name for path in (tmp_path / "steps").iterdir()] == ["step-1"]


def test_a_transfer_of_another_dtype(env):
    def body(me):
        join(me, "gloo")
        data = torch.ones(4, dtype=torch.int32 if me.rank else None)
        transfer = dist.recv if me.rank else dist.send
        return error_of(lambda: (transfer(data, 1 - me.rank), dist.destroy_process_group()))

    for error in assert_all_told(run_ranks(body, 2, env=env, init=False), "mismatch", [0, 1]):
        assert "rank 1 called recv(4 x int32)" in error


def test_without_a_flight_recorder_the_culprit_is_still_named(env):
    def body(me):
        def train():
            for step in range(9):
                reduce("gloo", me.rank == 2 and step == 0)
            dist.destroy_process_group()

        join(me, "gloo")
        return error_of(train)

    errors = run_ranks(body, 3, env=env | {"TORCH_HCCL_TRACE_BUFFER_SIZE": "0"}, init=False)
    assert_all_told(errors, "mismatch", [2])


JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4, dtype=torch.int32 if dist.get_rank() == 1 else None))
"""


def test_a_script_that_simply_ends_does_not_exit_with_0(env, tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    outcome = run(torchrun(3, script), env, check=False)
    assert outcome.status == 1 and gist(outcome.stderr.splitlines()[-1]) == ("mismatch", [1])
    assert [each["culprit_ranks"] for each in incidents(tmp_path)] == [[1]]
