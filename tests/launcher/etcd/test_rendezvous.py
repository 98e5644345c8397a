"""The protocol of the etcd-v3 rendezvous, on a real etcd."""

import base64
import json
import pickle
import random
from datetime import timedelta

import pytest
from programs import eventually, quiet_period
from torch.distributed import DistStoreError
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousStateError,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.utils.store import barrier

from launcher.etcd.server import Relay

pytestmark = pytest.mark.slow

EXIT_BARRIER = "torchelastic/agent/terminal_state"


def spare_of(run, *nnodes, **options):
    before = len(run.living())
    spare = run.node(*nnodes, **options)
    asked = run.ask(spare)
    eventually(lambda: len(run.living()) > before)
    return spare, asked


def test_each_round_has_one_generation_and_fresh_keys(run):
    nodes = [run.node(3) for _ in range(3)]
    first = run.rendezvous(*nodes)
    assert sorted(info.rank for info in first) == [0, 1, 2]
    assert {info.world_size for info in first} == {3}
    assert len({info.bootstrap_store_info.master_port for info in first}) == 1
    first[0].store.set("address", "old")
    assert first[1].store.get("address") == b"old"
    assert [node.num_nodes_waiting() for node in nodes] == [0, 0, 0]

    asked = run.ask(nodes[0])
    eventually(lambda: nodes[1].num_nodes_waiting() and nodes[2].num_nodes_waiting())
    assert "has begun a new round" in nodes[1].why_round_is_over()
    assert not asked.done()
    second = [*run.rendezvous(*nodes[1:]), asked.result(120)]
    assert [node.generation for node in nodes] == [2, 2, 2]
    assert [info.rank for info in second] == [info.rank for info in first[1:] + first[:1]]
    assert not second[0].store.check(["address"])
    assert not run.etcd.keys("/keys/address")
    assert [node.num_nodes_waiting() for node in nodes] == [0, 0, 0]


def test_a_spare_outwaits_the_join_timeout_and_takes_the_rank_of_a_node_that_leaves(run, caplog):
    nodes = [run.node(2) for _ in range(2)]
    ranks = [info.rank for info in run.rendezvous(*nodes)]
    leaver, stayer = nodes[ranks.index(0)], nodes[ranks.index(1)]
    spare, asked = spare_of(run, 2, join_timeout=3)
    quiet_period(3.5)
    assert not asked.done() and stayer.num_nodes_waiting() == 0

    leaver.leave("npu:3 is faulty\x1b[2J")
    eventually(stayer.num_nodes_waiting)
    assert run.rendezvous(stayer)[0].rank == 1 and asked.result(120).rank == 0
    assert spare.generation == stayer.generation == 2
    assert r"has left: npu:3 is faulty\x1b[2J" in caplog.text
    assert not stayer.is_closed()
    with pytest.raises(RendezvousClosedError):
        leaver.next_rendezvous()


def test_a_run_grows_and_shrinks(run):
    first, second = (run.node(1, 2, last_call_timeout=0.2) for _ in range(2))
    assert run.rendezvous(first)[0].world_size == 1
    asked = run.ask(second)
    eventually(first.num_nodes_waiting)
    assert "is waiting to join" in first.why_round_is_over()
    assert run.rendezvous(first)[0].world_size == asked.result(120).world_size == 2
    first.shutdown()
    eventually(second.num_nodes_waiting)
    assert (run.rendezvous(second)[0].world_size, second.generation) == (1, 3)


def test_the_last_call_waits_for_newcomers_but_not_at_a_restart(run):
    nodes = [run.node(1, 2, last_call_timeout=1000, join_timeout=1000) for _ in range(2)]
    asked = run.ask(nodes[0])
    eventually(run.living)
    quiet_period(0.3)
    assert run.rendezvous(nodes[1])[0].world_size == asked.result(120).world_size == 2
    nodes[0].leave("done")
    assert run.rendezvous(nodes[1])[0].world_size == 1


@pytest.mark.parametrize("succeeded", [True, False])
def test_finishing_ends_the_run_for_all_and_frees_the_id_at_once(run, succeeded):
    nodes = [run.node(2) for _ in range(2)]
    run.rendezvous(*nodes)[0].store.set("old", "1")
    with Relay(run.etcd.ports[0]) as relay:
        spare, asked = spare_of(run, 2, endpoint=relay.endpoint)
        # The spare hears of it only when the id belongs to the next job.
        relay.cut()
        nodes[0].finish(succeeded, "the reason")
        (fresh,) = run.rendezvous(next_job := run.node(1))
        assert (next_job.generation, fresh.world_size, fresh.store.check(["old"])) == (1, 1, False)
        relay.restore()
        with pytest.raises(RendezvousGracefulExitError, match="the reason"):
            asked.result(120)
        spare.shutdown()
    eventually(nodes[1].num_nodes_waiting)
    nodes[1].finish(not succeeded, "too late")
    assert [node.outcome.succeeded for node in (*nodes, spare)] == [succeeded] * 3
    assert not next_job.is_closed() and next_job.num_nodes_waiting() == 0


def test_a_run_that_all_have_left_goes_on_and_may_change_its_terms(run):
    run.rendezvous(old := run.node(1))
    old.shutdown()
    run.rendezvous(new := run.node(1, 2, last_call_timeout=0))
    assert new.generation == 2
    with pytest.raises(RendezvousStateError, match=r"nnodes=1:1 .* has nnodes=1:2"):
        run.node(1).next_rendezvous()


def test_shutdown_finishes_the_run_only_when_all_have_succeeded(run):
    early, late = run.node(2), run.node(2)
    stores = [info.store for info in run.rendezvous(early, late)]
    _, asked = spare_of(run, 2)
    with pytest.raises(DistStoreError, match="Timed out"):
        barrier(stores[0], 2, EXIT_BARRIER, barrier_timeout=0.1)
    early.shutdown()
    eventually(lambda: len(late._membership.state.departures) == 1)
    assert late.num_nodes_waiting() == 0 and not late.is_closed() and not asked.done()
    barrier(stores[1], 2, EXIT_BARRIER)
    late.shutdown()
    with pytest.raises(RendezvousGracefulExitError, match="succeeded"):
        asked.result(120)


def test_a_wait_for_a_key_ends_with_the_round(run):
    leaver, waiter = run.node(2), run.node(2)
    stores = [info.store for info in run.rendezvous(leaver, waiter)]
    waiting = run.pool.submit(stores[1].get, "never")
    stores[0].set("last words", "bye")
    leaver.leave("bad link")
    with pytest.raises(DistStoreError, match=r"Round 1 is over: .* has left: bad link"):
        waiting.result(120)
    assert stores[1].get("last words") == b"bye"


def test_too_few_nodes_time_out_and_other_terms_are_refused(run):
    with pytest.raises(RendezvousTimeoutError, match=r"needs 2 nodes and has 1: 127\.0\.0\.1"):
        run.node(2, join_timeout=1).next_rendezvous()
    assert not run.living()
    run.rendezvous(member := run.node(1))
    with pytest.raises(RendezvousStateError, match=r"nnodes=1:4 .* has nnodes=1:1"):
        run.node(1, 4).next_rendezvous()
    assert member.num_nodes_waiting() == 0


@pytest.mark.parametrize("fail", [Relay.cut, Relay.go_silent])
def test_an_outage_shorter_than_the_ttl_ends_nothing(run, fail):
    with Relay(run.etcd.ports[0]) as relay:
        nodes = [run.node(2, endpoint=relay.endpoint, ttl=10) for _ in range(2)]
        store = run.rendezvous(*nodes)[0].store
        fail(relay)
        writing = run.pool.submit(store.add, "count", 1)
        for _ in range(25):
            assert [node.num_nodes_waiting() for node in nodes] == [0, 0]
            quiet_period(0.1)
        relay.restore()
        assert writing.result(120) == 1
        eventually(lambda: all(node.lease_remaining() > 14 for node in nodes))
        assert [node.num_nodes_waiting() for node in nodes] == [0, 0]
        nodes[0].finish(True, "done")
        nodes[1].shutdown()


def test_a_node_that_is_cut_off_is_told_to_stop_before_it_is_replaced(run):
    def is_told():
        try:
            assert lost.num_nodes_waiting() == 0
        except RendezvousConnectionError as error:
            return str(error)

    with Relay(run.etcd.ports[0]) as relay:
        lost, stayer = run.node(2, endpoint=relay.endpoint, ttl=2), run.node(2, ttl=2)
        run.rendezvous(lost, stayer)
        # This spare is first in line, and dies unseen: its round must never start.
        _, dead = spare_of(run, 2, endpoint=relay.endpoint, ttl=2, join_timeout=1)
        spare, asked = spare_of(run, 2, ttl=2)
        relay.go_silent()
        assert "cut off from etcd" in eventually(is_told)
        assert lost.lease_remaining() > 0 and len(run.living()) == 4
        eventually(stayer.num_nodes_waiting)
        assert lost.lease_remaining() == 0
        assert "has lost its lease" in stayer.why_round_is_over()
        assert run.rendezvous(stayer)[0].world_size == asked.result(120).world_size == 2
        assert stayer.generation == spare.generation
        assert isinstance(dead.exception(120), RendezvousConnectionError)
        relay.restore()
        eventually(lambda: "lost its lease" in is_told())


def test_a_round_with_a_dead_member_never_starts(run):
    with Relay(run.etcd.ports[0]) as relay:
        _, returning = spare_of(run, 2, endpoint=relay.endpoint)
        (key,) = run.living()
        relay.cut()
        nodes = [run.node(2), run.node(2)]
        asked = [run.ask(node) for node in nodes]
        eventually(lambda: run.etcd.keys(f"{key.split('/state/')[0]}/stores/1/keys"))
        revoke(run, key)
        assert sorted(each.result(120).rank for each in asked) == [0, 1]
        assert [node.generation for node in nodes] == [2, 2]
        relay.restore()
        until_back(run, returning, 3)
        assert nodes[0].num_nodes_waiting() == 0
        nodes[0].finish(True, "done")
        assert isinstance(returning.exception(120), RendezvousGracefulExitError)
        run.nodes[0].shutdown()


def stall_at(relay, text):
    """A node gets no further than the request with that text, though etcd applies it."""
    relay.lose_replies(lambda request: text in request)
    return lambda: relay.lose_replies(None)


def revoke(run, key):
    run.etcd.post("lease/revoke", {"ID": int(key.split("/")[-1], 16)})


def until_back(run, asked, count):
    eventually(lambda: asked.done() or len(run.living()) == count)
    assert not asked.done(), asked.exception()


@pytest.mark.parametrize("losses", [1, 2])
def test_a_spare_that_loses_its_lease_while_it_joins_comes_back(run, losses):
    run.rendezvous(member := run.node(1))
    with Relay(run.etcd.ports[0]) as relay:
        go_on = stall_at(relay, b"request_put")
        spare, asked = spare_of(run, 1, endpoint=relay.endpoint)
        if losses == 2:  # The second hits it as it joins anew.
            go_on()
            eventually(spare.lease_remaining)
            stall_at(relay, b"request_put")
            revoke(run, key := own_key(run, spare))
            eventually(lambda: len(keys := run.living()) == 2 and key not in keys)
        (key,) = set(run.living()) - {own_key(run, member)}
        relay.cut()
        revoke(run, key)
        go_on()
        relay.restore()
        eventually(lambda: asked.done() or set(run.living()) - {key, own_key(run, member)})
        member.leave("it is the spare's turn")
        assert asked.result(120).rank == 0
        spare.shutdown()


def own_key(run, node):
    return next(key for key in run.living() if key.endswith(node._membership.id))


def test_a_first_node_that_loses_its_lease_while_it_opens_a_round_comes_back(run):
    with Relay(run.etcd.ports[0]) as relay:
        # It publishes its address. Without the quotes, its name in a round might match too.
        go_on = stall_at(relay, b'"%s"' % base64.b64encode(b"127.0.0.1"))
        first, asked = spare_of(run, 2, endpoint=relay.endpoint)
        (key,) = run.living()
        others = [run.ask(run.node(2))]
        eventually(lambda: run.etcd.keys(f"{key.split('/state/')[0]}/stores/1/keys/MASTER_ADDR"))
        others.append(spare_of(run, 2)[1])
        relay.cut()
        revoke(run, key)
        assert sorted(each.result(120).rank for each in others) == [0, 1]
        go_on()
        relay.restore()
        until_back(run, asked, 3)
        run.nodes[1].finish(True, "done")
        assert isinstance(asked.exception(120), RendezvousGracefulExitError)
        first.shutdown()


@pytest.mark.long
def test_a_long_outage_while_a_node_joins_only_delays_it(run):
    with Relay(run.etcd.ports[0]) as relay:
        go_on = stall_at(relay, b"request_put")
        node, asked = spare_of(run, 1, endpoint=relay.endpoint, ttl=1)
        relay.cut()
        eventually(lambda: not run.living())
        go_on()
        relay.restore()
        assert asked.result(120).rank == 0
        node.shutdown()


def test_rounds_agree_while_nodes_come_and_go_and_replies_are_lost(run):
    chance, losses = random.Random(0), random.Random(1)
    with Relay(run.etcd.ports[0]) as relay:
        relay.lose_replies(lambda request: request.startswith(b"POST") and losses.random() < 0.15)
        nodes = []
        for generation in range(1, 7):
            nodes += [run.node(4, endpoint=relay.endpoint) for _ in range(4 - len(nodes))]
            infos = run.rendezvous(*nodes)
            assert {node.generation for node in nodes} == {generation}
            assert sorted(info.rank for info in infos) == [0, 1, 2, 3]
            assert len(run.living()) == 4
            chance.shuffle(nodes)
            for _ in range(chance.randrange(3)):
                nodes.pop().leave("churn")
        assert relay.replies_lost > 10
        for node in nodes:
            node.shutdown()


def record(**fields):
    return json.dumps({"format": 1, **fields}).encode()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("round", pickle.dumps({"generation": 2})),
        ("round", b"[" * 100_000),
        ("round", record(generation=2, members=["a", "a"], names=["a", "a"])),
        ("round", record(generation=2, members=[1], names=["a"])),
        ("outcome", record(succeeded="yes", reason="")),
        ("outcome", record(succeeded=True, reason="", extra=1)),
        ("nodes/1", record(name="a", done_with=-1)),
        ("nodes/1", record(name="a", done_with=0, format=2)),
    ],
    ids=range(8),
)
def test_state_that_is_not_on_the_allow_list_is_refused(run, key, value):
    run.rendezvous(node := run.node(1))
    run.etcd.put(run.living()[0].split("nodes/")[0] + key, value)
    with pytest.raises(RendezvousStateError, match=f"state/{key}' was not written by"):
        eventually(node.num_nodes_waiting)


def test_a_short_wait_in_an_outage_is_only_a_timeout(run):
    with Relay(run.etcd.ports[0]) as relay:
        (info,) = run.rendezvous(node := run.node(1, endpoint=relay.endpoint, ttl=10))
        relay.cut()
        with pytest.raises(DistStoreError, match=r"Timed out .* Could not reach etcd"):
            info.store.wait(["key"], timedelta(seconds=0.1))
        relay.restore()
        assert node.num_nodes_waiting() == 0
        node.shutdown()


def test_a_spare_that_leaves_stops_waiting_and_disturbs_nobody(run):
    run.rendezvous(member := run.node(1))
    spare, asked = spare_of(run, 1)
    eventually(lambda: spare.lease_remaining())
    spare.leave("not needed")
    assert isinstance(asked.exception(120), RendezvousClosedError)
    eventually(lambda: member._membership.state.departures)
    assert member.num_nodes_waiting() == 0


def test_a_node_that_has_lost_its_lease_rejoins_its_own_run_and_no_other(run):
    def expire(node):
        run.etcd.post("lease/revoke", {"ID": int(node._membership.id, 16)})
        eventually(lambda: node.lease_remaining() == 0)

    lost, stayer = run.node(2), run.node(2)
    run.rendezvous(lost, stayer)
    expire(lost)
    run.rendezvous(lost, stayer)
    assert lost.generation == stayer.generation == 2
    expire(lost)
    stayer.finish(True, "done")
    with pytest.raises(RendezvousConnectionError, match="the run has ended since"):
        lost.next_rendezvous()


@pytest.mark.long
def test_a_node_that_is_cut_off_waits_for_etcd_before_its_next_round(run):
    with Relay(run.etcd.ports[0]) as relay:
        lost = run.node(2, endpoint=relay.endpoint, ttl=2)
        run.rendezvous(lost, stayer := run.node(2, ttl=2))
        relay.cut()
        with pytest.raises(RendezvousConnectionError):
            eventually(lost.num_nodes_waiting)
        asked = run.ask(lost)
        eventually(stayer.num_nodes_waiting)
        relay.restore()
        assert run.rendezvous(stayer)[0].world_size == asked.result(120).world_size == 2
        lost.shutdown()
