"""The two rendezvous of a group, the watchdog's and hccl's, with ranks that one thread plays.

Time stands still unless a test moves it, so what is counted does not depend on the machine.
"""

import concurrent.futures
import re
import socket
import types
import zlib
from datetime import timedelta

import msgspec
import psutil
import pytest
import torch.distributed as dist
from programs import eventually, quiet_period

from benchmarks.distributed import light_ranks
from benchmarks.distributed.light_ranks import play, take_turns
from benchmarks.distributed.traced_store import Trace, TracedStore
from torch_npu._C import _distributed_c10d as _c10d
from torch_npu.distributed import ParallelStore
from torch_npu_watchdog.board.records import Roster
from torch_npu_watchdog.rank import address, rendezvous, roll_call
from torch_npu_watchdog.rank.exchange import Result
from torch_npu_watchdog.rank.signed_store import SignedStore


class Kind:
    def __init__(self):
        self.now = 0.0

    def ranks(self, store_of, size, only=None):
        everyone = list(range(size))
        return {n: self.rank(store_of(), everyone, n) for n in (everyone if only is None else only)}

    def play_with_repairs(self, waiting):
        results = {}

        def have_ended():
            self.now += 10
            results.update(take_turns(waiting))
            return not waiting

        eventually(have_ended, "the ranks to meet")
        return results


class Watchdog(Kind):
    def rank(self, store, everyone, rank):
        signed = SignedStore(store, b"secret")
        return (yield from light_ranks.join_watchdog(signed, everyone, rank, lambda: self.now)).job

    def missing(self, store, rank, size):
        return roll_call.RollCall(SignedStore(store, b"secret"), rank, size).find_missing().missing


class Hccl(Kind):
    def rank(self, store, everyone, rank):
        return light_ranks.meet(store, rank, len(everyone), lambda: self.now)

    def missing(self, store, rank, size):
        with pytest.raises(dist.DistBackendError, match="timed out") as caught:
            _c10d._fresh_store(store, "test", rank, range(size), timedelta(milliseconds=1))
        named = re.search(r"waiting for (.*?)\. ", str(caught.value))[1]
        return [int(each) for each in re.findall(r"\d+", named)]


@pytest.fixture(params=[Watchdog, Hccl])
def kind(request, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_JOB_SECRET", "secret")
    return request.param()


def settle(waiting, trace):
    """Until no rank can go on."""
    calm = 0
    while calm < 5:
        before = trace.requests
        assert not take_turns(waiting)
        quiet_period(0.01)
        calm = calm + 1 if trace.requests == before else 0


def give_up(waiting):
    for each in waiting.values():
        each.close()


def assert_met(tokens, size):
    assert sorted(tokens) == list(range(size))
    (token,) = set(tokens.values())
    assert len(token) == 16


def test_requests_and_bytes_grow_with_the_ranks_and_their_chain_with_the_logarithm(kind):
    for size, height in (16, 2), (64, 2), (512, 3):
        trace = Trace()
        assert_met(play(kind.ranks(lambda trace=trace: TracedStore(trace), size)), size)
        assert trace.requests <= 18 * size and trace.bytes <= 2500 * size
        assert trace.longest_chain <= 60 * height
        assert not trace.values


@pytest.mark.parametrize("size", [1, 2, 9, 17, 65, 73])
def test_any_size_meets_again_and_again_with_a_new_token(kind, size):
    store = dist.HashStore()

    def twice(rank):
        everyone = list(range(size))
        first = yield from kind.rank(store, everyone, rank)
        return first, (yield from kind.rank(store, everyone, rank))

    ((first, second),) = set(play({rank: twice(rank) for rank in range(size)}).values())
    assert first != second and store.num_keys() == 0


class Uncloneable(TracedStore):
    def clone(self):
        raise NotImplementedError


@pytest.mark.parametrize("name", ["tcp", "file", "uncloneable"])
def test_any_store_serves(kind, name, tmp_path):
    trace = Trace()
    root = {
        "tcp": lambda: ParallelStore("127.0.0.1", 0, is_server=True, wait_workers=False),
        "file": lambda: dist.FileStore(str(tmp_path / "store"), 1),
        "uncloneable": lambda: Uncloneable(trace),
    }[name]()
    store = dist.PrefixStore("group", root)
    assert_met(play(kind.ranks(lambda: store, 20)), 20)
    assert not [
        key
        for key in (trace.values if name == "uncloneable" else root.list_keys())
        if "group/" in key
    ]


def test_ranks_that_wait_ask_for_nothing(kind):
    trace = Trace()
    waiting = kind.ranks(lambda: TracedStore(trace), 20, only=range(19))
    settle(waiting, trace)
    before = trace.requests
    for _ in range(20):
        take_turns(waiting)
        quiet_period(0.01)
    assert trace.requests <= before + 3 * 19  # What a thread that was slow to start may yet ask.
    assert_met(play(waiting | kind.ranks(lambda: TracedStore(trace), 20, only=[19])), 20)


def test_neither_a_repair_nor_a_roll_call_wakes_the_ranks_that_wait(kind):
    trace = Trace()
    waiting = kind.ranks(lambda: TracedStore(trace), 20, only=set(range(20)) - {8})
    settle(waiting, trace)
    awaited = set(trace.awaited)
    kind.now += 10
    settle(waiting, trace)
    assert Watchdog().missing(TracedStore(trace), 1, 20)
    assert any(key.endswith("greeting/8") for key in awaited) and set(trace.awaited) == awaited
    give_up(waiting)


@pytest.mark.parametrize("use_libuv", [True, False])
def test_a_wait_leaves_the_connection_free_and_giving_up_leaves_no_thread(kind, capfd, use_libuv):
    listener = socket.create_server(("127.0.0.1", 0))
    port, server = listener.getsockname()[1], listener.detach()
    store = dist.TCPStore(
        "127.0.0.1", port, None, True, master_listen_fd=server, use_libuv=use_libuv
    )
    process = psutil.Process()
    threads, files = {each.id for each in process.threads()}, process.num_fds()
    waiting = kind.ranks(lambda: store, 12, only=[1, 2, 8, 9])
    take_turns(waiting)
    eventually(lambda: process.num_fds() >= files + 2 * 4, "each rank's own connection")
    keys = set(store.list_keys())
    give_up(waiting)
    assert set(store.list_keys()) == keys
    eventually(lambda: {each.id for each in process.threads()} <= threads, "the threads' end")
    eventually(lambda: process.num_fds() <= files, "the connections' end")
    assert "waitForInput" not in capfd.readouterr().err  # What a TCPStore logs at a timeout.


def test_later_groups_wait_on_the_connection_that_the_watchdog_has_opened():
    store = ParallelStore("127.0.0.1", 0, is_server=True, wait_workers=False)

    def ports():
        return {
            c.laddr.port for c in psutil.Process().net_connections() if c.raddr[1:] == (store.port,)
        }

    def wait_alone(size):
        exchange = _c10d._TreeExchange(dist.PrefixStore(str(size), store), 0, size)
        assert not exchange.advance(0, 0.0) and not exchange.advance(0, 0.05)

    _group = _c10d._SpareConnections.of(store)
    wait_alone(8)
    assert len(ports()) == 1
    signed = SignedStore(dist.PrefixStore("job", store), b"", _c10d._SpareConnections.clone)
    next(joining := light_ranks.join_watchdog(signed, list(range(9)), 0, float))
    opened = eventually(lambda: len(ports()) == 2 and ports())
    joining.close()
    wait_alone(10)
    wait_alone(2)
    assert ports() == opened


@pytest.mark.parametrize("absent", [[0], [8], [13], [64], [0, 1, 16, 17, 63, 69]], ids=str)
@pytest.mark.parametrize("is_second_attempt", [False, True])
def test_the_missing_ranks_are_named(kind, absent, is_second_attempt):
    size, asker, trace = 70, 5, Trace()
    store = TracedStore(trace)
    if is_second_attempt:  # To the first, only the last of them came.
        earlier = kind.ranks(lambda: store, size, only=absent[-1:])
        settle(earlier, trace)
        give_up(earlier)
    waiting = kind.ranks(lambda: store, size, only=sorted(set(range(size)) - set(absent)))
    settle(waiting, trace)
    waiting.pop(asker).close()
    eventually(
        lambda: not take_turns(waiting) and kind.missing(store, asker, size) == absent,
        lambda: f"{absent}, not {kind.missing(store, asker, size)}",
        timeout=10,
    )
    give_up(waiting)


@pytest.mark.parametrize("dead", [[13], [8], [3, 16]], ids=str)
def test_the_watchdog_names_ranks_that_die_while_they_wait(dead):
    kind, size, trace = Watchdog(), 20, Trace()
    store = TracedStore(trace)
    waiting = kind.ranks(lambda: store, size, only=set(range(size)) - {1})
    settle(waiting, trace)
    for rank in dead:
        waiting.pop(rank).close()
    waiting |= kind.ranks(lambda: store, size, only=[1])

    def are_named():
        take_turns(waiting)
        return kind.missing(store, 0, size) == dead

    eventually(are_named, f"ranks {dead} to be named", timeout=30)
    give_up(waiting)


def test_hccl_blames_no_healthy_rank_for_one_that_stops_at_the_end():
    class LosesItsLastWord(TracedStore):
        def set(self, key, value):
            if "done" not in key:
                super().set(key, value)

    def meet(rank):
        store = (LosesItsLastWord if rank == 2 else TracedStore)(trace)
        _c10d._fresh_store(store, "test", rank, range(4), timedelta(seconds=3 if rank == 0 else 60))

    trace = Trace()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = [pool.submit(meet, rank) for rank in range(4)]
    assert "waiting for a rank that stopped halfway" in str(first.exception())
    assert [each.exception() for each in others] == [None] * 3


def test_ranks_that_time_out_together_share_one_roll_call(kind):
    size, trace = 8000, Trace()
    store = TracedStore(trace)
    first = kind.missing(store, 1, size)
    assert first[:3] == [0, 2, 3]
    assert size < (before := trace.requests) < 2 * size
    assert kind.missing(store, 2, size)[0] == 0
    assert trace.requests - before < 30


def test_ranks_wait_for_a_roll_call_that_a_slow_store_draws_out(kind):
    class Slow(TracedStore):
        def check(self, keys):
            quiet_period(0.0015)
            return super().check(keys)

    size, trace = 1000, Trace()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda rank: kind.missing(Slow(trace), rank, size)[0], [1, 2, 3]))
    assert found == [0, 0, 0] and trace.requests < 1.5 * size


def test_what_an_earlier_attempt_wrote_lets_nobody_go_on(kind):
    size, trace, written = 20, Trace(), {}

    class Recording(TracedStore):
        def set(self, key, value):
            written[key] = value
            super().set(key, value)

    store = Recording(trace)
    old = play(kind.ranks(lambda: store, size))[0]
    for key, value in list(written.items()):
        store.set(key, value)
    waiting = kind.ranks(lambda: store, size, only=set(range(size)) - {8})
    for _ in range(3):
        kind.now += 10
        settle(waiting, trace)
    tokens = kind.play_with_repairs(waiting | kind.ranks(lambda: store, size, only=[8]))
    assert_met(tokens, size)
    assert tokens[0] != old


@pytest.mark.parametrize("deed", ["deleted", "overwritten"])
@pytest.mark.parametrize("late", [0, 8, 19])
def test_waiting_ranks_put_back_their_keys(kind, deed, late):
    size, trace = 20, Trace()
    store = TracedStore(trace)
    waiting = kind.ranks(lambda: store, size, only=set(range(size)) - {late})
    settle(waiting, trace)
    for key in [*trace.values, *trace.awaited]:
        store.delete_key(key) if deed == "deleted" else store.set(key, b"x" * 100)
    assert not take_turns(waiting)
    assert_met(kind.play_with_repairs(waiting | kind.ranks(lambda: store, size, [late])), size)


def test_hccl_ranks_that_disagree_about_the_size_are_all_told():
    store, sizes = dist.HashStore(), [10] * 9 + [11]

    def error_of(rank):
        with pytest.raises(RuntimeError, match="disagree about its size"):
            _c10d._fresh_store(store, "test", rank, range(sizes[rank]), timedelta(seconds=60))

    with concurrent.futures.ThreadPoolExecutor(len(sizes)) as pool:
        list(pool.map(error_of, range(len(sizes))))
    assert store.num_keys() == 0


def test_the_stored_list_of_nodes_cannot_change_the_rosters_other_fields():
    answer, common = msgspec.msgpack.encode((0, "salt", [0])), zlib.compress(b'[],"job":"../x"')
    roster = rendezvous.assignment_of(Result("token", answer, common)).roster
    assert msgspec.json.decode(roster, type=Roster) == Roster("token", "salt", 0, [])


def test_only_a_nodes_first_rank_gets_the_roster_and_each_machine_has_its_address(monkeypatch):
    """Ranks are dealt out in turn, so that the tree crosses the nodes."""
    size, nodes, speaker = 30, 6, types.SimpleNamespace()
    store, ranks = SignedStore(dist.HashStore(), b"secret"), list(range(100, 100 + size))
    monkeypatch.setattr(address, "for_monitor", lambda toward: f"address of {speaker.machine}")

    def join(rank):
        node = rank % nodes
        info = rendezvous.RankInfo(f"m{node // 2}", f"n{node}", f"host {node}", 1000 + rank, rank)
        exchange = rendezvous.begin(store, ranks, rank, info)
        while True:
            speaker.machine = info.machine
            if result := exchange.advance(0, 0):
                exchange.close()
                return rendezvous.assignment_of(result)
            yield

    assignments = play({rank: join(rank) for rank in range(size)})
    assert [assignments[rank].node for rank in range(size)] == [n % nodes for n in range(size)]
    rosters = {
        rank: msgspec.json.decode(each.roster, type=Roster)
        for rank, each in assignments.items()
        if each.roster
    }
    assert [assignments[n].ranks_of_node for n in rosters] == [ranks[n::nodes] for n in rosters]
    assert {rank: each.node for rank, each in rosters.items()} == {n: n for n in range(nodes)}
    assert len({each.salt for each in rosters.values()}) == 1
    for roster in rosters.values():
        assert [(each.host, each.address, each.port, each.ranks) for each in roster.nodes] == [
            (f"host {n}", f"address of m{n // 2}", n, ranks[n::nodes]) for n in range(nodes)
        ]
        assert roster.nodes[1].pids == [1001, 1007, 1013, 1019, 1025]
