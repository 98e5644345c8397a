"""What a job asks of etcd, by etcd's own count, and how it fares when etcd is slow or full."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import CHECKOUT, eventually, quiet_period

from launcher.etcd.nodes import Run, handler
from launcher.etcd.server import Etcd, Relay, new_run_id
from launcher.jobs import IDLE, assert_exits
from torch_npu_launcher.etcd import EtcdStore
from torch_npu_launcher.etcd._client import EtcdError, EtcdFullError
from torch_npu_launcher.etcd._settings import parse_settings
from torch_npu_launcher.etcd._state import SEATS

sys.path.append(str(CHECKOUT))
from benchmarks.launcher.simulation import Launchers, etcd_counters

slow = pytest.mark.slow


@contextlib.contextmanager
def launchers(endpoint, nodes, spares=0, **options):
    job = Launchers(endpoint, new_run_id(), nodes, nodes + spares, **options)
    try:
        await_generation(job, 0, nodes)
        yield job
    finally:
        for each in job.all:
            each.handler.leave("the test is over")


def await_generation(job, generation, nodes):
    errors = lambda: [each.error for each in job.all]  # noqa: E731
    eventually(lambda: len(job.starts(generation)) == nodes, errors, timeout=120)


def cost_of(etcd, action):
    before = etcd_counters(etcd.endpoint)
    action()
    return etcd_counters(etcd.endpoint) - before


def test_a_restart_costs_each_node_a_few_writes_and_events_however_many_there_are(etcd):
    def restart():
        job.tell("worker", nodes // 2)
        await_generation(job, 1, nodes)

    nodes = 32
    with launchers(etcd.endpoint, nodes) as job:
        used = cost_of(etcd, restart)
        # If each node heard of each other one even once, there would be 32 events for each.
        assert used["writes"] < 7 * nodes and used["events"] < 24 * nodes, used
        assert {each.history.failures for each in job.all} == {1}
        job.tell("success")
        eventually(lambda: not job.running())
    assert [each.error for each in job.all] == [None] * nodes


def test_a_calm_node_sends_only_its_renewals_and_writes_nothing(etcd):
    with launchers(etcd.endpoint, 8, spares=1):
        eventually(lambda: not cost_of(etcd, lambda: quiet_period(0.3))["writes"])
        began = time.monotonic()
        used = cost_of(etcd, lambda: quiet_period(2))
        intervals = (time.monotonic() - began) / 2 + 1
    # In each interval a renewal and its read, and from the observers the run's renewal.
    assert 0 < used["requests"] <= (9 * 2 + SEATS) * intervals and not used["writes"], used


@pytest.mark.parametrize("size", [1, 100, 300, 1000])
def test_the_renewals_of_a_run_do_not_grow_with_it_and_its_lease_still_covers_ttl(size):
    settings = parse_settings("a", {}, size)
    assert size / settings.renewal_interval <= 37
    assert 30 + settings.renewal_interval < settings.cut_off_after <= settings.lease_seconds - 3


def test_adds_at_the_same_time_need_no_more_tries_than_adds_in_turn(etcd):
    store = EtcdStore(etcd.endpoint, new_run_id())
    store.add("n", 1)
    with ThreadPoolExecutor(32) as pool:
        totals = []
        used = cost_of(etcd, lambda: totals.extend(pool.map(store.add, ["n"] * 64, [1] * 64)))
    assert sorted(totals) == list(range(2, 66)) and used["requests"] < 2.5 * 64, used
    assert store.compare_set("n", "65", "7") == b"7" and store.add("n", 1) == 8
    store.append("n", "0")
    assert store.add("n", -1) == 79 and store.get("n") == b"79"


def test_the_nodes_of_a_large_run_spread_over_the_endpoints():
    def first_choices(nodes):
        return {handler("a,b,c", nnodes=(1, nodes))._client._preferred for _ in range(100)}

    assert first_choices(2) == {0} and first_choices(100) == {0, 1, 2}


def test_the_others_take_over_when_all_observers_leave(run):
    size = SEATS + 2
    nodes = [run.node(2, size, last_call_timeout=1000, join_timeout=1000) for _ in range(size)]
    run.rendezvous(*nodes)
    others = [node for node in nodes if not node._membership.state.is_whole]
    assert len(others) == 2
    for node in set(nodes) - set(others):
        node.leave("preempted")
    eventually(lambda: all(node.why_round_is_over() for node in others))
    assert [info.world_size for info in run.rendezvous(*others)] == [2, 2]


def test_a_watch_that_has_lost_an_event_is_replaced(run):
    with Relay(run.etcd.ports[0]) as relay:
        deaf, other = run.node(2, endpoint=relay.endpoint, ttl=5), run.node(2, ttl=5)
        run.rendezvous(deaf, other)
        eventually(lambda: deaf._membership._mirror._watch._socket)
        relay.lose_events()
        other.leave("unheard")
        assert "has left: unheard" in eventually(deaf.why_round_is_over)
        deaf.shutdown()


@slow
def test_a_renewal_does_not_count_unless_a_quorum_confirms_it(run):
    with Relay(run.etcd.ports[0]) as relay:
        run.rendezvous(node := run.node(1, endpoint=relay.endpoint, ttl=1))
        relay.lose_replies(lambda request: b"/v3/kv/range" in request)
        with pytest.raises(EtcdError, match="cut off"):
            eventually(node.num_nodes_waiting)
        assert run.living()
        relay.lose_replies(None)
        node.shutdown()


def test_a_calm_watch_moves_with_the_renewals_to_another_member(run):
    with Relay(run.etcd.ports[0]) as relay:
        node = run.node(1, endpoint=f"{relay.endpoint},{run.etcd.endpoint}", ttl=10)
        run.rendezvous(node)
        relay.go_silent()
        eventually(lambda: node._membership._mirror._watch.endpoint.port == run.etcd.ports[0])
        node.shutdown()


@slow
def test_a_spare_replaces_a_lost_node_that_was_to_decide_and_no_other_is_blamed(etcd):
    with launchers(etcd.endpoint, 6, spares=1, ttl=3000) as job:
        eventually(lambda: all(each.handler.has_spare() for each in job.all))
        (lost,) = (each for each in job.all if each.index == 0)
        job.tell("node", 0)
        await_generation(job, 1, 6)
        assert [each.history.blames for each in job.all if each is not lost] == [
            {lost._name: 1}
        ] * 6


@slow
def test_a_reserve_decides_when_both_deciders_have_gone(etcd):
    with launchers(etcd.endpoint, 5, spares=2) as job:
        for each in [each for each in job.all if each.index in (0, 1)]:
            each.tell("node", each.index)
            eventually(lambda each=each: each.error)
            etcd.post("lease/revoke", {"ID": int(each.handler._membership.id, 16)})
        await_generation(job, 1, 5)
        assert {len(each.history.blames) for each in job.all if not each.error} == {2}


@slow
def test_no_worker_stops_while_every_reply_is_overdue(etcd):
    settings = parse_settings("a", {"ttl": 6})
    with Relay(etcd.ports[0]) as relay, launchers(relay.endpoint, 4, ttl=6) as job:
        relay.delay = settings.request_timeout + 0.3
        quiet_period(settings.lease_seconds + 1)
        assert job.stops() == 0
        relay.delay = 0


@pytest.mark.long
def test_a_failure_while_every_reply_is_overdue_is_laid_to_its_own_node(etcd):
    with Relay(etcd.ports[0]) as relay, launchers(relay.endpoint, 5) as job:
        relay.delay = parse_settings("a", {}).request_timeout + 1
        job.tell("worker", 4)
        eventually(lambda: job.stops() == 5, timeout=120)
        relay.delay = 0
        await_generation(job, 1, 5)
        (culprit,) = (each._name for each in job.all if each.index == 4)
        assert [each.history.blames for each in job.all] == [{culprit: 1}] * 5


@pytest.fixture
def own_run():
    """On an etcd that nobody else uses, and that has little room."""
    with Etcd(flags=["--quota-backend-bytes=2000000"]) as etcd:
        run = Run(etcd)
        yield run
        for node in run.nodes:
            node.leave("the test is over")


def fill(etcd):
    with pytest.raises(AssertionError, match="database space exceeded"):
        for _ in range(1000):
            etcd.put("/ballast", bytes(500_000))


def test_a_full_etcd_is_named_at_once_and_stops_no_healthy_worker(own_run):
    etcd = own_run.etcd
    store = EtcdStore(etcd.endpoint, "store")
    with launchers(etcd.endpoint, 4) as job:
        fill(etcd)
        for write in (own_run.node(1, connect_timeout=10_000).next_rendezvous, store.add):
            with pytest.raises(EtcdFullError, match=r"is full\. .*etcdctl compact"):
                write(*("n", 1) * (write == store.add))
        before = [each.handler._membership.cut_off_at for each in job.all]
        eventually(
            lambda: min(each.handler._membership.cut_off_at for each in job.all) > max(before)
        )
        assert job.stops() == 0
        job.tell("worker", 3)
        eventually(lambda: not job.running())
        assert {type(each.error) for each in job.all} == {EtcdFullError}
        assert not etcd.keys("/nodes/")


def test_a_spare_that_is_left_alone_says_that_etcd_is_full(own_run):
    members = [own_run.node(SEATS) for _ in range(SEATS)]
    own_run.rendezvous(*members)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(own_run.node(SEATS, join_timeout=4).next_rendezvous)
        eventually(members[0].has_spare)
        fill(own_run.etcd)
        for node in members:
            node.leave("etcd is full")
        assert isinstance(waiting.exception(), EtcdFullError)


@slow
def test_a_launcher_says_that_etcd_is_full(job, own_run):
    fill(own_run.etcd)
    assert_exits(1, node := job.start("a", *job.rendezvous("etcd-v3", etcd=own_run.etcd), IDLE))
    said = node.outcome().stderr
    assert " is full. " in said.splitlines()[-1] and "Could not reach" not in said


def test_rounds_that_write_many_times_the_quota_do_not_fill_etcd(own_run):
    node = own_run.node(1)
    for _ in range(60):
        node.next_rendezvous().store.set("ballast", bytes(100_000))
        eventually(lambda: not any(each.name == "etcd-compact" for each in threading.enumerate()))
    assert node.generation == 60


@pytest.mark.parametrize(
    ("key", "options", "is_kept"),
    [
        ("/torch_npu/another/job", {}, False),
        ("/torch_npu/another/job", {"compact": "false"}, True),
        ("/registry/pods/a", {}, True),
        ("/torch_npu2", {}, True),
    ],
)
def test_old_revisions_are_dropped_only_from_an_etcd_that_is_ours(own_run, key, options, is_kept):
    own_run.etcd.put(key, b"old")
    node = own_run.node(1, **options)
    for _ in range(2):
        node.next_rendezvous()
        eventually(lambda: not any(each.name == "etcd-compact" for each in threading.enumerate()))
    with contextlib.nullcontext() if is_kept else pytest.raises(AssertionError, match="compacted"):
        own_run.etcd.post("kv/range", {"key": "AA==", "revision": 2})
