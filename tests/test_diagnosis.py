"""The diagnosis on snapshots of moments that are too short to catch in a real job."""

import json

import pytest

from torch_npu._C._distributed_c10d import _diagnose


def in_barrier(rank, seconds):
    call = {"op": "barrier", "sequence": 1, "age": seconds}
    queue = {"enqueued": 1, "started": 1, "awaited": True, "waited": seconds, "calls": [call]}
    group = {"id": "0", "name": "0", "members": [0, 1, 2], "queues": [queue]}
    return {"rank": rank, "blocked": True, "groups": [group]}


@pytest.mark.parametrize(("latest", "due_in"), [(0.25, 29.75), (31, 0)])
def test_an_operation_hangs_only_from_when_its_last_rank_came(latest, due_in):
    snapshot = {"ranks": [in_barrier(0, 100), in_barrier(1, latest)], "stall_limit": 30}
    verdict = json.loads(_diagnose(json.dumps(snapshot)))
    assert (verdict["kind"], verdict["due_in"]) == ("hung", due_in)


@pytest.mark.parametrize(("store", "culprits"), [("silent", [2]), ("lost", [])])
def test_a_store_that_hangs_names_its_host_even_if_nobody_needs_it(store, culprits):
    far = [{"rank": rank, "node": 1, "state": "unknown"} for rank in (1, 2)]
    state = {"state": store, "silent": 40, "ranks": [2]}
    verdict = json.loads(
        _diagnose(json.dumps({"ranks": [in_barrier(0, 40), *far], "store": state}))
    )
    assert (verdict["culprit_ranks"], verdict["suspect_ranks"]) == (culprits, [1])


@pytest.mark.parametrize(
    ("failure", "kind"), [("", "hung"), ("timeout", "hung"), ("error", "mismatch")]
)
def test_queued_calls_are_compared_once_an_error_keeps_them_from_starting(failure, kind):
    ranks = [in_barrier(rank, 1) for rank in (0, 1)]
    for rank in ranks:
        (group,) = rank["groups"]
        (queue,) = group["queues"]
        group["failure"], queue["enqueued"] = failure, 2
        queue["calls"].append({"op": "broadcast", "sequence": 2, "root": rank["rank"]})
    assert json.loads(_diagnose(json.dumps({"ranks": ranks})))["kind"] == kind
