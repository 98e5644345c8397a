"""For tests that plant a fault and read the watchdog's verdict."""

import json
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def ones(count=4, dtype=None):
    return torch.ones(count, dtype=dtype, device="npu")


def error_of(call):
    with pytest.raises(dist.DistBackendError) as caught:
        call()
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
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for incident in incidents(folder):
            if expected.items() <= incident.items():
                return incident
        time.sleep(0.02)
    raise AssertionError(f"no incident with {expected} among {incidents(folder)}")
