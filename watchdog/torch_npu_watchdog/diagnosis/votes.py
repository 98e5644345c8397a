"""Compares the calls that ranks made for one operation. The minority is at fault; a tie, both."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch_npu_watchdog.board.records import Call
from torch_npu_watchdog.diagnosis.finding import describe_with_site
from torch_npu_watchdog.text import name_ranks

_MOST_DISPUTES_SHOWN = 4


class Vote(NamedTuple):
    rank: int
    group_rank: int
    call: Call


def minority(opinions: Iterable[tuple[int, Hashable]]) -> set[int]:
    """Takes ranks with what each says, and is empty if all agree."""
    sides = defaultdict(list)
    for rank, opinion in opinions:
        sides[opinion].append(rank)
    by_size = sorted(sides.values(), key=len)
    if len(by_size) < 2 or len(by_size[-1]) > len(by_size[-2]):
        del by_size[-1:]
    return {rank for side in by_size for rank in side}


def outvoted(votes: list[Vote]) -> set[int]:
    """The ranks whose operation or arguments are not the majority's."""
    is_even = all(vote.call.count >= 0 for vote in votes)
    return minority(
        (rank, (call.op, call.dtype, call.reduction, call.root, call.count * is_even))
        for rank, _, call in votes
    )


def transfers_differ(one: Call, other: Call) -> bool:
    """Whether a send and its receive are known not to fit."""
    is_known = one.count >= 0 and other.count >= 0
    return is_known and (one.count, one.dtype, one.tag) != (other.count, other.dtype, other.tag)


def most_disputed(votes: list[Vote]) -> tuple[set[int], list[str]]:
    """Those with the most disputes about uneven counts, and the first few disputes."""
    if all(vote.call.count >= 0 for vote in votes):
        return set(), []
    disputes: Counter[int] = Counter()
    notes: list[str] = []
    for sender in (vote for vote in votes if vote.call.count >= 0 or vote.call.sends):
        for receiver in votes:
            sent = _count_for(sender.call, sender.call.sends, receiver.group_rank)
            expected = _count_for(receiver.call, receiver.call.expects, sender.group_rank)
            if sent == expected or sent < 0 or expected < 0:
                continue
            disputes.update((sender.rank, receiver.rank))
            if len(notes) < _MOST_DISPUTES_SHOWN:
                notes.append(
                    f"rank {sender.rank} sends {sent} elements to rank {receiver.rank}, "
                    f"which expects {expected}"
                )
    most = max(disputes.values(), default=0)
    return {rank for rank, count in disputes.items() if count == most}, notes


def list_calls(votes: Iterable[Vote]) -> list[str]:
    """A line for each distinct call, with the ranks that made it."""
    callers = defaultdict(set)
    for vote in votes:
        callers[describe_with_site(vote.call)].add(vote.rank)
    return [f"{name_ranks(ranks)} called {call}" for call, ranks in sorted(callers.items())]


def disagreeing(culprits: set[int], voters: int) -> str:
    """The words that follow the culprits in a summary."""
    if len(culprits) == voters:
        return "disagree"
    return f"disagree{'s' * (len(culprits) == 1)} with the others"


def voting_time(spans_nodes: bool) -> float:
    """How long a disagreement waits for the ranks that have not come to the operation."""
    return 2 if spans_nodes else 0.5


def _count_for(call: Call, counts: list[int], group_rank: int) -> int:
    """-1 if the call does not say."""
    if call.count >= 0:
        return call.count
    return counts[0] if len(counts) == 1 else counts[group_rank] if group_rank < len(counts) else -1
