"""Seeded programs of random operations over several groups and streams."""

import random

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks
from multiproc.reference import Calls, values

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8]
COUNTS = [0, 1, 3, 700, 5000, 70_000]


def transfer(plan, me, members, group, count, salt):
    source, destination = plan.sample(members, 2)
    data = values(source, count, salt=salt)
    if me.rank == source:
        return dist.isend(data.npu(), destination, group), None, None
    if me.rank == destination:
        output = torch.zeros(count, device="npu")
        return dist.irecv(output, source, group), output, data
    return None, None, None


def run_program(me, seed, steps):
    # `plan` is the same on all ranks. How a rank waits, and on which stream, is its own affair.
    plan, own = random.Random(seed), random.Random(seed * 100 + me.rank)
    teams = [list(range(me.size))] + [sorted(plan.sample(range(me.size), n)) for n in (2, 3, 3)]
    groups = [dist.new_group(members) for members in teams]
    streams = [torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream()]
    unchecked = []

    def check(stream, work, output, expected, label):
        with torch.npu.stream(stream):
            if work is not None:
                work.wait()
            assert output is None or torch.equal(output.cpu(), expected), label

    for step in range(steps):
        members, group = plan.choice(list(zip(teams, groups, strict=True)))
        name = plan.choice([*Calls.NAMES, "transfer", "transfer", "transfer"])
        count, dtype, detail = (
            plan.choice(COUNTS),
            plan.choice(DTYPES),
            random.Random(plan.random()),
        )
        if me.rank not in members:
            continue
        with torch.npu.stream(stream := own.choice(streams)):
            if name == "transfer":
                started = transfer(detail, me, members, group, count, step)
            else:
                started = getattr(Calls(count, dtype, step, group, own.random() < 0.6), name)()
        unchecked.append((stream, *started, f"seed {seed}, step {step}: {name}"))
        while unchecked and own.random() < 0.4:
            check(*unchecked.pop(own.randrange(len(unchecked))))
    for entry in unchecked:
        check(*entry)
    for group, members in zip(groups, teams, strict=True):
        if me.rank in members:
            dist.destroy_process_group(group)
    return step + 1


def run_seed(seed, steps):
    nodes = ["aaaaa", "aabbb", "abcab", "aaaaa"][seed % 4]
    env = {"MULTI_STREAM_MEMORY_REUSE": str(seed // 2 % 4)}
    assert (
        run_ranks(lambda me: run_program(me, seed, steps), 5, nodes=nodes, env=env) == [steps] * 5
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_program(seed):
    run_seed(seed, 200)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8, 48))
def test_long_random_program(seed):
    run_seed(seed, 2000)
