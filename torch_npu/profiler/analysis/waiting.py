"""Divides each rank's steps into compute, transfer, waiting and idle time."""

import bisect
import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch_npu.profiler.analysis.clocks import Clock
from torch_npu.profiler.analysis.intervals import Intervals
from torch_npu.profiler.analysis.job import Collective, Job, Rank, is_receiver, is_sender


class Wait(NamedTuple):
    """By the waiting rank's clock."""

    start: float
    end: float
    awaited: int
    kind: str


@dataclass
class StepBreakdown:
    """In microseconds. Compute, transfer, waiting and idle time add up to the total."""

    step: int | None
    rank: int
    total: float
    compute: float
    transfer: float
    waiting: float
    idle: float
    hidden: float  # Collectives that ran beside compute.
    waiting_for: dict[int, float]


def find_waits(
    job: Job, collectives: list[Collective], clocks: dict[int, Clock]
) -> dict[int, list[Wait]]:
    """Each rank's waits, in order and without overlap. Sets `CollectiveCall.waited`."""
    waits: dict[int, list[Wait]] = {number: [] for number in job.ranks}
    for parts in collectives:
        arrivals = sorted((clocks[number](call.start), number) for number, call in parts.items())
        senders = [arrival for arrival in arrivals if is_sender(arrival[1], parts[arrival[1]])]
        for number, call in parts.items():
            # It cannot have waited for a rank that came after it left, unless the clocks are off.
            present = bisect.bisect_right(arrivals, (clocks[number](call.end), math.inf))
            time, last = max(
                arrivals[present - 1 : present] + senders[-1:] * is_receiver(number, call)
            )
            until = min(clocks[number].undo(time), call.end)
            call.waited = 0 if last == number else max(until - call.start, 0)
            if call.waited:
                waits[number].append(Wait(call.start, until, last, call.kind))
    return {number: _without_overlap(each, job.ranks[number]) for number, each in waits.items()}


def _without_overlap(waits: list[Wait], rank: Rank) -> list[Wait]:
    """An open receive gives way to all else, since it may be posted long before it is needed."""
    all_else = Intervals(
        (call.start + (call.waited or 0) * (call.kind == "recv"), call.end)
        for call in rank.calls
        if call.kind != "recv" or call.waited is not None
    )
    kept: list[Wait] = []
    for receives, taken in ((False, Intervals(())), (True, all_else)):
        reached = -math.inf
        for wait in sorted(wait for wait in waits if (wait.kind == "recv") == receives):
            for start, end in taken.gaps_within(max(wait.start, reached), wait.end):
                kept.append(wait._replace(start=start, end=end))
            reached = max(reached, wait.end)
    return sorted(kept)


def _within(waits: list[Wait], start: float, end: float) -> Iterator[Wait]:
    for index in range(bisect.bisect_right(waits, start, key=lambda wait: wait.end), len(waits)):
        wait = waits[index]
        if wait.start >= end:
            return
        yield wait._replace(start=max(wait.start, start), end=min(wait.end, end))


def _exposed(rank: Rank, start: float, end: float) -> float:
    return max(end - start - rank.compute.length_within(start, end), 0)


def break_down_steps(rank: Rank, waits: list[Wait]) -> list[StepBreakdown]:
    """Where the time of each of the rank's steps went."""
    communication = Intervals((call.start, call.end) for call in rank.calls)
    busy = communication | rank.compute
    rows = []
    for number, start, end in rank.steps:
        waiting_for: dict[int, float] = collections.defaultdict(float)
        for wait in _within(waits, start, end):
            waiting_for[wait.awaited] += _exposed(rank, wait.start, wait.end)
        compute, waiting = rank.compute.length_within(start, end), sum(waiting_for.values())
        exposed = busy.length_within(start, end) - compute
        rows.append(
            StepBreakdown(
                number,
                rank.number,
                end - start,
                compute,
                transfer=max(exposed - waiting, 0),
                waiting=waiting,
                idle=max(end - start - compute - exposed, 0),
                hidden=max(communication.length_within(start, end) - exposed, 0),
                waiting_for=_largest_first(waiting_for),
            )
        )
    return rows


def causes(job: Job, waits: dict[int, list[Wait]], clocks: dict[int, Clock]) -> dict[int, float]:
    """All the steps' waiting, by the rank at the end of the chain: A waits for B, B for C."""
    blame: dict[int, float] = collections.defaultdict(float)
    for rank in job.ranks.values():
        mine = clocks[rank.number]
        chains: list[tuple[float, float, tuple[int, ...]]] = [
            (wait.start, wait.end, (rank.number, wait.awaited))
            for step in rank.steps
            for wait in _within(waits[rank.number], step.start, step.end)
        ]
        while chains:
            start, end, chain = chains.pop()
            awaited, theirs = chain[-1], clocks[chain[-1]]
            cost = _exposed(rank, start, end)
            blame[awaited] += cost
            for wait in _within(waits[awaited], theirs.undo(mine(start)), theirs.undo(mine(end))):
                # A rank that computes meanwhile is not held up.
                is_held_up = 2 * _exposed(job.ranks[awaited], *wait[:2]) > wait.end - wait.start
                if cost and is_held_up and wait.awaited not in chain:
                    passed = mine.undo(theirs(wait.start)), mine.undo(theirs(wait.end))
                    blame[awaited] -= _exposed(rank, *passed)
                    chains.append((*passed, (*chain, wait.awaited)))
    return _largest_first(blame)


def _largest_first(times: dict[int, float]) -> dict[int, float]:
    ordered = sorted(times.items(), key=lambda item: -item[1])
    return {rank: time for rank, time in ordered if time >= 0.5}
