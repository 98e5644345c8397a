"""From a snapshot to a verdict: a pure function, the same for a live job and for its files."""

from dataclasses import dataclass, field

from torch_npu_watchdog.board.records import Snapshot
from torch_npu_watchdog.diagnosis import dead, mismatch, report, silent, straggler, stuck
from torch_npu_watchdog.diagnosis.finding import Finding
from torch_npu_watchdog.diagnosis.index import JobIndex

__all__ = ["Verdict", "diagnose"]

# Strongest first.
_RULES = (
    dead.find_reported_fault,
    mismatch.find_mismatch,
    dead.find_dead,
    silent.find_silent,
    stuck.find_stuck,
    silent.find_missing_evidence,
    straggler.find_straggler,
)


@dataclass
class Verdict:
    kind: str = ""  # Empty if nothing is wrong.
    fatal: bool = False
    due_in: float = 0  # Until it should be reported, if nothing changes.
    culprit_ranks: list[int] = field(default_factory=list)
    suspect_ranks: list[int] = field(default_factory=list)
    summary: str = ""
    report: str = ""  # Safe to print.
    histories_wanted: list[int] = field(default_factory=list)  # Ranks whose calls would say more.


def diagnose(snapshot: Snapshot) -> Verdict:
    """Says what is wrong with a job, and whose fault it is.

    Only proof is fatal before a timeout. Raises ValueError if the snapshot is malformed.
    """
    job = JobIndex(snapshot)
    finding = _strongest(job)
    if finding is None:
        return Verdict()
    return Verdict(
        finding.kind,
        finding.fatal,
        max(finding.due_in, 0),
        sorted(finding.culprits),
        sorted(finding.suspects),
        report.summarize(finding),
        report.write(job, finding),
        finding.histories_wanted,
    )


def _strongest(job: JobIndex) -> Finding | None:
    # Its groups fail and its peers wait by design, so only a rank's own word counts.
    if any(rank.paused for rank in job.ranks.values()):
        return dead.find_reported_fault(job)
    warning = early = None
    for rule in _RULES:
        found = rule(job)
        if found is None:
            continue
        if found.fatal:
            return found
        # A frozen rank is stalled too, and should not be called that while its warning is near.
        is_explained = early is not None and early.kind in ("frozen", "unreachable")
        if found.due_in <= 0 and warning is None and not is_explained:
            warning = found
        elif early is None:
            early = found
    return warning or early
