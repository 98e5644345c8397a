"""Writes incident files."""

import time
from pathlib import Path

import msgspec

from torch_npu_watchdog import files
from torch_npu_watchdog.board.records import Incident, KeptVerdict, Snapshot
from torch_npu_watchdog.diagnosis import Verdict
from torch_npu_watchdog.settings import Settings
from torch_npu_watchdog.text import encodable, printable


def make_incident(
    verdict: Verdict, evidence: Snapshot, settings: Settings, job: str, number: int
) -> Incident:
    """A verdict with its evidence, stamped with the job and the time."""
    return Incident(
        kind=verdict.kind,
        fatal=verdict.fatal,
        culprit_ranks=verdict.culprit_ranks,
        suspect_ranks=verdict.suspect_ranks,
        summary=verdict.summary,
        report=verdict.report,
        run_id=encodable(settings.run_id or job),
        job=job,
        number=number,
        time=time.time(),
        evidence=evidence,
    )


def incident_folder(settings: Settings) -> Path:
    """Creates the folder for incident files, and returns it."""
    if settings.incident_folder:
        return files.create_folders(Path(settings.incident_folder))
    return files.create_private_folder(settings.temporary, "incidents")


def write(
    incident: Incident, settings: Settings, job: str, node: object, replace: bool = True
) -> Path | None:
    """Writes a node's incident file, and returns its path.

    None if the file was there and is kept. `job` is the caller's own, and not a peer's word.
    """
    path = incident_folder(settings) / f"incident-{job}-{incident.number}-node{node}.json"
    return path if files.write_whole(path, msgspec.json.encode(incident), replace) else None


def message(incident: Incident, path: Path | None) -> str:
    """What is printed and raised: the report, and where its file is."""
    report = printable(incident.report, keep_newlines=True)
    return f"{report}\n  Incident file: {printable(str(path))}" if path else report


def as_kept(incident: Incident, message: str, processes: list[int]) -> KeptVerdict:
    """An incident in the form in which a node keeps its fatal verdict."""
    fields = msgspec.structs.asdict(incident.without_evidence())
    return KeptVerdict(**fields, message=message, processes=processes)
