"""Disagreements that the transport completed, found by the ranks' rolling signatures."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch_npu_watchdog.board.records import Queue, RankState, Snapshot
from torch_npu_watchdog.diagnosis import votes
from torch_npu_watchdog.diagnosis.finding import Finding, describe_wait
from torch_npu_watchdog.diagnosis.index import Group, JobIndex, Wait
from torch_npu_watchdog.diagnosis.votes import Vote
from torch_npu_watchdog.text import printable

_MOST_HISTORIES = 8

# For each channel, the signature after each number of calls. A channel is a group's collectives, or
# its transfers from one rank to another.
Signatures = dict[str, dict[int, int]]


def signatures_of(rank: RankState) -> Signatures:
    """A rank's signatures, under names that its peers use too."""
    return {
        f"{group.id}{_channel(rank.rank, queue)}": dict(queue.marks)
        for group in rank.groups
        for queue in group.queues
        if queue.marks
    }


def merge(known: Signatures, more: Signatures) -> bool:
    """Add `more` to `known`, and return whether they agree."""
    agree = True
    for channel, marks in more.items():
        mine = known.setdefault(channel, {})
        for count, signature in marks.items():
            agree &= mine.setdefault(count, signature) == signature
    return agree


def agree(ranks: Iterable[Signatures]) -> bool:
    """Whether no two ranks have different signatures after the same number of calls."""
    known: Signatures = {}
    return all(merge(known, each) for each in ranks)


def not_yet_compared(ranks: list[RankState]) -> set[int]:
    """The ranks that have made a call of which some living peer has yet to give its signature."""
    job = JobIndex(Snapshot(ranks))
    ahead: set[int] = set()
    for group in job.groups.values():
        for queues in _channels(group).values():
            counts = {rank: queue.marks[-1][0] for rank, queue in queues.items() if queue.marks}
            living = _living(job, _parties(group, queues))
            least = min((counts.get(rank, 0) for rank in living), default=math.inf)
            ahead.update(rank for rank, count in counts.items() if count > least)
    return ahead


def find_completed_mismatch(job: JobIndex, before: Wait | None = None) -> Finding | None:
    """A call after which signatures differ.

    With `before`, only one that came earlier in that operation's group.
    """
    for group in [before.group] if before else job.groups.values():
        for channel, queues in _channels(group).items():
            if before and channel != _channel(before.waiters[0].rank.rank, before.waiters[0].queue):
                continue
            if finding := _compare(job, group, queues, before.sequence if before else None):
                return finding
    return None


def _channel(rank: int, queue: Queue) -> str:
    if queue.kind == "collective":
        return ""
    sender, receiver = (rank, queue.peer) if queue.kind == "send" else (queue.peer, rank)
    return f"/{sender}>{receiver}#{queue.tag}"


def _channels(group: Group) -> dict[str, dict[int, Queue]]:
    channels: dict[str, dict[int, Queue]] = defaultdict(dict)
    for rank, view in group.views.items():
        for queue in view.queues if view.unchecked else ():
            channels[_channel(rank, queue)][rank] = queue
    return channels


def _parties(group: Group, queues: dict[int, Queue]) -> list[int]:
    rank, queue = next(iter(queues.items()))
    return group.members if queue.kind == "collective" else [rank, queue.peer]


def _living(job: JobIndex, ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if rank in job.ranks and job.ranks[rank].state != "exited"]


def _compare(
    job: JobIndex, group: Group, queues: dict[int, Queue], end: int | None
) -> Finding | None:
    by_count: dict[int, dict[int, int]] = defaultdict(dict)
    for rank, queue in queues.items():
        for count, signature in queue.marks:
            by_count[count][rank] = signature
    differing = {n: marks for n, marks in by_count.items() if len(set(marks.values())) > 1}
    # A transport may abort a rank over the call, before it has counted it.
    has_crash = any(job.ranks[rank].has_crashed for rank in queues)
    if not differing and not has_crash:
        return None
    first = min(differing, default=None)
    sequence, cast, culprits, notes = next(_disagreements(group, queues), (None, [], set(), []))
    if sequence is not None and first is not None and sequence > first:
        sequence, cast, notes = None, [], []
    found_at = first if sequence is None else sequence
    if found_at is None or (end is not None and found_at >= end):
        return None

    owner, model = min(queues.items())
    is_transfer = model.kind != "collective"
    parties = _parties(group, queues)
    voters = {vote.rank for vote in cast}
    finding = Finding("mismatch", True, culprits=culprits, notes=votes.list_calls(cast) + notes)
    marks = max(differing.values(), key=len, default={})
    if len(marks) > len(voters):
        finding.culprits = votes.minority(marks.items())
        # One of each side, and as many others as there is room for.
        sides = {signature: rank for rank, signature in sorted(marks.items(), reverse=True)}
        wanted = dict.fromkeys([*sides.values(), *marks])
        finding.histories_wanted = list(wanted)[:_MOST_HISTORIES]
        voters = set(marks)
    if not job.snapshot.is_final and not voters.issuperset(_living(job, parties)):
        finding.due_in = votes.voting_time(job.spans_nodes) - job.snapshot.mismatch_age

    if sequence is None:
        agreed = max((n for n in by_count if n < found_at and len(by_count[n]) > 1), default=0)
        calls = "transfers" if is_transfer else "collectives"
        what = printable(f"one of the {calls} #{agreed + 1} to #{found_at} of group '{group.name}'")
    else:
        peers = [model.peer] if is_transfer else parties
        wait = Wait(group, model.kind, model.tag, owner if is_transfer else -1, sequence, peers)
        shown = min(cast, key=lambda vote: (vote.rank in finding.culprits, vote.rank))
        what = f"rank {owner}'s " * is_transfer + describe_wait(wait, shown.call)
    finding.cause = f"{votes.disagreeing(finding.culprits, len(voters))} about {what}"
    finding.notes.append("The backend may have completed it, so no later result can be trusted")
    return finding


def _disagreements(
    group: Group, queues: dict[int, Queue]
) -> Iterator[tuple[int | None, list[Vote], set[int], list[str]]]:
    """Among the calls that are known, earliest first: its number, votes, culprits and notes."""
    group_ranks = {rank: group_rank for group_rank, rank in enumerate(group.members)}
    by_sequence: dict[int, dict[int, Vote]] = defaultdict(dict)
    for rank, queue in queues.items():
        for call in (*queue.history, *queue.calls):
            by_sequence[call.sequence][rank] = Vote(rank, group_ranks.get(rank, 0), call)
    is_transfer = any(queue.kind != "collective" for queue in queues.values())
    for sequence in sorted(by_sequence.keys() - {0}):
        cast = list(by_sequence[sequence].values())
        if is_transfer:
            if len(cast) == 2 and votes.transfers_differ(cast[0].call, cast[1].call):
                yield sequence, cast, set(queues), []
        elif culprits := votes.outvoted(cast):
            yield sequence, cast, culprits, []
        elif (disputed := votes.most_disputed(cast))[0]:
            yield sequence, cast, *disputed
