"""Collectives whose buffers are touched too early, and the same programs with the wait."""

import pytest
import torch
import torch.distributed as dist
from npu.sanitizer.test_races import LARGE, error_of, main, settled
from torch.distributed import _functional_collectives as functional

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers

RACES = {}


def race(remedy):
    def register(program):
        RACES[program.__name__] = program, remedy
        return program

    return register


before_wait = race("work.wait()")


@before_wait
def output_read(ordered):
    data = settled()
    work = dist.all_reduce(data, async_op=True)
    ordered and work.wait()
    data.sum()


@before_wait
def input_changed(ordered):
    data = settled()
    work = dist.all_gather_single(settled(128), data, async_op=True)
    data.sum()
    ordered and work.wait()
    data.zero_()


@before_wait
def member_of_a_list_read(ordered):
    outputs = [settled(), settled()]
    work = dist.all_gather(outputs, settled(), async_op=True)
    ordered and work.get_future().wait()
    outputs[1].cpu()


@before_wait
def strided_output_read(ordered):
    data = settled(8, 8)
    work = dist.all_reduce(data[:, :4], async_op=True)
    data[:, 4:].zero_()
    while ordered and not work.is_completed():
        pass
    data.sum()


@before_wait
def waited_for_on_another_stream(ordered):
    data = settled()
    work = dist.reduce_scatter_single(data, settled(128), op=dist.ReduceOp.AVG, async_op=True)
    with main() if ordered else torch.npu.Stream():
        work.wait()
    data.sum()


@before_wait
def earlier_work_waited_for(ordered):
    first, second = settled(), settled()
    works = [dist.all_reduce(each, async_op=True) for each in (first, second)]
    works[ordered].wait()
    torch.add(first, second)


@before_wait
def source_of_a_broadcast_changed(ordered):
    data = settled()
    work = dist.broadcast(data, 0, async_op=True)
    dist.get_rank() == 0 and data.sum()
    ordered and work.wait()
    data.zero_()


@before_wait
def buffer_of_a_transfer_changed(ordered):
    data = settled()
    work = (dist.isend, dist.irecv)[dist.get_rank()](data, 1 - dist.get_rank())
    try:
        ordered and work.wait()
        data.zero_()
    finally:
        work.wait()


@before_wait
def one_buffer_in_two_groups(ordered):
    data, other = settled(), dist.new_group()
    work = dist.all_reduce(data, async_op=True)
    ordered and work.wait()
    dist.all_reduce(data, group=other, async_op=True).wait()


@before_wait
def functional_result_unwrapped(ordered):
    result = functional.all_reduce(settled(), "sum", dist.group.WORLD)
    try:
        (result if ordered else result.elem).sum()
    finally:
        result.wait()


@race("wait_stream(")
def input_from_another_stream(ordered):
    data, side = settled(), torch.npu.Stream()
    with side:
        data.add_(1)
    ordered and main().wait_stream(side)
    dist.all_reduce(data)


@race("wait_stream(")
def blocking_call_does_not_hold_the_host(ordered):
    data, side = settled(), torch.npu.Stream()
    dist.all_reduce(data)
    ordered and dist.barrier()
    with side:
        data.sum()


@race("record_stream(")
def input_freed_under_a_side_stream(ordered):
    data, side = settled(LARGE), torch.npu.Stream()
    with side:
        dist.all_reduce(data)
    ordered and data.record_stream(side)
    del data
    torch.zeros(LARGE, device="npu")


def sanitized(function):
    return run_ranks(function, 2, env={"TORCH_NPU_SANITIZER": 1})


@pytest.fixture(scope="module")
def errors():
    return sanitized(
        lambda me: {
            name: [error_of(program, ordered) for ordered in (False, True)]
            for name, (program, _) in RACES.items()
        }
    )


@pytest.mark.parametrize("name", RACES)
def test_race_is_found_and_its_remedy_ends_it(errors, name):
    for unordered, ordered in (of_rank[name] for of_rank in errors):
        assert ordered is None
        assert unordered.startswith("Data race: ") and RACES[name][1] in unordered
        assert unordered.count(f", in {name}\n") == 2, unordered


def test_what_the_backend_orders_is_no_race():
    def body(me):
        data = settled()
        dist.all_reduce(data)
        with torch.npu.Stream():  # A group's collectives run one after another.
            dist.all_reduce(data)
        dist.all_reduce(data, async_op=True).get_future().then(lambda done: data.add_(1)).wait()
        data.sum()
        dist.all_reduce(torch.ones(LARGE, device="npu"), async_op=True)  # It keeps its memory.
        torch.zeros(LARGE, device="npu")
        group = dist.new_group()
        dist.all_reduce(data, group=group, async_op=True)
        dist.destroy_process_group(group)
        return data.isfinite().all().item()

    assert sanitized(body) == [True, True]
