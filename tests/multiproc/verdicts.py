"""For tests that plant a fault and read the watchdog's verdict."""

import ctypes
import json
import os
import re
import signal
import socket
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from programs import eventually, work_for

import torch_npu_watchdog as watchdog
from torch_npu_watchdog.board import folders
from torch_npu_watchdog.rank import job

HOUR = 3600


def ones(count=4, dtype=None):
    return torch.ones(count, dtype=dtype, device="npu")


def sum_of_ones(group=None):
    dist.all_reduce(data := ones(1), group=group)
    return data.item()


def repeat_until_error(step, pause=0.01):
    while True:
        step()
        work_for(pause)


def error_of(call):
    with pytest.raises(dist.DistBackendError) as caught:
        call()
        if torch.npu.is_initialized():
            torch.npu.synchronize()
    return str(caught.value)


def gist(error):
    """The kind and the culprits, from the first line."""
    found = re.match(r"(\w+): (?:no culprit|culprit ranks? (\d+(?:, \d+)*))", error)
    assert found, error
    return found[1], [int(rank) for rank in (found[2] or "").split(",") if rank]


def set_timeout(seconds, group=None):
    """Apart from the group's creation, which a loaded machine can make slow."""
    (group or dist.group.WORLD).set_timeout(timedelta(seconds=seconds))


def incidents(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("incident-*.json"))]


def await_incident(folder, **expected):
    return eventually(
        lambda: [each for each in incidents(folder) if expected.items() <= each.items()],
        lambda: f"an incident with {expected} among {incidents(folder)}",
    )[0]


def await_fatal_verdict():
    """Until this rank has acted on it too, so that its next call is in no dump."""
    eventually(lambda: (watchdog.status()["incident"] or {}).get("fatal"), "a fatal verdict")
    eventually((job.current().board / f"hccl-{dist.get_rank()}.trace").exists, "the rank's trace")


def state_of(rank):
    """What a rank of this node has published. This rank's own is up to date."""
    (state,) = (each for each in watchdog.status()["ranks"] if each["rank"] == rank)
    return state


def awaited_queues(state):
    return [queue for group in state["groups"] for queue in group["queues"] if queue["awaited"]]


def await_blocked(rank, seconds=0):
    """Until a rank of this node is blocked, on an operation that it has awaited for `seconds`."""

    def is_blocked():
        state = state_of(rank)
        return state["blocked"] and any(each["waited"] >= seconds for each in awaited_queues(state))

    eventually(is_blocked, f"rank {rank} to block")


def when_blocked(action, *arguments, seconds=0):
    """Calls `action` on the thread that it returns, once this rank is blocked on an operation."""
    rank = dist.get_rank()

    def act():
        await_blocked(rank, seconds)
        action(*arguments)

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    return thread


def assert_all_told(errors, kind, culprits):
    told = [error for error in errors if error is not None]
    assert told and all(gist(error) == (kind, culprits) for error in told), "\n\n".join(told)
    return told


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(HOUR)


def stderr_so_far():
    return Path("/proc/self/fd/2").read_text()


def store_on_rank_0(me):
    """A store that goes when rank 0 does."""
    if me.rank != 0:
        return dist.TCPStore("127.0.0.1", int(me.store.get("port")))
    listener = socket.create_server(("127.0.0.1", 0))
    me.store.set("port", str(port := listener.getsockname()[1]))
    return dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())


def monitor_pid():
    """Of this rank's node, once that is in touch with all the others."""
    eventually(lambda: job.current().is_connected, "the monitors to meet")
    return eventually(lambda: folders.lock_holder(job.current().board / "monitor"), "a monitor")
