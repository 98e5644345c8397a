"""Ordering while communication is really pending: rank 1 holds back until rank 0 has looked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks
from multiproc.verdicts import when_blocked


def with_late_peer(look, nodes="aa", env=None):
    """Runs `look(data, release)` on rank 0, which must all-reduce `data`, [1, 1], once."""

    def body(me):
        data = torch.ones(2, device="npu")
        if me.rank == 0:
            return look(data, lambda: me.announce("released"))
        me.wait_for("released")
        dist.all_reduce(data)

    run_ranks(body, 2, nodes=nodes, env=env)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_nothing_but_a_kernel_or_a_synchronisation_blocks_the_caller(nodes):
    def look(data, release):
        pinned = torch.zeros(2).pin_memory()
        start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
        start.record()
        work = dist.all_reduce(data, async_op=True)
        assert data.tolist() == [1, 1]  # Not waited for, so not ready.
        work.wait()
        end.record()
        other = torch.npu.Stream()
        other.wait_event(end)
        pinned.copy_(data, non_blocking=True)
        torch.empty(10, device="npu").view(2, 5)
        assert not (work.is_completed() or end.query() or other.query())
        assert not torch.npu.current_stream().query()
        assert pinned.tolist() == [0, 0]
        release()
        with torch.npu.stream(other):
            assert (data + 1).tolist() == [3, 3]
        torch.npu.synchronize()
        assert work.is_completed() and end.query() and start.elapsed_time(end) > 0
        assert pinned.tolist() == [2, 2]

    with_late_peer(look, nodes)


def test_a_blocking_call_on_another_stream_overlaps_with_compute():
    def look(data, release):
        side = torch.npu.Stream()
        with torch.npu.stream(side):
            dist.all_reduce(data)
        assert torch.ones(3, device="npu").sum() == 3
        assert not side.query()
        release()
        torch.npu.current_stream().wait_stream(side)
        assert data.tolist() == [2, 2]

    with_late_peer(look)


def test_a_future_is_complete_at_once_and_orders_its_callbacks():
    def look(data, release):
        future = dist.all_reduce(data, async_op=True).get_future()
        assert future.done()
        release()
        assert future.then(lambda done: done.value()[0] * 10).wait().tolist() == [20, 20]

    with_late_peer(look)


def test_a_waiting_kernel_lets_other_python_threads_run():
    def look(data, release):
        dist.all_reduce(data, async_op=True).wait()
        when_blocked(release)
        assert data.tolist() == [2, 2]

    with_late_peer(look)


def test_blocking_wait_mode():
    def look(data, release):
        work = dist.all_reduce(data, async_op=True)
        when_blocked(release)
        work.wait()
        assert work.is_completed()

    with_late_peer(look, env={"TORCH_HCCL_BLOCKING_WAIT": "1"})


def test_a_future_does_not_wait_for_later_collectives():
    def body(me):
        first, second = torch.ones(1, device="npu"), torch.ones(1, device="npu")
        work = dist.all_reduce(first, async_op=True)
        if me.rank == 1:
            me.wait_for("read")
        later = dist.all_reduce(second, async_op=True)
        assert work.get_future().wait()[0].item() == 2
        me.announce("read")
        later.wait()

    run_ranks(body, 2)


def test_a_pinned_buffer_is_not_reused_before_its_copy():
    def look(data, release):
        target = torch.zeros(1000, device="npu")
        dist.all_reduce(data, async_op=True).wait()
        target.copy_(torch.full((1000,), 7.0).pin_memory(), non_blocking=True)
        torch.full((1000,), -1.0).pin_memory()
        release()
        assert target.unique().item() == 7

    with_late_peer(look)


def test_an_input_that_overlaps_its_output_is_read_after_the_collectives_before_it():
    def body(me):
        data = torch.tensor([1.0, 2.0], device="npu") * (me.rank + 1)
        if me.rank == 1:
            me.wait_for("queued")
        dist.all_reduce(data, async_op=True)
        work = dist.all_to_all_single(data, data, async_op=True)
        me.announce("queued")
        work.wait()
        return data.tolist()

    assert run_ranks(body, 2) == [[3, 3], [6, 6]]


def test_a_coalescing_block_holds_only_the_calls_of_its_thread():
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        data = torch.ones(1, device="npu")
        backend._group_start()
        with ThreadPoolExecutor(1) as pool:
            total = pool.submit(lambda: (dist.all_reduce(data), data.item())[1]).result()
        backend._group_end()
        return total

    assert run_ranks(body, 2) == [2, 2]


def test_synchronize_gives_up_at_the_limit_that_the_user_set():
    def look(data, release):
        work = dist.all_reduce(data, async_op=True)
        with pytest.raises(RuntimeError, match=r"(?s)1 s that ACL_DEVICE_SYNC_TIMEOUT.*ERR00011"):
            torch.npu.synchronize()
        release()
        work.wait()
        assert data.tolist() == [2, 2]
        assert len({torch.npu.Stream() for _ in range(20)}) == 8

    with_late_peer(look, env={"ACL_DEVICE_SYNC_TIMEOUT": "1", "STREAMS_PER_DEVICE": "8"})


def test_with_launch_blocking_a_copy_has_ended_when_it_returns():
    def look(data, release):
        pinned = torch.zeros(2).pin_memory()
        dist.all_reduce(data, async_op=True).wait()
        when_blocked(release)
        assert pinned.copy_(data, non_blocking=True).tolist() == [2, 2]

    with_late_peer(look, env={"ASCEND_LAUNCH_BLOCKING": "1"})
