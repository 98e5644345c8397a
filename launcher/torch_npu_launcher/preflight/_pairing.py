"""Which nodes test the link between them next, and who is at fault. Pure functions."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch_npu.health.checks._blame import blame_ends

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
    good = {node for ends in _passed(links) for node in ends}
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
    failed = _failed(links)
    faulty: dict[int, str] = {}
    for node, other in blame_ends(_passed(links), failed).items():
        problem = failed[min(node, other), max(node, other)]
        faulty[node] = f"its link to node {names[other]}, which is healthy, {problem}"
    stayed = []
    for ends, problem in failed.items():
        if faulty.keys().isdisjoint(ends):
            other, node = sorted(ends, key=lambda each: (names[each] in suspects, each))
            faulty[node] = f"its link to node {names[other]} {problem} (either end may be at fault)"
            stayed.append(names[other])
    return faulty, stayed


def _judged(links: Sequence[Link]) -> Iterator[tuple[tuple[int, int], str]]:
    """Each test's pair, and its problem if it has failed or was slow."""
    rates = [link.bytes_per_second for link in links if not link.problem]
    usual = statistics.median_high(rates or [0])
    for link in links:
        problem, rate = link.problem, link.bytes_per_second
        if not problem and rate * SLOW_FACTOR < usual:
            problem = f"is slow: {rate / 1e6:.0f} MB/s, where {usual / 1e6:.0f} is usual"
        yield (link.nodes[0], link.nodes[1]), problem


def _passed(links: Sequence[Link]) -> set[tuple[int, int]]:
    return {ends for ends, problem in _judged(links) if not problem}


def _failed(links: Sequence[Link]) -> dict[tuple[int, int], str]:
    """The pairs that have never passed."""
    passed = _passed(links)
    return {ends: problem for ends, problem in _judged(links) if ends not in passed}


def _other(link: Link, node: int) -> int:
    return sum(link.nodes) - node
