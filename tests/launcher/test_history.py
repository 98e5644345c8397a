"""Restart counts, blames and outcomes, where no launcher lives to pass them on."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest
import torch.distributed as dist
from programs import CHECKOUT, eventually

from launcher.jobs import IDLE, assert_exits, generation_of, letters, pid_on, values
from torch_npu.distributed import ParallelStore
from torch_npu_launcher.state import _history
from torch_npu_launcher.state._codec import MalformedError
from torch_npu_launcher.state._policy import RunState

STATE = RunState("run", revision=5, generation=1, failures=1, blames={"a": 1}, working={"1": "a"})
COLD = {"TORCH_NPU_WARM_START": 0}


def restarts(notes):
    (count,) = set(values(notes, "TORCHELASTIC_RESTART_COUNT"))
    return int(count)


def kill_launcher(node, job, etcd):
    """Its lease is revoked, so that the test need not wait for it."""
    node.process.kill()
    node.wait()
    for key in etcd.keys(f"/{job.id}/"):
        if "/state/nodes/" in key:
            etcd.post("lease/revoke", {"ID": int(key.split("/")[-1], 16)})


def test_the_history_lasts_until_the_run_finishes(run):
    def next_node():
        run.rendezvous(node := run.node(1))
        return node

    _history.save((first := next_node()).run_store, STATE)
    first.leave("preempted")
    second = next_node()
    assert _history.load(second.run_store) == STATE
    second.finish(False, "no restarts are left")
    assert _history.load(next_node().run_store) is None


@pytest.mark.long
def test_the_keys_of_a_run_without_nodes_last_for_run_ttl(run):
    run.rendezvous(node := run.node(1, ttl=1, run_ttl=20))
    _history.save(node.run_store, STATE)
    eventually(lambda: node.lease_remaining() > 6)
    node.leave("preempted")
    left_at = time.monotonic()
    eventually(lambda: not run.etcd.keys(run.id))
    assert time.monotonic() - left_at > 12  # A node's lease has 7 s.


def test_the_sample_of_format_1_opens():
    store = dist.HashStore()
    store.set("launcher/history", (CHECKOUT / "tests/samples/launcher-history-v1.json").read_text())
    assert _history.load(store) == STATE


def test_no_state_replaces_a_newer_one():
    store, left = dist.HashStore(), replace(STATE, working={})
    decided = replace(left, revision=6, failures=2)
    for saved, kept in [(STATE, STATE), (left, left), (STATE, left), (decided, decided)]:
        _history.save(store, saved)
        assert _history.load(store) == kept
    _history.save(store, left)
    assert _history.load(store) == decided


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format=2), "format 2"),
        (lambda record: record["state"].update(failures=-1), "out of range"),
        (lambda record: record["state"].update(blames={"a": "1"}), "Expected `int`"),
        (lambda record: record["state"].pop("working"), "lacks working"),
    ],
)
def test_a_history_that_is_not_ours_is_refused(change, message):
    _history.save(store := dist.HashStore(), STATE)
    change(record := json.loads(store.get("launcher/history")))
    store.set("launcher/history", json.dumps(record))
    with pytest.raises(MalformedError, match=message):
        _history.load(store)


def test_a_launcher_that_replaces_the_only_one_counts_its_loss_too(job, etcd):
    options = [*job.rendezvous("etcd-v3", etcd=etcd), "--max-restarts=2", IDLE]
    a = job.start("a", *options, **COLD)
    os.kill(pid_on(job.working(1), "a"), signal.SIGKILL)
    job.working(1, after=0)
    kill_launcher(a, job, etcd)
    b = job.start("b", *options, **COLD)
    notes = job.working(1, after=1)
    assert (letters(notes), generation_of(notes), restarts(notes)) == ("b", 2, 2)
    assert f"restart 2 of 2; blame 2 of 3 for node {job.name('a')}" in b.outcome().stderr
    os.kill(pid_on(notes, "b"), signal.SIGKILL)
    assert_exits(1, b)
    assert "no restarts are left" in b.outcome().stderr


@pytest.mark.long
def test_a_run_that_a_scheduler_starts_again_and_again_shuns_a_bad_node_and_ends(job, etcd):
    options = [*job.rendezvous("etcd-v3", etcd=etcd), "--max-restarts=3", IDLE]

    def start(letter, expected_restarts):
        before = len(job.notes("working"))
        node = job.start(letter, *options, **COLD)
        assert restarts(job.until(lambda: job.notes("working")[before:])) == expected_restarts
        return node

    for count in range(3):
        kill_launcher(start("a", count), job, etcd)
    assert_exits(1, refused := job.start("a", *options))
    assert f"node {job.name('a')} is excluded" in refused.outcome().stderr

    (preempted := start("b", 3)).process.terminate()
    assert_exits(128 + signal.SIGTERM, preempted)
    kill_launcher(start("b", 3), job, etcd)
    assert_exits(1, last := job.start("b", *options))
    assert "no restarts are left" in last.outcome().stderr

    job.touch("finish")
    assert_exits(0, start("a", 0))


@pytest.mark.long
def test_a_command_that_cannot_start_costs_the_next_launcher_nothing(job, etcd):
    options = job.rendezvous("etcd-v3", etcd=etcd)
    assert_exits(1, job.start("a", *options, "--no-python", job.folder / "mistyped"))
    job.touch("finish")
    assert_exits(0, job.start("a", *options, IDLE))


@pytest.mark.long
@pytest.mark.parametrize("secret", [None, "ours"])
def test_c10d_keeps_the_history_and_the_outcome_while_its_store_lives(job, secret):
    server = ParallelStore(port=job.port, is_server=True)
    options = [*job.rendezvous("c10d", 1), "--max-restarts=1", IDLE]

    def start(letter):
        return job.start(letter, *options, TORCH_NPU_JOB_SECRET=secret, **COLD)

    def is_listed(node):
        return f'"pid": {node.process.pid},'.encode() in server.get(f"{job.id}/launcher/state")

    a = start("a")
    job.working(1)
    a.process.kill()
    b = start("b")
    notes = job.working(1, after=0)
    assert restarts(notes) == 1
    spare = start("c")
    job.until(lambda: is_listed(spare))
    os.kill(pid_on(notes, "b"), signal.SIGKILL)
    assert_exits(1, b, spare)
    assert "no restarts are left" in spare.outcome().stderr
    assert_exits(1, late := start("d"))
    assert "this --rdzv-id is used up" in late.outcome().stderr


@pytest.mark.long
def test_a_c10d_spare_that_has_missed_its_heartbeats_stays_a_spare(job):
    server = ParallelStore(port=job.port, is_server=True)
    options = [*job.rendezvous("c10d", 1), "--rdzv-conf=keep_alive_interval=2,join_timeout=3", IDLE]

    def is_listed():
        return f'"pid": {spare.process.pid},'.encode() in server.get(f"{job.id}/launcher/state")

    member = job.start("a", *options)
    job.working(1)
    spare = job.start("b", *options)
    job.until(is_listed)
    spare.process.send_signal(signal.SIGSTOP)
    job.until(lambda: not is_listed())
    spare.process.send_signal(signal.SIGCONT)
    job.until(lambda: is_listed() or spare.process.poll() is not None)
    job.touch("finish")
    assert_exits(0, member, spare)
