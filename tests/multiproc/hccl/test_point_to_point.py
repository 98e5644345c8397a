"""Sends and receives, alone and in batches."""

import random

import pytest
import torch
import torch.distributed as dist
from programs import quiet_period
from torch.distributed import P2POp

from multiproc.harness import run_ranks
from multiproc.reference import assert_equal, assert_group_works, connect, values
from multiproc.verdicts import set_timeout, when_blocked

pytestmark = pytest.mark.both_drivers

near_and_far = pytest.mark.parametrize("nodes", ["aa", "ab"])


def wait_all(works):
    for work in works:
        work.wait()


@near_and_far
def test_transfers_arrive_in_order(nodes):
    def body(me):
        for salt, count in enumerate([0, 1, 5000, 1, 1_000_003]):
            if me.rank == salt % 2:
                dist.send(values(0, count, salt=salt).npu(), 1 - me.rank, tag=salt)
            else:
                data = torch.zeros(count, device="npu")
                assert dist.recv(data, 1 - me.rank, tag=salt) == 1 - me.rank
                assert_equal(data, values(0, count, salt=salt))

    run_ranks(body, 2, nodes=nodes)


@near_and_far
def test_a_send_does_not_end_before_its_receive(nodes):
    def body(me):
        connect(1 - me.rank)
        data = torch.full((1,), 7.0 * me.rank, device="npu")
        if me.rank == 1:
            work = dist.isend(data, 0)
            quiet_period(0.2)
            assert not work.is_completed()
            me.announce("checked")
            work.wait()
        else:
            me.wait_for("checked")
            dist.recv(data, 1)
        assert data.item() == 7

    run_ranks(body, 2, nodes=nodes)


@near_and_far
def test_a_batched_swap_never_deadlocks(nodes):
    def body(me):
        mine, theirs = torch.zeros(4 << 20, device="npu"), torch.zeros(4 << 20, device="npu")
        for step in range(20):
            mine.fill_(2 * step + me.rank)
            batch = [P2POp(dist.isend, mine, 1 - me.rank), P2POp(dist.irecv, theirs, 1 - me.rank)]
            (work,) = dist.batch_isend_irecv(batch)
            work.wait()
            assert [each.item() for each in theirs.aminmax()] == [2 * step + 1 - me.rank] * 2

    run_ranks(body, 2, nodes=nodes)


@near_and_far
def test_two_ranks_that_both_send_first_wait_for_each_other(nodes):
    def body(me):
        data = torch.zeros(1, device="npu")
        set_timeout(2)
        me.meet("ready")
        # A rank may hear the verdict before its own time is up.
        own_error, verdict = r"send 1 .*(timed out|cannot finish)", r"(?s:deadlock: .*send #1 )"
        with pytest.raises(dist.DistBackendError, match=f"{own_error}|{verdict}"):
            dist.send(data, 1 - me.rank)
            dist.recv(data, 1 - me.rank)
            data.item()

    run_ranks(body, 2, nodes=nodes)


@pytest.mark.parametrize("nodes", ["aaaa", "abab"])
def test_any_order_of_a_batch_works_and_outsiders_stay_out(nodes):
    def body(me):
        if me.rank == 0:  # The leader of its node, which never binds a device.
            return me.wait_for("done/1", "done/2", "done/3")
        for seed in range(10):
            plan = random.Random(seed)
            messages = [
                (plan.randint(1, 3), plan.randint(1, 3), plan.choice([1, 30_000]))
                for _ in range(60)
            ]
            lanes, checks = {}, []
            for salt, (source, destination, count) in enumerate(messages):
                data = values(source, count, salt=salt)
                if source == me.rank:
                    lanes.setdefault(("to", destination), []).append(
                        P2POp(dist.isend, data.npu(), destination)
                    )
                if destination == me.rank:
                    checks.append((torch.zeros(count, device="npu"), data))
                    lanes.setdefault(("from", source), []).append(
                        P2POp(dist.irecv, checks[-1][0], source)
                    )
            # Only the order within one peer and direction means anything.
            turns = [lane for lane, operations in lanes.items() for _ in operations]
            random.Random(seed * 10 + me.rank).shuffle(turns)
            wait_all(dist.batch_isend_irecv([lanes[lane].pop(0) for lane in turns]))
            for received, expected in checks:
                assert_equal(received, expected)
        me.announce(f"done/{me.rank}")

    run_ranks(body, 4, nodes=nodes)


@near_and_far
def test_a_batch_matches_single_calls_and_the_backends_own_forms(nodes):
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        mine, theirs = (
            torch.full((3,), me.rank + 1.0, device="npu"),
            torch.zeros(2, 3, device="npu"),
        )
        if me.rank == 0:
            backend.batch_isend_irecv(["isend", "irecv"], [mine, theirs[0]], [1, 1]).wait()
            backend._group_start()
            dist.isend(mine, 1)
            dist.irecv(theirs[1], 1)
            backend._group_end()
        else:
            for row in theirs:
                wait_all([dist.isend(mine, 0), dist.irecv(row, 0)])
        assert theirs.unique().item() == 2 - me.rank

    run_ranks(body, 2, nodes=nodes)


@near_and_far
def test_an_open_receive_holds_nothing_up(nodes):
    def body(me):
        data = torch.zeros(1, device="npu")
        if me.rank == 0:
            first = dist.irecv(data, 1)
            dist.irecv(torch.zeros(1, device="npu"), 1)  # Never answered, and never awaited.
        assert_group_works()
        quiet_period(1.5)  # Past the timeout.
        me.meet("slept")
        if me.rank == 1:
            dist.send(data + 5, 0)
            dist.destroy_process_group()
            return me.announce("gone")
        first.wait()
        assert data.item() == 5
        me.wait_for("gone")
        quiet_period(0.3)  # For this rank to notice that its peer has left.
        assert (data + 1).item() == 6
        dist.destroy_process_group()
        assert (data + 2).item() == 7

    def with_short_timeout(me):
        connect(1 - me.rank)
        assert_group_works()
        set_timeout(1)
        me.meet("ready")
        body(me)

    run_ranks(with_short_timeout, 2, nodes=nodes)


@near_and_far
def test_destroying_the_group_lets_a_send_finish(nodes):
    def body(me):
        connect(1 - me.rank)
        data = values(0, 3_000_000)
        if me.rank == 0:
            dist.isend(data.npu(), 1)
            when_blocked(me.announce, "leaving")
            return dist.destroy_process_group()
        me.wait_for("leaving")
        received = torch.zeros_like(data, device="npu")
        dist.recv(received, 0)
        assert_equal(received, data)

    run_ranks(body, 2, nodes=nodes)
