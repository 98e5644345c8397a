"""Which of HCCL's calls the cann driver makes, and how the ranks connect for them."""

import re

import pytest
import torch
import torch.distributed as dist
from programs import eventually
from torch.distributed import P2POp

from multiproc.harness import run_ranks
from multiproc.hccl.vendor_log import vendor_log
from multiproc.reference import assert_group_works
from multiproc.verdicts import die, error_of, gist, ones, set_timeout

pytestmark = pytest.mark.cann_only

EVEN, SIZED = ["AllGather", "AlltoAll"], ["AlltoAllV"]


@pytest.fixture
def env(env, tmp_path):
    return env | {"CANN_DOUBLE_LOG": f"{tmp_path}/log", "CANN_DOUBLE_STAGED": 1}


def exchange(me, forms, count=2, dtype=torch.float32):
    """Checks one all-to-all, and returns the vendor's calls for it.

    `forms` has a letter for each rank: no sizes, equal sizes, a list of equal tensors, or unequal
    sizes, which are larger between two such ranks.
    """

    def part(source, target):
        more = forms[source] == forms[target] == "u"
        return torch.full((count + more,), 10 * source + target, dtype=dtype)

    before = len(vendor_log())
    sent = [part(me.rank, peer) for peer in range(me.size)]
    expected = torch.cat([part(peer, me.rank) for peer in range(me.size)])
    sizes = [len(each) for each in sent]
    received = torch.empty_like(expected, device="npu")
    if forms[me.rank] == "l":
        dist.all_to_all(list(received.split(sizes)), [each.npu() for each in sent])
    else:
        splits = [] if forms[me.rank] == "n" else [sizes, sizes]
        dist.all_to_all_single(received, torch.cat(sent).npu(), *splits)
    assert received.tolist() == expected.tolist()
    assert "refused" not in vendor_log()
    return re.findall(r"(?m)^Hccl(All\w+)", vendor_log()[before:])


def test_an_all_to_all_without_sizes_is_the_vendors_even_one(env):
    def body(me):
        for dtype in (torch.float32, torch.bfloat16, torch.complex64):
            for count in (2, 2, 0, 40_000):
                assert exchange(me, "nnn", count, dtype) == EVEN

    run_ranks(body, 3, env=env)


def test_an_even_all_to_all_does_not_wait_for_its_peers_on_the_host(env):
    def body(me):
        exchange(me, "nn")
        sent, received = ones() * me.rank, ones()
        if me.rank == 1:
            me.wait_for("returned")
        dist.all_to_all_single(received, sent)
        me.announce("returned")
        assert received.tolist() == [0, 0, 1, 1]

    run_ranks(body, 2, nodes="ab", env=env)


@pytest.mark.parametrize("first", ["eee", "nel", "euu", "nuu"])
def test_a_dtype_that_starts_with_sizes_on_any_rank_pays_nothing_for_the_choice(env, first):
    def body(me):
        for forms in (first, "nnn", "nen", "uun"):
            assert exchange(me, forms) == SIZED

    run_ranks(body, 3, env=env)


def test_ranks_with_equal_sizes_follow_those_without(env):
    def body(me):
        for forms, count in ("nnn", 2), ("nen", 2), ("len", 300), ("enl", 0), ("nnn", 300):
            assert exchange(me, forms, count) == EVEN

    run_ranks(body, 3, env=env)


@pytest.mark.parametrize("forms", ["eee", "euu", "ulu"])
def test_sizes_on_all_ranks_end_the_even_calls_of_that_dtype_only(env, forms):
    def body(me):
        assert exchange(me, "nnn") == exchange(me, "nnn", dtype=torch.int64) == EVEN
        assert exchange(me, forms) == ["AllGather", "AlltoAllV"]
        assert exchange(me, forms) == exchange(me, "nnn") == SIZED
        assert exchange(me, "nnn", dtype=torch.int64) == EVEN

    run_ranks(body, 3, env=env)


def test_a_block_of_all_to_alls_meets_single_ones(env):
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        sent, received = ones() * me.rank, torch.empty(4, 4, device="npu")
        if me.rank == 0:
            backend._group_start()
        for row, sizes in zip(received, [None, None, [2, 2], None], strict=True):
            dist.all_to_all_single(row, sent, sizes, sizes)
        if me.rank == 0:
            backend._group_end()
        torch.npu.synchronize()
        assert received.tolist() == [[0, 0, 1, 1]] * 4
        return re.findall(r"(?m)^Hccl(Allto\w+)", vendor_log())

    assert run_ranks(body, 2, env=env) == [["AlltoAll"] * 2 + ["AlltoAllV"] * 2] * 2


def test_no_sizes_beside_unequal_ones_are_refused_once_a_dtype_is_even(env):
    def body(me):
        exchange(me, "nnn")
        if me.rank == 0:
            set_timeout(3600)
            dist.all_to_all_single(ones(6), ones(6), async_op=True)
            me.wait_for("told/1", "told/2")
            return dist.distributed_c10d._abort_process_group()
        error = error_of(lambda: exchange(me, "nuu"))
        me.announce(f"told/{me.rank}")
        assert "HcclAlltoAllV" not in vendor_log()
        return error

    for error in run_ranks(body, 3, env=env | {"TORCH_NPU_WATCHDOG": 0})[1:]:
        assert "rank 0 called all_to_all without split sizes" in error and "of rank 1" in error


@pytest.mark.parametrize(
    ("count", "sizes"), [(0, None), (9, None), (300, None), (6, [3, 1, 2])], ids=str
)
def test_the_watchdog_names_a_rank_whose_later_all_to_all_does_not_fit(env, count, sizes):
    def body(me):
        exchange(me, "nnn")
        me.meet("healthy")
        odd = (ones(count), ones(count), None, sizes) if me.rank == 2 else None
        arguments = odd or (ones(6), ones(6))
        return gist(error_of(lambda: (dist.all_to_all_single(*arguments), dist.barrier())))

    assert run_ranks(body, 3, env=env) == [("mismatch", [2])] * 3


@pytest.mark.parametrize("fate", ["stalled", "dead"])
@pytest.mark.parametrize("is_first", [True, False], ids=["at the vote", "on the card"])
def test_a_peer_that_misses_an_all_to_all_is_named_and_the_abort_frees_all(env, fate, is_first):
    def body(me):
        assert_group_works()
        if not is_first:
            exchange(me, "nnn")
        me.meet("healthy")
        if me.rank == 2:
            return die() if fate == "dead" else me.wait_for("told/0", "told/1")
        if fate == "stalled":
            set_timeout(1)
        error = error_of(lambda: exchange(me, "nen"))
        me.announce(f"told/{me.rank}")
        dist.destroy_process_group()
        assert (ones(1) + 1).item() == 2
        assert "HcclCommDestroy" in vendor_log() and "refused" not in vendor_log()
        return gist(error)

    verdicts = run_ranks(body, 3, env=env, killed=[2] if fate == "dead" else [])
    assert verdicts[:2] == [(fate, [2])] * 2


def swap_with(me, peers):
    received = [ones(1) for _ in peers]
    batch = [P2POp(dist.isend, ones(1) * me.rank, peer) for peer in peers]
    batch += [P2POp(dist.irecv, *each) for each in zip(received, peers, strict=True)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [each.item() for each in received] == peers


def test_a_ring_connects_in_no_chain(env):
    def body(me):
        if me.rank == 0:  # With which a chain would start.
            me.wait_for("done/3")
        swap_with(me, [(me.rank - 1) % me.size, (me.rank + 1) % me.size])
        me.announce(f"done/{me.rank}")
        log = vendor_log()
        assert log.count("HcclCommInit") == 4 and "HcclBatchSendRecv" not in log

    run_ranks(body, 6, env=env)


@pytest.mark.parametrize("early", [0, 2])
def test_a_batch_connects_to_whichever_peer_comes_first(env, early):
    def body(me):
        if me.rank == 1:
            return swap_with(me, [0, 2])
        if me.rank != early:
            me.wait_for("connected")
        works = [dist.isend(ones(1) * me.rank, 1), dist.irecv(received := ones(1) * 7, 1)]
        me.announce("connected")
        for work in works:
            work.wait()
        assert received.item() == 1

    run_ranks(body, 3, env=env)


def test_connections_leave_no_keys_in_the_store(env):
    def body(me):
        def keys():
            me.meet(f"quiet/{next(turns)}")
            found = {key for key in me.store.list_keys() if "test/" not in key}
            me.meet(f"listed/{next(turns)}")
            return found

        turns = iter(range(4))
        before = keys()
        for count in (1, 100, 0):
            dist.all_reduce(ones(count))
            dist.broadcast(ones(count), count % 3)
        exchange(me, "nnn")
        exchange(me, "uue")
        exchange(me, "eee", dtype=torch.int32)
        swap_with(me, [peer for peer in range(3) if peer != me.rank])
        return keys() - before

    assert run_ranks(body, 3, env=env | {"TORCH_NPU_WATCHDOG": 0}) == [set()] * 3


def test_a_group_of_more_than_eight_connects_and_votes_along_a_tree(env):
    def body(me):
        torch.npu.set_device(me.rank % 8)
        me.init()
        if me.rank == 9:
            eventually(lambda: any("/-1/greeting/8" in k for k in me.store.list_keys()), "a tree")
        dist.all_reduce(total := ones(1))
        assert total.item() == 10
        calls = exchange(me, "n" * 10), exchange(me, "n" * 9 + "e", dtype=torch.int32)
        me.meet("connected")
        return calls, [key for key in me.store.list_keys() if "test/" not in key]

    results = run_ranks(body, 10, nodes="a" * 8 + "bb", env=env, init=False)
    assert results == [((EVEN, SIZED), [])] * 10
