"""Follows waits, across groups, to the ranks that wait for nobody, or around a cycle."""

from collections import defaultdict

from torch_npu_watchdog.board.records import RankState
from torch_npu_watchdog.diagnosis.finding import (
    WARN_AFTER,
    Finding,
    agreeing,
    describe_wait,
    in_seconds,
)
from torch_npu_watchdog.diagnosis.index import SILENCE, JobIndex, OpState, Wait, latest_call
from torch_npu_watchdog.text import name_ranks

# After a timeout, every rank gets this long to report where it stands.
_REPORT_TIME = 0.15
_JUST_COME = 0.05  # As a share of how long the others have waited.

# A rank, and whether its background threads are meant. Its foreground does not wait with them.
_RankThread = tuple[int, bool]


class _WaitGraph:
    """Threads point to the operations that they wait for, and those to the threads that they lack.

    Going through operations keeps the edges linear in the ranks.
    """

    def __init__(self, job: JobIndex) -> None:
        self.lacks: dict[Wait, list[_RankThread]] = {}  # In the order in which they were reached.
        self.held: dict[_RankThread, list[Wait]] = {}
        self.roots: dict[int, Wait] = {}  # Each with an operation that lacks it.
        self.meets_unknown = False
        self._job = job
        self._running: dict[_RankThread, list[tuple[Wait, bool]]] = defaultdict(list)
        for wait in job.waits:
            for rank, queue, call in wait.waiters:
                # With later calls from its rank, a listener is not what holds the rank up.
                if queue.listens and latest_call(rank) is not call:
                    continue
                # One that has not started is itself behind another wait of its rank.
                if queue.started >= wait.sequence:
                    self._running[rank.rank, queue.background].append((wait, queue.awaited))

    def follow(self, start: Wait) -> None:
        stack = [start]
        while stack:
            wait = stack.pop()
            if wait in self.lacks:
                continue
            self.lacks[wait] = []
            for peer in wait.peers:
                rank = self._job.ranks.get(peer)
                if rank is not None and rank.state == "unknown":
                    self.meets_unknown = True
                elif (part := wait.state_of(peer)) < OpState.STARTED:
                    theirs = wait.queue_of(peer)
                    thread = peer, wait.is_background or bool(theirs and theirs.background)
                    self.lacks[wait].append(thread)
                    onward = self._held_by(thread, part)
                    stack += onward
                    if not onward:
                        self.roots.setdefault(peer, wait)

    def cycle(self) -> set[_RankThread]:
        """What is left once all is removed that nothing points to, or that points to nothing."""
        threads = set(self.held)
        while True:
            awaited = {wait for thread in threads for wait in self.held[thread]}
            onward = {wait for wait in awaited if not threads.isdisjoint(self.lacks[wait])}
            lacked = threads & {thread for wait in onward for thread in self.lacks[wait]}
            left = {thread for thread in lacked if not onward.isdisjoint(self.held[thread])}
            if left == threads:
                return left
            threads = left

    def _held_by(self, thread: _RankThread, part: OpState) -> list[Wait]:
        """A missing call is held up only if the thread is; an enqueued one, by any stream."""
        rank = self._job.ranks.get(thread[0])
        if not self.held.setdefault(thread, []) and rank is not None:
            running = self._running[thread]
            is_blocked = thread[1] or rank.blocked or any(wait.has_failed for wait, _ in running)
            self.held[thread] = [
                wait
                for wait, is_awaited in running
                if part == OpState.ENQUEUED or (is_blocked and is_awaited)
            ]
        return self.held[thread]


def find_stuck(job: JobIndex) -> Finding | None:
    """A stalled rank, a deadlock, or an operation that all have started and that hangs."""
    if not job.waits:
        return None
    timed_out, limit = job.has_timed_out, job.snapshot.stall_limit
    longest = max(job.waits, key=lambda wait: _urgency(wait, limit))
    graph = _WaitGraph(job)
    graph.follow(longest)
    for wait in job.waits:
        is_due = wait.has_timed_out if timed_out else wait.waited >= min(longest.waited - 1, limit)
        if is_due and wait.is_background == longest.is_background:
            graph.follow(wait)

    finding = Finding("stalled", timed_out, limit - longest.waited, waits=list(graph.lacks))
    if graph.roots:
        _blame_roots(job, graph, finding)
        roots = (job.ranks.get(rank) for rank in graph.roots)
        finding.due_in += min(_own_wait(rank, longest.waited) if rank else 0 for rank in roots)
        if longest.waited > 0:
            finding.cause += ", which timed out after " if timed_out else " for "
            finding.cause += in_seconds(longest.waited)
    elif cycle := graph.cycle():
        finding.kind, finding.culprits = "deadlock", {rank for rank, _ in cycle}
        ages = (max(wait.waited for wait in graph.held[thread]) for thread in cycle)
        finding.due_in = WARN_AFTER - min(longest.waited, *ages)
        finding.cause = "wait for each other" + ", and timed out" * timed_out
    elif graph.meets_unknown:
        return None
    elif timed_out and not job.snapshot.is_final and (late := _late_ranks(finding.waits[-1])):
        finding.culprits, wait = late, finding.waits[-1]
        finding.cause = (
            f"came to {describe_wait(wait)} only as it timed out after {in_seconds(wait.waited)}"
        )
    else:
        _call_hung(finding, limit)
    if timed_out:
        finding.due_in = _evidence_due_in(job, finding)
    return finding


def _urgency(wait: Wait, stall_limit: float) -> tuple[bool, bool, float]:
    """A wait in the background gives way to a long one in the foreground.

    One group's timeout fails the others too, so it also matters whose own time is up.
    """
    if wait.is_background:
        presses = wait.has_timed_out and 0 < wait.waiters[0].queue.timeout <= wait.waited
    else:
        presses = wait.has_timed_out or wait.waited >= min(WARN_AFTER, stall_limit)
    return wait.has_timed_out, presses, wait.waited


def _blame_roots(job: JobIndex, graph: _WaitGraph, finding: Finding) -> None:
    """A rank that waits where this job cannot follow may be a victim, and is only a suspect."""
    known = [job.ranks[rank] for rank in graph.roots if rank in job.ranks]
    elsewhere = {rank.rank for rank in known if rank.waits_elsewhere}
    unfollowed = {rank.rank for rank in known if _waits_in_another_backend(rank)} - elsewhere
    # With nobody else missing, whom it waits for is among those who wait for it.
    finding.culprits = graph.roots.keys() - elsewhere - unfollowed or unfollowed
    finding.suspects = graph.roots.keys() - finding.culprits
    absent = finding.culprits or finding.suspects
    wait = graph.roots[min(absent)]
    finding.cause = (
        f"because {name_ranks(absent)}, waiting elsewhere, " * (not finding.culprits)
        + f"{agreeing(absent, 'has', 'have')} not {'joined' if wait.is_joining else 'reached'} "
        + f"the other end of rank {wait.owner}'s " * (wait.owner >= 0)
        + describe_wait(wait)
    )


def _own_wait(rank: RankState, latest_seconds: float) -> float:
    """How much of that time it was itself waiting, as a pipeline's stage does for its input."""
    queues = (queue for group in rank.groups for queue in group.queues if not queue.background)
    ended = filter(None, (queue.call(queue.completed) for queue in queues))
    return max([0, *(call.waited - max(call.age - latest_seconds, 0) for call in ended)])


def _waits_in_another_backend(rank: RankState) -> bool:
    innermost = rank.stack.partition("File ")[2].partition("\n")[0]
    return not rank.blocked and "/distributed_c10d.py" in innermost


def _late_ranks(wait: Wait) -> set[int]:
    calls = ((peer, wait.call_of(peer)) for peer in wait.peers)
    return {peer for peer, call in calls if call and 0 < call.age < _JUST_COME * wait.waited}


def _call_hung(finding: Finding, stall_limit: float) -> None:
    finding.kind = "hung"
    # The last that was reached is the one that all its ranks have started.
    wait = finding.waits[-1]
    finding.suspects = {peer for peer in wait.peers if wait.state_of(peer) < OpState.COMPLETED}
    if wait.owner >= 0:
        finding.suspects.add(wait.owner)
    # The others may have waited long for a rank that has only just come.
    for call in filter(None, map(wait.call_of, wait.peers)):
        finding.due_in = max(finding.due_in, stall_limit - call.age)
    finding.cause = f"because every rank has started {describe_wait(wait)} and it does not end"


def _evidence_due_in(job: JobIndex, finding: Finding) -> float:
    """How long a verdict after a timeout should still wait for its evidence."""
    if job.snapshot.is_final:
        return 0
    failed_for = max(group.failed_for for rank in job.ranks.values() for group in rank.groups)
    due_in = _REPORT_TIME - failed_for
    for rank in map(job.ranks.get, finding.culprits | finding.suspects):
        if rank and rank.state == "running" and rank.silent > 3 * _REPORT_TIME:
            due_in = max(due_in, SILENCE - rank.silent)  # It may turn out to be frozen.
    return due_in
