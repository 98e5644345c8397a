"""Which nodes test the link between them next, and who is at fault. Pure functions."""

import itertools
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

SLOW_FACTOR = 5
_TRIES = 3  # Tests that a node gets to pass one, while no node is known to be good.


@dataclass(frozen=True)
class Link:
    """One test of one pair."""

    nodes: list[int]
    bytes_per_second: float = 0.0
    problem: str = ""


def next_pairs(size: int, links: Sequence[Link]) -> list[tuple[int, int]]:
    """Disjoint pairs, or none when all is known. Healthy nodes need one round, or two if odd."""
    failed = _failed(links)
    good = _good(links)
    tests = {node: [link for link in links if node in link.nodes] for node in range(size)}
    pairs: list[tuple[int, int]] = []
    free = set(range(size))

    def pair(one: int, other: int) -> None:
        pairs.append((min(one, other), max(one, other)))
        free.difference_update((one, other))

    for node in sorted(free - good, key=lambda node: (len(tests[node]), node)):
        partners = [_other(link, node) for link in tests[node]]
        is_settled = (
            len(partners) > 1 and not good.isdisjoint(partners) if good else len(partners) >= _TRIES
        )
        candidates = (good & free if good else free) - {node}
        if node in free and candidates and not is_settled:
            pair(node, min(candidates, key=lambda each: (partners.count(each), each)))
    # Two good nodes that failed together try again, as one failure may be chance.
    for one, other in failed:
        is_single = sum(link.nodes == [one, other] for link in tests[one]) == 1
        if is_single and {one, other} <= good & free:
            pair(one, other)
    return pairs


def judge(
    names: Sequence[str], links: Sequence[Link], suspects: Collection[str]
) -> tuple[dict[int, str], list[str]]:
    """The nodes that must leave, with the reasons, and those that stay under suspicion.

    When nothing tells the two ends of a bad link apart, one has to go. That is the later one,
    unless the other has been in this position before.
    """
    failed, good = _failed(links), _good(links)
    faulty: dict[int, str] = {}
    stayed = []
    for ends, problem in failed.items():
        for node, other in itertools.permutations(ends):
            if node not in good and other in good:
                faulty[node] = f"its link to node {names[other]}, which is healthy, {problem}"
    for ends, problem in failed.items():
        if faulty.keys().isdisjoint(ends):
            other, node = sorted(ends, key=lambda each: (names[each] in suspects, each))
            faulty[node] = f"its link to node {names[other]} {problem} (either end may be at fault)"
            stayed.append(names[other])
    return faulty, stayed


def _problems(links: Sequence[Link]) -> list[str]:
    usual = statistics.median_high(
        [link.bytes_per_second for link in links if not link.problem] or [0]
    )
    slow = "is slow: {:.0f} MB/s, where {:.0f} is usual"
    return [
        link.problem
        or (link.bytes_per_second * SLOW_FACTOR < usual)
        * slow.format(link.bytes_per_second / 1e6, usual / 1e6)
        for link in links
    ]


def _good(links: Sequence[Link]) -> set[int]:
    judged = zip(links, _problems(links), strict=True)
    return {node for link, problem in judged if not problem for node in link.nodes}


def _failed(links: Sequence[Link]) -> dict[tuple[int, int], str]:
    """The pairs that have never passed."""
    judged = [
        ((link.nodes[0], link.nodes[1]), problem)
        for link, problem in zip(links, _problems(links), strict=True)
    ]
    passed = {ends for ends, problem in judged if not problem}
    return {ends: problem for ends, problem in judged if ends not in passed}


def _other(link: Link, node: int) -> int:
    return sum(link.nodes) - node
