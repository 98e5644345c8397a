"""Ranks that disagree about an operation that some of them wait for."""

import dataclasses
from collections.abc import Iterator

from torch_npu_watchdog.diagnosis import signatures, votes
from torch_npu_watchdog.diagnosis.finding import Finding, describe_call, describe_wait
from torch_npu_watchdog.diagnosis.index import JobIndex, Wait, Waiter
from torch_npu_watchdog.diagnosis.votes import Vote


def find_mismatch(job: JobIndex) -> Finding | None:
    """The earliest operation about which ranks disagree."""
    for wait in _operations_to_compare(job):
        if found := _compare_collective(job, wait) if wait.owner < 0 else _compare_transfer(wait):
            # One that the transport completed earlier may have led to it.
            return signatures.find_completed_mismatch(job, before=wait) or found
    return signatures.find_completed_mismatch(job)


def _operations_to_compare(job: JobIndex) -> Iterator[Wait]:
    waits = [wait for wait in job.waits if not wait.is_joining]
    yield from waits
    # A card may refuse a call as it is enqueued, which also ends the sound ones ahead of it.
    # After a timeout, the operation that did not end comes first.
    failed = [wait for wait in waits if wait.has_failed]
    groups = (group for rank in job.ranks.values() for group in rank.groups)
    if failed and not any(group.failure == "timeout" for group in groups):
        for wait in failed:
            yield from _queued_behind(wait)


def _queued_behind(wait: Wait) -> list[Wait]:
    later: dict[int, Wait] = {}
    for rank, queue, _ in wait.waiters:
        for call in queue.calls:
            if call.sequence <= wait.sequence:
                continue
            if call.sequence not in later:
                later[call.sequence] = dataclasses.replace(wait, sequence=call.sequence, waiters=[])
            later[call.sequence].waiters.append(Waiter(rank, queue, call))
    return [later[sequence] for sequence in sorted(later)]


def _compare_collective(job: JobIndex, wait: Wait) -> Finding | None:
    cast, is_open = [], False
    for group_rank, rank in enumerate(wait.peers):
        if call := wait.call_of(rank):
            cast.append(Vote(rank, group_rank, call))
        elif rank in job.ranks and job.ranks[rank].state != "exited":
            is_open = True
    culprits, disputes = votes.outvoted(cast), list[str]()
    if not culprits:
        culprits, disputes = votes.most_disputed(cast)
    if not culprits:
        return None
    finding = Finding("mismatch", True, culprits=culprits, notes=votes.list_calls(cast) + disputes)
    finding.cause = f"{votes.disagreeing(culprits, len(cast))} about {describe_wait(wait)}"
    if is_open and not job.snapshot.is_final:
        # The disagreement has stood at least as long as the vote of the first to differ.
        first = max(cast, key=lambda vote: vote.call.age)
        ages = (
            call.age
            for rank, _, call in cast
            if rank != first.rank
            and (first.call.count < 0 or describe_call(call) != describe_call(first.call))
        )
        finding.due_in = votes.voting_time(job.spans_nodes) - max(ages, default=0)
    return finding


def _compare_transfer(wait: Wait) -> Finding | None:
    (peer,) = wait.peers
    ours, theirs = wait.waiters[0].call, wait.call_of(peer)
    if not (ours and theirs and votes.transfers_differ(ours, theirs)):
        return None
    return Finding(
        "mismatch",
        fatal=True,
        culprits={wait.owner, peer},
        cause=f"disagree about rank {wait.owner}'s {describe_wait(wait)}",
        notes=votes.list_calls([Vote(wait.owner, 0, ours), Vote(peer, 0, theirs)]),
    )
