"""Sets of moments."""

import bisect
import itertools
from array import array
from collections.abc import Iterable, Iterator


class Intervals:
    """The union of some intervals, in 24 bytes for each piece."""

    def __init__(self, intervals: Iterable[tuple[float, float]]) -> None:
        self._starts, self._ends = array("d"), array("d")
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)
        lengths = (end - start for start, end in self)
        self._sums = array("d", itertools.accumulate(lengths, initial=0))

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self._starts, self._ends, strict=True)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals(itertools.chain(self, other))

    def length_within(self, start: float, end: float) -> float:
        """How much of the time from `start` to `end` is covered."""
        return self._length_before(end) - self._length_before(start)

    def _length_before(self, time: float) -> float:
        begun = bisect.bisect_right(self._starts, time)
        return self._sums[begun] - max(self._ends[begun - 1] - time, 0) if begun else 0

    def gaps_within(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """The pieces of the time from `start` to `end` that are not covered."""
        for index in range(bisect.bisect_right(self._ends, start), len(self._ends)):
            if self._starts[index] >= end:
                break
            if self._starts[index] > start:
                yield start, self._starts[index]
            start = self._ends[index]
        if start < end:
            yield start, end
