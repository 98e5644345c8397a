"""Takes each wait out of PyTorch's FSDP2 and DDP in turn, and looks for the race that is left."""

import os
from pathlib import Path

import pytest
import torch

from multiproc.harness import run_ranks
from multiproc.sanitizer import jobs, waits
from torch_npu._check.log import LogFolder

pytestmark = pytest.mark.slow

# The job that has a race without the wait.
NEEDED = {
    "collectives.foreach_all_gather#1": "fsdp",
    "collectives.foreach_all_gather_copy_out#1": "fsdp",
    "collectives.foreach_all_gather_copy_out#2": "fsdp_asynchronous",
    "collectives.foreach_reduce#1": "fsdp",
    "collectives.foreach_reduce#2": "hsdp",
    "collectives.foreach_reduce#4": "fsdp_with_hook",
    "param_group._wait_all_gather_streams_on_event#1": "fsdp",
    "param_group._reset_iter_state#1": "fsdp_failure_in_forward",
    "param_group.post_backward#1": "fsdp",
    "param_group.post_backward#2": "fsdp_part_of_a_group",
    "param_group.finalize_backward#1": "hsdp",
    "param_group.finalize_backward#2": "fsdp_offloaded",
    "param_group.finalize_backward#3": "fsdp_unused_prefetch",
    "param_group._wait_for_post_backward#1": "hsdp_microbatches",
    "state._root_pre_forward#1": "fsdp_event_after_optimizer",
    "state._root_pre_forward#3": "fsdp",
    "state._post_forward#1": "fsdp_early_event",
    "distributed._module_wait_for_copy_hook#1": "ddp_mixed_precision",
    "utils.to_map#1": "ddp_input_from_another_device",
    "utils.to_map#3": "ddp_input_from_another_device",
    "ddp_zero_hook.hook_with_zero_fn#1": "ddp_with_zero",
    "mixed_precision_hooks._reducer_allreduce_and_upcast_hook#1": "ddp_mixed_precision",
    "mixed_precision_hooks.wait_for_stream_cb#1": "ddp_mixed_precision",
    "optimizer_overlap_hooks.apply_optim_in_backward_hook#1": "ddp_optimizer_in_backward",
    "optimizer_overlap_hooks.wait_for_optim_stream_callback#1": "ddp_optimizer_in_backward",
    "powerSGD_hook.unpack_uncompressed_tensors_and_allreduce_ps#1": "ddp_power_sgd",
    "powerSGD_hook.compute_qs#1": "ddp_power_sgd",
}
# Without this one a rank acts on a value that has not arrived, so the job cannot go on.
DERAILING = "distributed._check_global_requires_backward_grad_sync#1"

# Other waits give the same order: the job has no race until those are removed too.
_GATHER = "collectives.foreach_all_gather#1"
_RESET = "param_group._reset_iter_state#3", "state._reset_iter_state#3"
REDUNDANT = {
    "param_group._wait_all_gather_streams_on_event#2": ("fsdp", _GATHER),
    "state._root_pre_forward#2": ("fsdp_event_after_optimizer", _GATHER),
    "state._root_pre_forward#4": ("fsdp", _GATHER),
    "state._post_forward#2": ("fsdp_early_event", _GATHER),
    "state._root_post_backward_final_callback#1": ("fsdp", "param_group.finalize_backward#1"),
    "param_group._wait_for_post_backward#2": (
        "hsdp_microbatches",
        "param_group._wait_for_post_backward#1",
    ),
    _RESET[0]: ("hsdp_failure_in_backward", _RESET[1], "param_group._reset_iter_state#4"),
    _RESET[1]: ("hsdp_failure_in_backward", _RESET[0], "param_group._reset_iter_state#4"),
    "param_group._reset_iter_state#4": ("hsdp_failure_in_backward", *_RESET),
    "state._reset_iter_state#2": (
        "fsdp_failure_in_backward",
        *_RESET,
        "param_group._reset_iter_state#1",
    ),
}

# These order nothing that is used. The job, if one can reach the wait, has no race without it.
_UNREAD = "nobody reads the result, and hccl holds the memory of work that is not waited for"
_NCCL = "these hooks need the stacked result that only NCCL's all-gather gives"
IDLE = {
    "param_group._reset_iter_state#2": ("fsdp_asynchronous_failure", _UNREAD),
    "param_group.finalize_backward#4": ("fsdp_unused_asynchronous_prefetch", _UNREAD),
    "distributed._match_all_reduce_for_bwd_pass#1": ("ddp_uneven_inputs", _UNREAD),
    "state._reset_iter_state#1": ("fsdp_failure_in_forward", "the event is that stream's own"),
    "collectives.foreach_reduce#3": (None, "only for a group without ranks"),
    "param._get_grad_inner_tensor#1": (None, "it unwraps a tensor, which waits at any use"),
    "_fully_shard.unshard#1": (None, "it calls the copy-out, whose waits are above"),
    "utils.to_map#2": (None, "the next wait's twin for packed sequences"),
    "powerSGD_hook.compute_q#1": (None, "the batched hook fails an assertion of its own before"),
    "powerSGD_hook.decompress#1": (None, "only with CUDA"),
    "powerSGD_hook.decompress#2": (None, "only with CUDA"),
    **{wait: (None, _NCCL) for wait in waits.all_waits() if wait.startswith("quantization_hooks")},
}

CASES = [
    *((job, ()) for job in jobs.ALL),
    *((job, (wait,)) for wait, job in NEEDED.items()),
    *((job, (wait,)) for wait, (job, *_) in (REDUNDANT | IDLE).items() if job),
    *((job, (wait, *others)) for wait, (job, *others) in REDUNDANT.items()),
]


@pytest.fixture(scope="module")
def races(tmp_path_factory):
    """For each case, the pairs of lines that race. The jobs go on past them."""

    def body(me):
        folder, found = LogFolder(Path(os.environ["TORCH_NPU_CHECK_DIR"])), {}
        for number, (job, removed) in enumerate(CASES):
            with waits.removed(*removed):
                jobs.ALL[job]()
            torch.npu.synchronize()
            me.meet(f"ran {number}")
            found[job, removed] = {
                (each.stack[-1:], each.earlier[-1:])
                for each in folder.read_on()
                if each.kind == "race"
            }
            me.meet(f"read {number}")
        return found

    env = {"TORCH_NPU_CHECK_DIR": tmp_path_factory.mktemp("findings")}
    return run_ranks(body, jobs.RANKS, env=env, deadline=550)[0]


def new_races(races, job, *removed):
    return races[job, removed] - races[job, ()]


def test_every_wait_is_accounted_for():
    assert sorted([*NEEDED, DERAILING, *REDUNDANT, *IDLE]) == sorted(waits.all_waits())


@pytest.mark.parametrize("job", jobs.ALL)
def test_job_has_no_race_with_all_its_waits(races, job):
    later = {frames[0].function for frames, _ in races[job, ()]}
    # PyTorch's own race: this stream casts the parameters without waiting for the optimizer.
    assert later == ({"_root_copy_hook"} if job == "ddp_mixed_precision" else set())


@pytest.mark.parametrize("wait", NEEDED)
def test_race_is_found_without(races, wait):
    assert new_races(races, NEEDED[wait], wait)


@pytest.mark.parametrize("wait", REDUNDANT)
def test_redundant_wait_is_missed_only_with_its_doubles(races, wait):
    job, *others = REDUNDANT[wait]
    assert not new_races(races, job, wait)
    assert new_races(races, job, wait, *others)


@pytest.mark.parametrize("wait", [wait for wait, (job, _) in IDLE.items() if job])
def test_idle_wait_is_not_missed(races, wait):
    assert not new_races(races, IDLE[wait][0], wait)


def test_joined_rank_raises_before_it_reads_an_unreduced_flag():
    def body(me):
        with waits.removed(DERAILING):
            jobs.ddp_uneven_inputs()

    with pytest.raises(AssertionError, match="Data race: a buffer of all_reduce is used before"):
        run_ranks(body, jobs.RANKS, env={"TORCH_NPU_SANITIZER": 1})


def test_reducer_that_does_not_wait_is_found():
    """Its wait is in C++, so the hook gives it a future that has nothing to wait for."""

    def hook(state, bucket):
        torch.distributed.all_reduce(bucket.buffer(), async_op=True)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    with pytest.raises(AssertionError, match="Data race: a buffer of all_reduce is used before"):
        run_ranks(lambda me: jobs.ddp(hook), jobs.RANKS, env={"TORCH_NPU_SANITIZER": 1})
