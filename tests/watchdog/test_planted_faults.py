"""Plant one fault in a random schedule of groups and calls, and it is the one named.

A model runs the schedule: a blocking call ends once all its ranks have made it. All ranks take the
calls in one order, so a job without a fault cannot be stuck.
"""

import random
import zlib
from collections import Counter, defaultdict

import pytest

from torch_npu_watchdog.board.records import (
    Call,
    Membership,
    Queue,
    RankState,
    Snapshot,
    pack_ranks,
)
from torch_npu_watchdog.diagnosis import diagnose

SEEDS = range(300)
FAULTS = "dead", "frozen", "stalled", "unreachable", "mismatch", "completed", "deadlock"


class Job:
    def __init__(self, seed):
        self.random = choices = random.Random(seed)
        self.size = choices.randint(3, 12)
        ranks = list(range(self.size))
        self.groups = [ranks] + [
            choices.sample(ranks, choices.randint(2, self.size)) for _ in range(4)
        ]
        self.nodes = [choices.randrange(3) for _ in ranks]
        # For each rank: group, kind, peer and count of each call. The last is a barrier of all.
        self.programs = [[] for _ in ranks]
        for _ in range(choices.randint(5, 40)):
            group, count = choices.randrange(len(self.groups)), choices.randint(1, 4)
            if choices.random() < 0.3:
                sender, receiver = choices.sample(self.groups[group], 2)
                self.programs[sender].append((group, "send", receiver, count))
                self.programs[receiver].append((group, "recv", sender, count))
            else:
                self.add_collective(group, count)
        self.add_collective(0, 1)

    def add_collective(self, group, count):
        for rank in self.groups[group]:
            self.programs[rank].append((group, "collective", -1, count))

    def run(self, halts=None, steps=None, compares=True):
        """`halts` gives the call before which a rank stops. `steps` ends the run early."""
        self.made = [defaultdict(list) for _ in self.programs]
        self.done = [Counter() for _ in self.programs]
        self.halts, places, blocked = halts or {}, [0] * self.size, {}
        while steps != 0:
            ready = [
                rank
                for rank, place in enumerate(places)
                if rank not in blocked and place < self.halts.get(rank, len(self.programs[rank]))
            ]
            if not ready:
                break
            rank = self.random.choice(ready)
            *blocked[rank], count = self.programs[rank][places[rank]]
            group, kind, peer = key = blocked[rank] = tuple(blocked[rank])
            self.made[rank][key].append(count)
            places[rank] += 1
            other_end = {"send": "recv", "recv": "send"}.get(kind)
            parties = {rank: key, peer: (group, other_end, rank)} if other_end else None
            parties = parties or dict.fromkeys(self.groups[group], key)
            if all(blocked.get(each) == theirs for each, theirs in parties.items()):
                counts = {self.made[each][theirs][-1] for each, theirs in parties.items()}
                for each in parties if len(counts) == 1 or not compares else ():
                    self.done[each][blocked.pop(each)] += 1
            steps = steps and steps - 1

    def snapshot(self, waited):
        return Snapshot([self.state(rank, waited) for rank in range(self.size)], age=waited)

    def state(self, rank, waited):
        state = RankState(rank, self.nodes[rank])
        for group, members in enumerate(self.groups):
            keys = {(group, "collective", -1), *(key for key in self.made[rank] if key[0] == group)}
            queues = [self.queue(rank, key, waited) for key in sorted(keys)]
            if rank in members:
                view = Membership(
                    str(group), str(group), group, pack_ranks(members), unchecked=True
                )
                view.queues = queues
                state.groups.append(view)
                state.blocked |= any(queue.awaited for queue in queues)
        return state

    def queue(self, rank, key, waited):
        counts, done = self.made[rank].get(key, []), self.done[rank][key]
        made, is_open = len(counts), len(counts) > done
        calls = [Call(key[1], n, count, "float32", age=waited) for n, count in enumerate(counts, 1)]
        places = sorted({made >> bits << bits for bits in range(8)} - {0})
        marks = [(place, zlib.crc32(bytes(counts[:place]))) for place in places]
        queue = Queue(*key[1:], 0, made, made, done, is_open, waited * is_open, marks=marks)
        queue.calls = calls[max(done - 1, 0) :]
        return queue


def plant(job, fault):
    """Gives the snapshot long afterwards, with the kind and the culprits that it should lead to."""
    culprit = job.random.randrange(job.size)
    program = job.programs[culprit]
    place = job.random.randrange(len(program))
    if fault in ("mismatch", "completed"):
        group, kind, peer, count = program[place]
        program[place] = group, kind, peer, count + 1
        job.run(compares=fault == "mismatch")
        parties = job.groups[group] if peer < 0 else [culprit, peer]
        return job.snapshot(100), "mismatch", sorted(parties) if len(parties) == 2 else [culprit]
    if fault == "deadlock":
        other = job.random.choice([rank for rank in range(job.size) if rank != culprit])
        for one, two in (culprit, other), (other, culprit):
            job.programs[one].insert(-1, (0, "recv", two, 1))
        job.run()
        return job.snapshot(100), fault, sorted([culprit, other])
    culprits = [culprit]
    if fault == "unreachable":
        job.nodes[(culprit + 1) % job.size] = 3  # Somebody is left to tell.
        culprits = [rank for rank in range(job.size) if job.nodes[rank] == job.nodes[culprit]]
    job.run(halts={culprit: place})
    snapshot = job.snapshot(100)
    for rank in culprits:
        if fault == "unreachable":
            snapshot.ranks[rank] = RankState(rank, job.nodes[rank], state="unknown", node_silent=99)
        elif fault != "stalled":
            snapshot.ranks[rank].state = "exited" if fault == "dead" else "running"
            snapshot.ranks[rank].silent = 100
    return snapshot, fault, culprits


@pytest.mark.parametrize("fault", FAULTS)
def test_the_planted_fault_is_the_one_named(fault):
    for seed in SEEDS:
        snapshot, kind, culprits = plant(Job(seed), fault)
        verdict = diagnose(snapshot)
        assert (verdict.kind, verdict.culprit_ranks, verdict.due_in) == (kind, culprits, 0), seed


def test_without_a_fault_nobody_is_named():
    for seed in SEEDS:
        job = Job(seed)
        # Ranks report at different moments, so each is seen after another number of steps.
        steps, moment = job.random.randrange(1, 150), job.random.getstate()
        states = []
        for rank in range(job.size):
            job.random.setstate(moment)
            job.run(steps=steps + (seed + rank) % 7)
            states.append(job.state(rank, 0.3))
        verdict = diagnose(Snapshot(states))
        assert not verdict.fatal and (not verdict.kind or verdict.due_in > 4), (seed, verdict)
        job.run()
        assert not diagnose(job.snapshot(100)).kind, seed
