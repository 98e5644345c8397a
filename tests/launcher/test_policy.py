import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from programs import CHECKOUT

from torch_npu_launcher.agent._incidents import IncidentReader
from torch_npu_launcher.agent._local_agent import LocalAgent
from torch_npu_launcher.preflight import _pairing
from torch_npu_launcher.preflight._pairing import Link
from torch_npu_launcher.state._codec import MalformedError, decode, encode
from torch_npu_launcher.state._policy import (
    Decision,
    JoinRequest,
    Limits,
    Node,
    NodeReport,
    RoundPlan,
    RunState,
    Verdict,
    close_round,
    open_round,
    start_work,
)

NODES = [Node("a", 1, "default", 2), Node("b", 2, "default", 3), Node("c", 3, "default", 1)]
FRESH = RunState("run")
PLENTY = Limits(100)
DONE, BYSTANDER = NodeReport("succeeded"), NodeReport("interrupted")


def close(*reports, state=FRESH, limits=PLENTY):
    return close_round(RoundPlan(NODES, state), reports, limits)


def told(kind, *ranks, is_first=True):
    return NodeReport("failed", is_first, "a victim", Verdict(kind, list(ranks), f"{kind}: text"))


def test_a_run_succeeds_only_if_every_node_does():
    assert close(DONE, DONE, DONE).action == "succeed"
    for other in (BYSTANDER, None, NodeReport("left"), NodeReport("failed", True, "status 1")):
        assert close(DONE, other, DONE).action == "restart"


@pytest.mark.parametrize(("rank", "node"), [(0, "a"), (1, "a"), (2, "b"), (4, "b"), (5, "c")])
def test_the_verdict_is_the_root_cause_and_not_the_first_victim(rank, node):
    decision = close(
        NodeReport("failed", True, "victim"), BYSTANDER, told("frozen", rank, is_first=False)
    )
    assert (decision.cause, decision.root_cause) == ("frozen", "frozen: text")
    assert decision.state.blames == {node: 1}


def test_without_a_verdict_a_lost_node_is_blamed_before_the_first_exit():
    first, second = NodeReport("failed", True, "first"), NodeReport("failed", False, "second")
    assert close(second, first, BYSTANDER).root_cause == "exit: first"
    assert close(second, first, BYSTANDER).state.blames == {"b": 1}
    assert close(second, first, None).state.blames == {"c": 1}


def test_only_a_node_that_is_both_named_and_silent_is_fenced():
    decision = close(told("dead", 2, 3, 4), None, None)
    assert (decision.culprit_ranks, decision.fenced) == ([2, 3, 4], [1])
    assert close(told("dead", 2, 3, 4), BYSTANDER, None).fenced == []
    assert close(BYSTANDER, None, BYSTANDER).fenced == []
    assert RoundPlan(NODES, FRESH).nodes_within([0, 2, 3, 4, 5]) == [1, 2]


@pytest.mark.parametrize("verdict", [("dead", 2), ("unreachable", 2, 3), ("mismatch", 2, 3, 4)])
def test_a_silent_node_whose_workers_may_be_at_work_is_not_fenced(verdict):
    assert close(told(*verdict), None, BYSTANDER).fenced == []


@pytest.mark.parametrize(("launched", "culprits"), [(4, [2]), (5, [])])
def test_the_ranks_of_a_shrunk_job_are_not_the_launchers(launched, culprits, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_INCIDENT_DIR", str(tmp_path))
    reader = IncidentReader("sample", launched)
    shutil.copy(CHECKOUT / "tests/samples/incident-sample-1-node0.json", tmp_path)
    assert reader.fatal().culprit_ranks == culprits


@pytest.mark.parametrize("lacking", [None, "restart", "memory", "spare", "silence"])
def test_a_warning_gives_up_only_a_silent_node_that_is_cheap_to_replace(lacking):
    agent = SimpleNamespace(
        _remaining_restarts=int(lacking != "restart"),
        _keeper=SimpleNamespace(users=set() if lacking == "memory" else {1}),
        _rdzv=SimpleNamespace(has_spare=lambda: lacking != "spare"),
    )
    consensus = SimpleNamespace(is_silent=lambda node: lacking != "silence")
    warning = Verdict("unreachable", [5], "")
    incidents = SimpleNamespace(fatal=lambda: None, unreachable=warning)
    lost = LocalAgent._lost_node(agent, consensus, RoundPlan(NODES, FRESH), incidents)
    assert lost == (None if lacking else warning)


def test_a_verdict_without_a_culprit_in_the_job_blames_nobody():
    assert close(told("hung"), BYSTANDER, BYSTANDER).state.blames == {}
    assert close(told("dead", 99), BYSTANDER, BYSTANDER).state.blames == {}


def test_the_third_blame_excludes_unless_the_node_is_alone_for_ever():
    for limits, expected in ((PLENTY, [False, False, True]), (Limits(9, False), [False] * 3)):
        state, excluded = FRESH, []
        for kind in ("dead", "frozen", "stalled"):
            state = close(told(kind, 2, 3), DONE, DONE, state=state, limits=limits).state
            excluded.append(state.excludes("b"))
        assert excluded == expected
        assert not state.excludes("a")


@pytest.mark.parametrize(
    "reports",
    [
        (told("dead", 2, is_first=False), NodeReport("left", True), BYSTANDER),
        (told("dead", 2), NodeReport("left"), BYSTANDER),  # The signal reached the workers first.
        (NodeReport("failed", False, "reset by peer"), NodeReport("left", True), BYSTANDER),
        (NodeReport("interrupted", True), BYSTANDER, BYSTANDER),  # A node has come.
        (NodeReport("interrupted", True, "", Verdict("device_error", [0], "survived")), DONE, DONE),
    ],
)
def test_leaving_and_joining_cost_no_blame_and_no_restart(reports):
    decision = close(*reports, limits=Limits(0))
    assert (decision.action, decision.state.failures) == ("restart", 0)
    assert (decision.state.blames, decision.state.restarts) == ({}, {"membership": 1})


def test_leaving_hides_no_failure_elsewhere_and_ends_a_run_that_cannot_change():
    assert close(told("dead", 5), NodeReport("left"), BYSTANDER).state.blames == {"c": 1}
    assert (
        close(DONE, NodeReport("left", True), DONE, limits=Limits(0, True, False)).action == "stop"
    )


@pytest.mark.parametrize(("kind", "other"), [("mismatch", "deadlock"), ("deadlock", "mismatch")])
def test_a_bug_that_repeats_stops_the_run(kind, other):
    state = FRESH
    for each in (kind, other, "dead"):
        decision = close(told(each, 0), BYSTANDER, BYSTANDER, state=state)
        assert decision.action == "restart"
        state = decision.state
    assert state.blames == {"a": 1}
    decision = close(told(kind, 3), BYSTANDER, BYSTANDER, state=state)
    assert (decision.action, decision.state.failures) == ("stop", 3)
    assert "bug in the program" in decision.consequence


def test_restarts_run_out():
    reports = told("dead", 0), BYSTANDER, BYSTANDER
    once = close(*reports, limits=Limits(1))
    assert once.action == "restart"
    assert close(*reports, state=once.state, limits=Limits(1)).action == "stop"


def test_a_hardware_incident_calls_for_a_new_preflight_even_where_it_was_missed():
    checked = msgspec.structs.replace(NODES[0], is_checked=True)
    for kind, is_checked in (("dead", True), ("mismatch", True), ("device_error", False)):
        state = close(told(kind, 5), BYSTANDER, BYSTANDER).state
        plan = open_round([JoinRequest(checked, FRESH), JoinRequest(NODES[1], state)], PLENTY)
        assert plan.nodes[0].is_checked == is_checked


def test_a_newcomer_adopts_the_history_and_namesakes_are_told_apart():
    old = RunState("run", revision=7, generation=3, failures=2, blames={"b": 2})
    twin = msgspec.structs.replace(NODES[0], pid=9)
    plan = open_round([JoinRequest(NODES[0], RunState("new"), 80), JoinRequest(twin, old)], PLENTY)
    assert plan.state == replace(old, revision=8, generation=4)
    assert ([node.name for node in plan.nodes], plan.store_port) == (["a/1", "a/9"], 80)
    assert open_round([None, JoinRequest(twin, old)], PLENTY) == RoundPlan([], old)


def reopen(before, after, limits=PLENTY, **changes):
    """Launchers such as "a1", the first of node a, start workers and make no decision on them."""

    def requests(launchers, state):
        return [
            JoinRequest(Node(each[0], 1, "", 1, launcher=each), state) for each in launchers.split()
        ]

    state = start_work(open_round(requests(before, FRESH), limits)).state
    *first, last = requests(after, state)
    return open_round([*first, replace(last, state=replace(state, **changes))], limits)


@pytest.mark.parametrize(
    ("before", "after", "failures", "blames"),
    [
        ("a1", "b1", 1, {"a": 1}),
        ("a1", "a2", 1, {"a": 1}),
        ("a1 b1", "a2 b1", 1, {"a": 1}),
        ("a1 b1", "a2 b2", 1, {}),
        ("a1 b1", "a1 b1", 0, {}),  # Only the rendezvous was away.
    ],
)
def test_a_generation_without_a_decision_is_counted_once(before, after, failures, blames):
    state = reopen(before, after).state
    assert (state.generation, state.failures, state.blames) == (1, failures, blames)
    assert open_round([JoinRequest(NODES[2], state)], PLENTY).state.failures == failures


def test_such_a_generation_can_end_the_run_unless_a_launcher_left_in_good_order():
    assert reopen("a1", "b1", Limits(0)).overdue.action == "stop"
    assert reopen("a1 b1", "a2 b2", Limits(0), working={}).overdue is None


def test_messages_come_back_as_they_were_or_are_refused():
    report = told("dead", 1)
    for message in (report, DONE, close(report, DONE, None), RoundPlan(NODES, FRESH)):
        assert decode(type(message), encode(message)) == message
    good = encode(report)
    for text in (b"\x80\x04", "[]", "{}", "[" * 10**5, good.replace("[1]", '["1"]'), good[:-1]):
        with pytest.raises(MalformedError, match="a NodeReport in the store"):
            decode(NodeReport, text)
    with pytest.raises(MalformedError, match="missing required field `action`"):
        decode(Decision, good)


def test_a_name_that_is_not_utf_8_comes_back_too():
    state = RunState("run-\udcff", blames={"node-\udcff": 1})
    assert decode(RunState, encode(state)) == state


def pair_up(size, test, suspects=()):
    links, rounds = [], 0
    while pairs := _pairing.next_pairs(size, links):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        links += [Link(list(pair), *test(pair)) for pair in pairs]
        rounds += 1
        assert rounds <= 3 * size
    return *_pairing.judge([str(node) for node in range(size)], links, suspects), rounds, links


@pytest.mark.parametrize("size", [2, 3, 8, 9, 128])
def test_healthy_nodes_are_all_tested_in_one_round_or_two(size):
    faulty, _, rounds, links = pair_up(size, lambda pair: (1e9, ""))
    assert (faulty, rounds) == ({}, 1 + size % 2)
    assert {node for link in links for node in link.nodes} == set(range(size))


def test_pairing_finds_exactly_the_bad_nodes():
    rng = random.Random(0)
    for _ in range(300):
        size = rng.randint(3, 24)
        bad = set(rng.sample(range(size), rng.randint(1, max(1, size // 4))))
        faulty, suspects, *_ = pair_up(
            size, lambda pair, bad=bad: (1e9, "fails" * bool(bad & {*pair}))
        )
        assert (set(faulty), suspects) == (bad, []), size


@pytest.mark.parametrize("size", [4, 5, 7, 16])
def test_pairing_finds_a_slow_node(size):
    for slow in range(size):
        faulty, *_ = pair_up(size, lambda pair, slow=slow: (1e8 if slow in pair else 1e9, ""))
        assert list(faulty) == [slow] and "is slow" in faulty[slow]


def test_one_failed_test_condemns_nobody():
    for size in (2, 3, 4):
        problems = iter(["fails"])
        assert pair_up(size, lambda pair, problems=problems: (1e9, next(problems, "")))[0] == {}


def test_of_two_nodes_one_goes_and_next_time_the_other():
    faulty, suspects, *_ = pair_up(2, lambda pair: (0, "fails"))
    assert (list(faulty), suspects) == ([1], ["0"])
    assert list(pair_up(2, lambda pair: (0, "fails"), suspects)[0]) == [0]
