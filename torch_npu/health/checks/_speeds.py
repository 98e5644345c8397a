"""Tells slow from starved.

Load only ever adds time, so a speed is the best of many short samples, taken from all parts in
turn. A starved part reaches its true speed sooner or later, and a slow one never does. So sampling
goes on for as long as anything looks slow. A best sample may also be luck, such as a moment when a
shared cache was free, which the others must not be held to.
"""

import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

# Times slower than the reference. Doubt starts sooner, since the reference may be starved too.
SLOW, DOUBTFUL = 2, 1.5
_PAUSE = 0.03  # Lets a burst of load pass.

_Part = TypeVar("_Part")


def usual_speed(samples: Collection[float]) -> float:
    """The one that a quarter of the samples exceed."""
    return sorted(samples, reverse=True)[len(samples) // 4]


@dataclass(frozen=True)
class SlownessRule:
    """How long to sample one kind of part, and which speed the parts are held to."""

    reference: Callable[[Iterable[float]], float]
    fewest_passes: int
    most_passes: int

    def slow(
        self,
        speeds: Mapping[_Part, float],
        baseline: Mapping[_Part, float] | None = None,
        limit: float = SLOW,
        usual: Mapping[_Part, float] | None = None,
    ) -> dict[_Part, float]:
        """How many times slower each slow part is than the others, or than its baseline.

        The others count with their `usual` speeds, where those are given.
        """

        def scores(of: Mapping[_Part, float]) -> dict[_Part, float]:
            return {part: each / (baseline[part] if baseline else 1) for part, each in of.items()}

        if not speeds:
            return {}
        reference = max(self.reference(scores(usual or speeds).values()), 1 if baseline else 0)
        factors = {part: reference / each for part, each in scores(speeds).items()}
        return {part: factor for part, factor in factors.items() if factor > limit}

    def sample(
        self, take_pass: Callable[[], None], find_slow: Callable[[float], object], seconds: float
    ) -> None:
        """Takes passes until `find_slow` finds nothing at the limit that it is given."""
        deadline = time.monotonic() + seconds
        for done in range(1, self.most_passes + 1):
            take_pass()
            if time.monotonic() > deadline:
                return
            if done >= self.fewest_passes:
                if not find_slow(DOUBTFUL):
                    return
                time.sleep(_PAUSE)


# A node's devices are alike. Its links may be of several kinds, so the fastest sets no standard.
DEVICES = SlownessRule(max, fewest_passes=6, most_passes=40)
LINKS = SlownessRule(statistics.median_high, fewest_passes=2, most_passes=10)
