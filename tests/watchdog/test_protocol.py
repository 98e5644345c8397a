"""Monitors with made-up ranks, which talk over real sockets."""

import contextlib
import hmac
import selectors
import socket
import sys

import pytest
from programs import CHECKOUT

from torch_npu_watchdog.monitor import connection, digests, messages, tree
from torch_npu_watchdog.monitor.connection import Connection
from torch_npu_watchdog.monitor.messages import Digest

sys.path.append(str(CHECKOUT))
from benchmarks.watchdog.simulation import Simulation, make_nodes

KEY = hmac.digest(b"key", b"simulated salt", "sha256")


@pytest.fixture
def start(monkeypatch):
    """With three children to a node, so that a few make a deep tree."""
    monkeypatch.setattr(tree, "FAN_IN", 3)
    with contextlib.ExitStack() as stack:

        def start(count):
            nodes, reserved = make_nodes(count)
            for each in reserved:
                stack.enter_context(each)
            job = stack.enter_context(contextlib.closing(Simulation(nodes, range(count))))
            job.port = nodes[0].port
            assert job.run(60, lambda: all(n.monitor.is_connected for n in job.nodes.values()))
            return job

        yield start


def plant(job, fault, culprit):
    for node in job.nodes.values():
        node.states = node.states_after(fault, culprit)


def verdicts(job):
    assert job.run(60, lambda: all(node.monitor.verdict for node in job.nodes.values()))
    told = [node.monitor.verdict for node in job.nodes.values()]
    return {(each.kind, tuple(each.culprit_ranks), each.time) for each in told}


@pytest.mark.parametrize("fault", ["dead", "mismatch"])
@pytest.mark.parametrize("lost", [[], [0], [0, 1, 2]], ids=["whole", "no root", "no top"])
def test_all_nodes_get_one_verdict(start, fault, lost):
    job = start(16)
    assert max(len(node.monitor.tree.children) for node in job.nodes.values()) == 3
    for number in lost:
        job.kill(number)
    plant(job, fault, 123)
    ((kind, culprits, _),) = verdicts(job)
    assert (kind, culprits) == (fault, (123,))


def test_nodes_that_have_left_are_known_to_have_exited(start):
    job = start(6)
    for number in 4, 0:  # A leaf, and then the root that knows of it.
        node = job.nodes[number]
        for state in node.states:
            state.state, state.ending = "exited", "finished"
        assert job.run(60, node.monitor.depart)
        job.kill(number)
    for node in job.nodes.values():
        for state in node.states:
            queue = state.groups[0].queues[0]
            queue.enqueued, queue.waited = queue.enqueued + 1, 1
    ((kind, culprits, _),) = verdicts(job)
    assert (kind, culprits) == ("dead", (*range(8), *range(32, 40)))


def test_a_digest_is_bounded_and_every_channel_gets_its_turn():
    signatures = {f"group{number}": dict.fromkeys(range(99), 1) for number in range(200)}
    samples = [digests.sample(signatures, epoch) for epoch in range(150)]
    assert {len(each) for each in samples} == {16} and set().union(*samples) == set(signatures)
    assert len(messages.encode(Digest(1, 1, 0, True, samples[0]))) < 2000
    # A node that has only some of them sends each that the root would choose.
    some = dict(list(signatures.items())[::3])
    assert samples[0].keys() & some.keys() <= digests.sample(some, 0).keys()


def is_refused(job, key, *frames, raw=b""):
    """Whether the root closes the connection, with no answer."""
    heard = []
    with selectors.DefaultSelector() as selector:
        sock = socket.create_connection(("127.0.0.1", job.port))
        link = Connection(selector, sock, key, True, lambda _, m: heard.append(m), lambda: None)
        link._outgoing += raw
        for frame in frames:
            link.send(frame)

        def is_over():
            for ready, events in selector.select(0):
                ready.data(events)
            return heard or not link.is_open

        assert job.run(60, is_over)
        link.close()
    return not heard


def test_strangers_and_bad_messages_are_refused(start, monkeypatch):
    job, hello = start(2), messages.encode(Digest(1, 0, 0, False, {}))
    monkeypatch.setattr(tree, "_HANDSHAKE_SECONDS", 3600)  # So none is refused for taking long.
    assert not is_refused(job, KEY, hello)
    assert is_refused(job, b"another key", hello)
    assert is_refused(job, KEY, raw=b"\xff" * 20)  # Gigabytes, by its length.
    assert is_refused(job, KEY, b"\xc1 no message")
    assert is_refused(job, KEY, messages.encode(Digest(0, 0, 0, False, {})))
    assert is_refused(job, KEY, messages.encode(messages.Release([0, 1, 8])))
    monkeypatch.setattr(connection, "LARGEST_MESSAGE", 2000)
    assert is_refused(job, KEY, messages.encode(Digest(1, 0, 0, False, {"x" * 2000: {}})))
    monkeypatch.undo()
    plant(job, "dead", 9)
    assert [each[:2] for each in verdicts(job)] == [("dead", (9,))]


def test_silent_strangers_are_dropped_and_use_up_nothing(start):
    job = start(2)
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", job.port
        strangers = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]

        def is_closed(sock):
            with contextlib.suppress(BlockingIOError):
                return sock.recv(99, socket.MSG_DONTWAIT) == b""

        assert job.run(60, lambda: all(map(is_closed, strangers)))
    assert len(job.nodes[0].monitor.tree.children) == 1
