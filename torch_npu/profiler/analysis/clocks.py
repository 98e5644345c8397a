"""Puts all ranks on one clock, from the collectives that they share.

Nobody receives data before its sender has started, which bounds the difference of two clocks from
both sides. Within those bounds, the ranks of a collective are taken to end together.
"""

import collections
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from torch_npu.profiler.analysis.job import (
    Collective,
    Job,
    Rank,
    is_receiver,
    is_sender,
    name_ranks,
)

_TOLERANCE = 20.0  # Microseconds by which the times in one trace may be off.
_MAX_DRIFT = 1e-3
_MAX_FIT_ERROR = 5000.0


@dataclass(frozen=True)
class Clock:
    """Turns a rank's times into those of the first rank."""

    offset: float
    drift: float = 0
    origin: float = 0  # The rank's own time at which `offset` holds.
    error: float | None = 0  # The most that it can be off, in microseconds, if that is known.

    def __call__(self, time: float) -> float:
        return time + self.offset + self.drift * (time - self.origin)

    def undo(self, time: float) -> float:
        """Turns a time of the first rank into this rank's."""
        return self.origin + (time - self.offset - self.origin) / (1 + self.drift)


class _Sample(NamedTuple):
    """What one collective says about a rank's offset."""

    time: float
    likely: float
    least: float
    most: float


@dataclass(slots=True)
class _AlignedTimes:
    """A collective, as far as its ranks are on the common clock."""

    last_sender_start: float = -math.inf
    first_receiver_end: float = math.inf
    first_end: float = math.inf


def align_clocks(job: Job, collectives: list[Collective]) -> dict[int, Clock]:
    """Each rank's clock. Doubts go into `job.problems`."""
    took_part: dict[int, list[int]] = collections.defaultdict(list)
    for index, parts in enumerate(collectives):
        if all(call.succeeded for call in parts.values()):
            for number in parts:
                took_part[number].append(index)
    known: dict[int, _AlignedTimes] = {}
    clocks: dict[int, Clock] = {}
    first = job.ranks[min(job.ranks)]
    # Ranks of one host have one clock, unless their collectives say otherwise.
    on_host: dict[str, Rank] = {}
    links = dict.fromkeys(sorted(job.ranks), 0)  # Collectives with ranks that have a clock.
    alone = []
    while links:
        rank = job.ranks[max(links, key=links.__getitem__)]
        del links[rank.number]
        samples = [
            _sample(rank.number, collectives[index], known[index])
            for index in took_part[rank.number]
            if index in known
        ]
        neighbour = on_host.setdefault(rank.host, rank) if rank.host else rank
        shared = None if neighbour is rank else _same_clock(rank, neighbour, clocks)
        if samples:
            clock = _fit(samples, shared, rank, job)
        else:
            clock = shared or Clock(rank.base - first.base, error=0 if rank is first else None)
            alone += [rank.number] * (clock.error is None)
        clocks[rank.number] = clock
        for index in took_part[rank.number]:
            if index not in known:
                for number in collectives[index].keys() & links.keys():
                    links[number] += 1
            _add_aligned(
                known.setdefault(index, _AlignedTimes()), rank.number, collectives[index], clock
            )
    if alone:
        job.problems.append(
            f"no collective links rank {first.number} with {name_ranks(alone)}, so the timeline "
            "trusts their clocks"
        )
    return clocks


def _same_clock(rank: Rank, neighbour: Rank, clocks: dict[int, Clock]) -> Clock:
    theirs, shift = clocks[neighbour.number], rank.base - neighbour.base
    return Clock(theirs.offset + shift, theirs.drift, theirs.origin - shift, theirs.error)


def _sample(number: int, parts: Collective, known: _AlignedTimes) -> _Sample:
    call = parts[number]
    return _Sample(
        call.end,
        known.first_end - call.end,
        known.last_sender_start - call.end if is_receiver(number, call) else -math.inf,
        known.first_receiver_end - call.start if is_sender(number, call) else math.inf,
    )


def _add_aligned(known: _AlignedTimes, number: int, parts: Collective, clock: Clock) -> None:
    call = parts[number]
    known.first_end = min(known.first_end, clock(call.end))
    if is_sender(number, call):
        known.last_sender_start = max(known.last_sender_start, clock(call.start))
    if is_receiver(number, call):
        known.first_receiver_end = min(known.first_receiver_end, clock(call.end))


def _bounds(samples: list[_Sample], drift: float, origin: float) -> tuple[float, float]:
    return (
        max(each.least - drift * (each.time - origin) for each in samples),
        min(each.most - drift * (each.time - origin) for each in samples),
    )


def _fit(samples: list[_Sample], shared: Clock | None, rank: Rank, job: Job) -> Clock:
    if shared is not None:
        least, most = _bounds(samples, shared.drift, shared.origin)
        if least - _TOLERANCE <= shared.offset <= most + _TOLERANCE:
            return shared
    origin, drift = min(each.time for each in samples), 0.0
    least, most = _bounds(samples, drift, origin)
    if least > most + _TOLERANCE:
        drift = _best_drift(samples, origin)
        least, most = _bounds(samples, drift, origin)
    if least > most:
        if least - most > _MAX_FIT_ERROR:
            job.problems.append(
                f"no setting of rank {rank.number}'s clock fits its collectives, by "
                f"{(least - most) / 1000:.1f} ms. The clock was changed, or the run is another"
            )
        return Clock((least + most) / 2, drift, origin, (least - most) / 2)
    # Where only one side waits for the other, the ends say less.
    mutual = [each for each in samples if math.isfinite(each.most - each.least)] or samples
    likely = statistics.median(each.likely - drift * (each.time - origin) for each in mutual)
    offset = min(max(likely, least), most)
    error = max(offset - least, most - offset)
    return Clock(offset, drift, origin, error if math.isfinite(error) else None)


def _best_drift(samples: list[_Sample], origin: float) -> float:
    """The one that leaves the offset the most room, which is a concave function of it."""

    def room(drift: float) -> float:
        least, most = _bounds(samples, drift, origin)
        return most - least

    low, high = -_MAX_DRIFT, _MAX_DRIFT
    for _ in range(20):
        middle, nudge = (low + high) / 2, (high - low) / 100
        if room(middle - nudge) < room(middle + nudge):
            low = middle - nudge
        else:
            high = middle + nudge
    return (low + high) / 2
