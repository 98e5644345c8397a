import os
import re
import signal

import pytest
from programs import free_port, quiet_period
from scrapes import fetch, promtool, series

from launcher.etcd.server import Relay
from launcher.jobs import HCCL, IDLE, assert_exits, generation_of, letters, pid_on, values
from torch_npu_launcher.rendezvous._consensus import ANSWER_SECONDS

pytestmark = pytest.mark.slow

long = pytest.mark.long


@pytest.fixture
def rendezvous(job, etcd):
    return lambda backend, index=0: job.rendezvous(backend, index, etcd)


@pytest.mark.parametrize(
    "backend", ["static", pytest.param("c10d", marks=long), pytest.param("etcd-v3", marks=long)]
)
def test_all_workers_share_one_fresh_generation_after_a_failure_and_a_new_launcher(
    job, rendezvous, backend
):
    options = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", HCCL, "exit"]
    ours, theirs = free_port(), free_port()
    ports = {"TORCH_NPU_LAUNCHER_METRICS_PORT": ours, "TORCH_NPU_METRICS_PORT": theirs}
    cold = {"TORCH_NPU_WARM_START": 0}  # Interpreters that stand by in vain cost time here.
    a = job.start("a", *rendezvous(backend, 0), *options, **ports, **cold)
    b = job.start("b", *rendezvous(backend, 1), *options, **cold)
    first = job.working(4)
    job.touch("go")
    second = job.working(4, after=generation_of(first))
    b.process.terminate()
    assert_exits(128 + signal.SIGTERM, b)
    c = job.start("c", *rendezvous(backend, 1), *options, **cold)
    third = job.working(4, after=generation_of(second))

    for notes, restarts in ((first, "0"), (second, "1"), (third, "1")):
        assert [(note["sum"], note["visits"]) for note in notes] == [(10, 1)] * 4
        assert values(notes, "TORCHELASTIC_RESTART_COUNT") == [restarts] * 4
        assert values(notes, "TORCHELASTIC_RUN_ID") == values(first, "TORCHELASTIC_RUN_ID")
    for node in (a, b):
        assert node.outcome().stderr.count("Root cause: dead: culprit rank 3") == 1, job
    page = fetch(ours)
    restarts = series(page, "launcher_restarts_total", "cause")
    assert {cause: n for cause, n in restarts.items() if n} == {"dead": 1, "membership": 1}
    culprit = first[3]["env"]["TORCH_NPU_NODE_ID"]
    assert series(page, "launcher_blames_total", "node") == {culprit: 1}
    lost = series(page, "launcher_lost_seconds_total")
    assert lost[()] > 0 and series(fetch(ours), "launcher_lost_seconds_total") == lost
    assert len(series(fetch(theirs), "rank_up", "rank")) == 2
    job.touch("finish")
    assert_exits(0, a, c)
    promtool("check", "metrics", page=page)


def test_a_node_blamed_three_times_gives_way_to_a_spare_and_spares_exit_at_the_end(job, rendezvous):
    options = [*rendezvous("etcd-v3"), "--nnodes=2", "--max-restarts=3", IDLE]
    a, b = job.start("a", *options), job.start("b", *options)
    notes = job.working(2)
    c = job.start("c", *options)
    job.until_said(c, "spare")
    for _ in range(3):
        assert letters(notes) == "ab"
        os.kill(pid_on(notes, "b"), signal.SIGKILL)
        notes = job.working(2, after=generation_of(notes))
    assert letters(notes) == "ac"
    assert_exits(1, b)
    assert f"node {job.name('b')} is excluded" in b.outcome().stderr

    spare = job.start("d", *options)
    job.until_said(spare, "spare")
    job.touch("finish")
    assert_exits(0, a, c, spare)


@pytest.mark.parametrize("backend", ["etcd-v3", pytest.param("c10d", marks=long)])
def test_nodes_join_and_leave_without_using_a_restart(job, rendezvous, backend):
    options = ["--nnodes=1:2", "--max-restarts=0", IDLE]
    a = job.start("a", *rendezvous(backend, 0), *options)
    job.working(1)
    b = job.start("b", *rendezvous(backend, 1), "--nproc-per-node=2", *options)
    grown = job.working(3)
    assert (letters(grown), values(grown, "RANK")) == ("abb", ["0", "1", "2"])
    assert letters(job.notes("terminated", 0)) == "a"
    b.process.terminate()
    assert_exits(128 + signal.SIGTERM, b)
    assert letters(job.working(1, after=generation_of(grown))) == "a"
    job.touch("finish")
    assert_exits(0, a)
    assert "blame" not in a.outcome().stderr


@long
@pytest.mark.parametrize(("backend", "victim"), [("static", 0), ("c10d", 1), ("etcd-v3", 0)])
def test_a_launcher_that_is_killed_is_blamed_and_replaced(job, rendezvous, backend, victim):
    options = ["--nnodes=2", "--max-restarts=1", IDLE]
    nodes = [job.start("ab"[index], *rendezvous(backend, index), *options) for index in range(2)]
    first = job.working(2)
    nodes[victim].process.kill()
    nodes[victim].wait()
    job.until(lambda: not os.path.exists(f"/proc/{pid_on(first, 'ba'[victim])}"))
    new = job.start("c", *rendezvous(backend, victim), *options)
    assert letters(job.working(2, after=0)) == "ba"[victim] + "c"
    job.touch("finish")
    assert_exits(0, nodes[1 - victim], new)
    said = f"restart 1 of 1; blame 1 of 3 for node {job.name('ab'[victim])}"
    assert said in nodes[1 - victim].outcome().stderr


@long
@pytest.mark.parametrize("backend", ["static", "c10d", "etcd-v3"])
def test_a_node_that_has_succeeded_waits_and_shares_a_later_failure(job, rendezvous, backend):
    nodes = [job.start("ab"[at], *rendezvous(backend, at), "--nnodes=2", IDLE) for at in range(2)]
    notes = job.working(2)
    os.kill(pid_on(notes, "a"), signal.SIGUSR1)
    job.until(lambda: not os.path.exists(f"/proc/{pid_on(notes, 'a')}"))
    os.kill(pid_on(notes, "b"), signal.SIGKILL)
    assert_exits(1, *nodes)
    for node in nodes:
        last = node.outcome().stderr.splitlines()[-1]
        assert "killed by SIGKILL" in last and "no restarts are left" in last


@long
def test_a_node_that_is_cut_off_from_etcd_kills_its_workers_and_comes_back(job, etcd):
    options = ["--nnodes=2", "--max-restarts=1", IDLE]
    with Relay(etcd.ports[0]) as relay:
        a = job.start("a", *job.rendezvous("etcd-v3", etcd=etcd), *options)
        b = job.start("b", *job.rendezvous("etcd-v3", etcd=relay), *options)
        first = job.working(2)
        relay.go_silent()
        job.until_said(b, "cut off")
        assert not os.path.exists(f"/proc/{pid_on(first, 'b')}")
        relay.restore()
        assert letters(job.working(2, after=0)) == "ab"
        job.touch("finish")
        assert_exits(0, a, b)


@long
def test_a_failure_during_an_outage_of_etcd_costs_no_other_node_its_place(job, etcd):
    with Relay(etcd.ports[0]) as relay:
        options = [*job.rendezvous("etcd-v3", etcd=relay), "--rdzv-conf=ttl=120"]
        a, b = (job.start(each, *options, "--nnodes=2", "--max-restarts=1", IDLE) for each in "ab")
        first = job.working(2)
        relay.cut()
        os.kill(pid_on(first, "b"), signal.SIGKILL)
        # Longer than any wait that takes no account of the lease.
        quiet_period(4 * ANSWER_SECONDS)
        relay.restore()
        assert letters(job.working(2, after=0)) == "ab"
        job.touch("finish")
        assert_exits(0, a, b)
    for said in (a.outcome().stderr, b.outcome().stderr):
        assert "Root cause: exit" in said and "cut off" not in said, job
        assert re.findall(r"blame 1 of 3 for node (\S+)", said) == [job.name("b")]


def test_a_node_with_too_few_devices_fails_the_preflight(job):
    node = job.start("a", "--nproc-per-node=3", "--preflight", IDLE, TORCH_NPU_HOST_DEVICES=2)
    assert_exits(1, node)
    assert "devices for only 2 of its 3 workers" in node.outcome().stderr


@long
def test_a_run_that_cannot_change_ends_when_a_node_goes_during_the_preflight(job):
    options = ["--nnodes=2", "--preflight", IDLE]
    a, b = (
        job.start("ab"[at], *job.rendezvous("static", at), *options, TORCH_NPU_PREFLIGHT_SEC=600)
        for at in range(2)
    )
    job.until_said(b, "preflight: testing")
    b.process.terminate()
    assert_exits(1, a)
    assert "a node has gone" in a.outcome().stderr


@long
def test_waiting_for_other_nodes_ends_at_the_limit_or_on_a_signal(job):
    a = job.start("a", *job.rendezvous("static"), "--nnodes=3", "--rdzv-conf=timeout=1", IDLE)
    assert_exits(1, a)
    assert "waited 1 s for the nodes with --node-rank [1, 2]" in a.outcome().stderr
    b = job.start("b", *job.rendezvous("static", 1), "--nnodes=2", IDLE)
    job.until_said(b, "waiting")
    b.process.send_signal(signal.SIGINT)
    assert_exits(128 + signal.SIGINT, b)


@long
def test_a_node_that_fails_the_preflight_leaves_and_a_spare_takes_its_place(job, rendezvous):
    options = [*rendezvous("etcd-v3"), "--nnodes=2", "--preflight", IDLE]
    a = job.start("a", *options)
    b = job.start("b", *options, TORCH_NPU_FAULTS="bitflip:device=0")
    job.until_said(b, "preflight: testing")
    c = job.start("c", *options)
    assert letters(job.working(2)) == letters(job.notes("working")) == "ac"
    job.touch("finish")
    assert_exits(1, b)
    assert_exits(0, a, c)
    reason = b.outcome().stderr.splitlines()[-1].partition("error: ")[2]
    assert (
        reason.startswith(f"node {job.name('b')} has failed the preflight") and "device 0" in reason
    )
    assert reason in a.outcome().stderr
    assert a.outcome().stderr.count("testing the devices") == 1


@long
def test_pairing_names_the_node_whose_network_is_bad_on_every_node(job):
    nodes = [
        job.start(
            "abc"[at], *job.rendezvous("static", at), "--nnodes=3", "--preflight", IDLE, **env
        )
        for at, env in enumerate([{}, {"HCCL_SOCKET_IFNAME": "unplugged"}, {}])
    ]
    for node in nodes:
        outcome = node.wait(900)
        assert outcome.status == 1 and outcome.stderr.count("has failed the preflight") == 1, job
        assert f"node {job.name('b')} has failed the preflight: its link to" in outcome.stderr
    assert not job.notes("working")


@long
def test_the_preflight_runs_again_only_after_a_hardware_incident(job):
    job.touch("go")
    job.touch("finish")
    options = ["--nproc-per-node=2", "--max-restarts=2", "--preflight", HCCL, "exit", "nan"]
    outcome = job.start("a", *options, TORCH_HCCL_NAN_CHECK=1).wait()
    story = re.findall(r"torch_npu_run: (?:preflight|.* Root cause): (\w+)", outcome.stderr)
    assert story == ["testing", "passed", "dead", "nonfinite", "testing", "passed"], outcome
    assert outcome.status == 0
