"""Needed peers that have exited or left. The first is the culprit, and later ones its victims."""

from torch_npu_watchdog.board.records import RankState
from torch_npu_watchdog.diagnosis.finding import Finding, describe_wait
from torch_npu_watchdog.diagnosis.index import SILENCE, JobIndex, OpState, Wait

# A killed rank may have done its part after its last report. Unless the backend confirms that it
# has not, the operation gets this long to show it.
_LAST_REPORT_SECONDS = 2
# A launcher that stops a job signals all its ranks within this time.
_SAME_MOMENT = 0.5
# With its connections lost too, a node that is silent for this long has no rank left.
_NODE_GONE = 1
# Just under the time for which a failed rank waits for a verdict.
_UNEXPLAINED = 3
_FAULTS = {
    "device_error": "got an error from the device",
    "nonfinite": "had NaN in the input of an operation",
}


def find_reported_fault(job: JobIndex) -> Finding | None:
    """Ranks that say themselves that their device has failed, or that they hold NaN."""
    for kind, cause in _FAULTS.items():
        if culprits := {rank.rank for rank in job.ranks.values() if rank.fault == kind}:
            return Finding(kind, fatal=True, culprits=culprits, cause=cause)
    return None


def find_dead(job: JobIndex) -> Finding | None:
    """Ranks that have exited or left while others needed them."""
    finding = Finding("dead", fatal=True)
    missed: set[int] = set()
    for wait in job.waits:
        if peers := [peer for peer in wait.peers if _is_missed(job, peer, wait)]:
            missed.update(peers)
            finding.waits.append(wait)
    survivor_waits = any(not each.rank.ending for wait in finding.waits for each in wait.waiters)

    without_failed_group = {rank for rank in missed if not job.ranks[rank].has_failed_group}
    signalled = {rank for rank in without_failed_group if job.ranks[rank].ending == "signal"}
    causes = without_failed_group - signalled
    # A launcher stops the survivors of a crash, often before they have needed the rank.
    if not causes and (missed or any(rank.ending == "signal" for rank in job.ranks.values())):
        causes = {rank.rank for rank in job.ranks.values() if rank.has_crashed}
    if not causes and survivor_waits and signalled:
        causes = signalled
        finding.due_in = _SAME_MOMENT - min(job.ranks[rank].silent for rank in causes)
    # A group's error usually makes a victim. If nothing has come to explain it, it was the first.
    has_all_evidence = all(rank.state != "unknown" for rank in job.ranks.values())
    if not causes and survivor_waits and has_all_evidence and not job.has_timed_out:
        causes = {
            rank
            for rank in missed
            if any(group.failed_for >= _UNEXPLAINED for group in job.ranks[rank].groups)
        }
    if not causes:
        return None

    finding.culprits = job.with_whole_nodes(_earliest(job, causes))
    frozen = (r.rank for r in job.ranks.values() if r.state == "running" and r.silent >= SILENCE)
    finding.suspects = causes.union(frozen) - finding.culprits
    finding.cause = _describe_exit(job.ranks[min(finding.culprits)])
    if finding.waits:
        finding.cause += f" before finishing {describe_wait(finding.waits[0])}"
    return finding


def _is_missed(job: JobIndex, number: int, wait: Wait) -> bool:
    peer = job.ranks.get(number)
    if peer is None:
        return False
    if peer.state == "unknown":
        if not (wait.has_failed and job.snapshot.is_connected) or job.has_timed_out:
            return False
        # Since the failure, because its monitor may have been restarted, and be about to answer.
        failed_for = max(wait.group.views[each.rank.rank].failed_for for each in wait.waiters)
        since = max(failed_for, *(each.rank.silent for each in wait.waiters))
        return min(peer.node_silent, since) >= _NODE_GONE
    view = wait.group.views.get(number)
    has_left = view is not None and view.state == "left"
    if (not has_left and peer.state != "exited") or wait.state_of(number) == OpState.COMPLETED:
        return False
    # Where its record has a gap, it may have done its part since the waiter's last report.
    has_gap = view is None or (view.lacks_transfers and wait.kind != "collective")
    has_ended = (has_left or peer.ending == "finished") and (not has_gap or job.snapshot.is_final)
    is_sure = has_ended or wait.has_failed or wait.is_joining
    return is_sure or min(wait.waited, peer.silent) >= _LAST_REPORT_SECONDS


def _earliest(job: JobIndex, numbers: set[int]) -> set[int]:
    """Those that went first. An exception right after a kill is taken to follow from it."""
    ranks = [job.ranks[number] for number in numbers]
    first = max(rank.silent for rank in ranks)
    killed = (rank.silent for rank in ranks if not rank.ending and rank.state == "exited")
    first_killed = max(killed, default=-1)
    return {
        rank.rank
        for rank in ranks
        if rank.silent + _SAME_MOMENT >= first
        and not (rank.ending == "exception" and rank.silent < first_killed)
    }


def _describe_exit(rank: RankState) -> str:
    if rank.state == "unknown":
        return "vanished with the rest of the node"
    if rank.ending == "exception":
        return "exited with an exception"
    if rank.ending == "signal":
        return "exited on a signal"
    if rank.ending == "finished" or rank.state != "exited":
        return "exited or destroyed the group"
    return "exited without a word (killed, out of memory or crashed)"
