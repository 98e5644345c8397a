"""The port at which a `MemoryCheckpoint` takes copies."""

import contextlib
import os
import socket

import pytest
import torch

from torch_npu.distributed._checkpoint import copies
from torch_npu.distributed._checkpoint.slots import Header, Slots, Version
from torch_npu.distributed._checkpoint.snapshot import Snapshot


@pytest.fixture
def ends():
    with contextlib.ExitStack() as stack:
        made = []
        for _ in range(2):
            slots = Slots(lambda index: os.memfd_create("slot"))
            stack.callback(slots.close)
            made.append(stack.enter_context(contextlib.closing(copies.Copies(slots, "127.0.0.1"))))
        yield made


def send(sender, to):
    snapshot = Snapshot({"weights": torch.ones(4)})
    header = Header(1, 1, 0, 2, snapshot.size)
    snapshot.write(slot := sender._slots.claim(header, None), header)
    sender.send(slot, to, None)
    assert sender.unfinished(120) == []


def has_copy(end):
    return end._slots.find(Version(1, 1), 0) is not None


def test_idle_strangers_keep_no_copy_from_coming_or_going(ends):
    first, second = ends
    with contextlib.ExitStack() as stack:
        for end in ends:
            for _ in range(2 * copies._MOST_STRANGERS):
                stack.enter_context(socket.create_connection(end.receiver[:2], timeout=120))
        send(first, second.receiver)
        assert has_copy(second) and len(second._strangers) <= copies._MOST_STRANGERS


def test_nothing_is_sent_to_a_listener_without_the_key(ends):
    first, second = ends
    with pytest.raises(OSError, match="no rank of this job"):
        send(first, second.receiver._replace(token=b"of the last owner of the port"))
    assert not has_copy(second)


def test_the_key_depends_on_the_jobs_secret(ends, monkeypatch):
    before = copies._sign(ends[0].receiver, b"message")
    monkeypatch.setenv("TORCH_NPU_JOB_SECRET", "another")
    assert copies._sign(ends[0].receiver, b"message") != before


def test_an_unsigned_request_is_not_taken(ends):
    with socket.create_connection(ends[0].receiver[:2], timeout=120) as connection:
        connection.sendall(b"\1" * (16 + copies._REQUEST.size + 32))
        assert len(connection.makefile("rb").read()) == 16 + 32  # Its challenge and proof alone.
    assert not ends[0]._slots.all[0].capacity


def test_an_index_that_has_changed_on_its_way_is_not_kept(ends, monkeypatch):
    first, second = ends
    introduce = copies._introduce

    def then_change(*arguments):
        introduce(*arguments)
        first._slots.all[0].content()[12] ^= 1

    monkeypatch.setattr(copies, "_introduce", then_change)
    with pytest.raises(OSError, match="hung up"):
        send(first, second.receiver)
    assert not second._slots.all[0].header.is_whole
