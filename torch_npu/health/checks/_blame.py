"""Decides whether one end of a failed link, a device or a node, is the cause."""

import itertools
from collections.abc import Iterable


def blame_ends(
    passed: Iterable[tuple[int, int]], failed: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """Each end that has passed no test and has failed one with an end that has, and that peer."""
    good = set(itertools.chain(*passed))
    return {
        end: peer
        for pair in failed
        for end, peer in itertools.permutations(pair)
        if end not in good and peer in good
    }
