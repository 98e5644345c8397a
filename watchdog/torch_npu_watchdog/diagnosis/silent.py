"""Needed peers from which there is no word."""

from torch_npu_watchdog.diagnosis.finding import (
    WARN_AFTER,
    Finding,
    agreeing,
    describe_wait,
    in_seconds,
)
from torch_npu_watchdog.diagnosis.index import SILENCE, JobIndex, OpState
from torch_npu_watchdog.text import name_ranks


def find_silent(job: JobIndex) -> Finding | None:
    """Frozen ranks and unreachable nodes that hold up an operation."""
    ranks = job.ranks.values()
    frozen = {r.rank: r.silent for r in ranks if r.state == "running" and r.silent >= SILENCE}
    if finding := _needed_peers(job, "frozen", set(frozen)):
        return _after_silence(job, finding, frozen, "had no heartbeat")
    unknown = {r.rank: r.node_silent for r in ranks if r.state == "unknown"}
    quiet = {rank for rank, silent in unknown.items() if silent >= SILENCE}
    if job.snapshot.is_connected and (finding := _needed_peers(job, "unreachable", quiet)):
        finding.culprits = job.with_whole_nodes(finding.culprits)
        if 2 * len(quiet) > len(job.ranks):
            finding.notes.append("Most of the job is silent, so this node may be the one cut off")
        return _after_silence(job, finding, unknown, "not answered")
    return None


def find_missing_evidence(job: JobIndex) -> Finding | None:
    """A rank has left no dump, or its monitor has never been reached."""
    if job.snapshot.is_connected and not job.snapshot.is_final:
        return None
    unknown = {rank.rank for rank in job.ranks.values() if rank.state == "unknown"}
    finding = _needed_peers(job, "unreachable", unknown)
    if finding is None:
        return None
    wait = max(finding.waits, key=lambda wait: wait.waited)
    finding.fatal = job.has_timed_out or any(wait.has_failed for wait in finding.waits)
    if job.snapshot.is_final:
        finding.cause = f"left no record, and may be missing from {describe_wait(wait)}"
        return finding
    finding.culprits, finding.suspects = set(), finding.culprits
    if finding.fatal:
        finding.due_in = 2 * SILENCE - job.snapshot.age  # A monitor may be starting.
    else:
        finding.due_in = job.snapshot.stall_limit - wait.waited
    finding.cause = (
        f"because {describe_wait(wait)} is unfinished, and the monitor of "
        f"{name_ranks(finding.suspects)} has never been reached"
    )
    return finding


def _needed_peers(job: JobIndex, kind: str, quiet: set[int]) -> Finding | None:
    finding = Finding(kind)
    for wait in job.waits if quiet else ():
        peers = quiet.intersection(wait.peers)
        if needed := {peer for peer in peers if wait.state_of(peer) != OpState.COMPLETED}:
            finding.culprits |= needed
            finding.waits.append(wait)
    return finding if finding.culprits else None


def _after_silence(job: JobIndex, finding: Finding, silence: dict[int, float], how: str) -> Finding:
    longest, limit = max(silence[rank] for rank in finding.culprits), job.snapshot.heartbeat_limit
    finding.fatal = job.has_timed_out or 0 < limit <= longest
    if not finding.fatal:
        finding.due_in = min(limit or WARN_AFTER, WARN_AFTER) - longest
    finding.cause = (
        f"{agreeing(finding.culprits, 'has', 'have')} {how} for {in_seconds(longest)}, "
        f"holding up {describe_wait(finding.waits[0])}"
    )
    return finding
