"""Finds the files that jobs left behind, and makes one report of each incident in them."""

import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from torch_npu_watchdog.board.records import Snapshot
from torch_npu_watchdog.diagnosis import Verdict, diagnose
from torch_npu_watchdog.dumps import incident_reader, loading, recorder_reader, status_reader
from torch_npu_watchdog.dumps.incident_reader import IncidentFile
from torch_npu_watchdog.dumps.loading import UnreadableError
from torch_npu_watchdog.dumps.model import Dump, to_snapshot
from torch_npu_watchdog.files import private_root
from torch_npu_watchdog.text import name_ranks

_INCIDENT_NAME = re.compile(r"incident-(?P<job>.+)-\d+-node[0-9a-f]+\.json")
_FOLDER_DEPTH = 2  # Enough for <node>/trace-<job>/<dump>.
_T = TypeVar("_T")


@dataclass
class Report:
    kind: str  # Empty if nothing is wrong.
    fatal: bool
    culprit_ranks: list[int]
    suspect_ranks: list[int]
    summary: str
    report: str
    source: str = "incident"  # Or "recorder" or "status".
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Only incident files have these.
    run_id: str = ""
    job: str = ""
    number: int = 0
    time: int = 0
    resolved: bool = False
    world_size: int = 0  # 0 if the evidence does not tell.


@dataclass
class Findings:
    reports: list[Report] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # With files that could not be used.


def default_folder() -> Path:
    """Where jobs with this environment write their incident files."""
    if chosen := os.environ.get("TORCH_NPU_INCIDENT_DIR", "").strip():
        return Path(chosen)
    private = private_root()
    if os.path.lexists(private):
        info = private.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
            raise UnreadableError(f"{private} is a link or belongs to someone else")
    return private / "incidents"


def files_of_latest_job(folder: Path) -> list[Path]:
    """The incident files of the job that wrote to the folder last."""
    files = [
        (path.lstat().st_mtime, name["job"], path)
        for path in sorted(folder.glob("incident-*.json"))
        if (name := _INCIDENT_NAME.fullmatch(path.name))
    ]
    latest = max(files)[1] if files else None
    return [path for _, job, path in files if job == latest]


def explain(paths: Iterable[Path], world_size: int = 0) -> Findings:
    """Read files and folders. A file that cannot be used is a problem, and hides no other."""
    findings = Findings()
    incidents: dict[Path, IncidentFile] = {}
    recordings, statuses = [], []
    for path in _find_files(paths, findings.problems):
        try:
            content = loading.load(path)
            content = content if isinstance(content, dict) else {}
            if "schema" in content:
                incidents[path] = incident_reader.read(content)
            elif "last_comm_op" in content:
                statuses.append(status_reader.read(path, content))
            elif "version" in content and content.keys() & {"entries", "pg_config"}:
                recordings.append(recorder_reader.read(path, content))
            else:
                raise UnreadableError("is not an incident file, a recorder dump or a status file")
        except UnreadableError as error:
            findings.problems.append(f"{path} {error}")

    for copies in _group(incidents, lambda p: (incidents[p].job or p, incidents[p].number)):
        findings.reports.append(_explain_incident({path: incidents[path] for path in copies}))
    findings.reports.sort(key=lambda report: (report.time, report.job, report.number))
    # The dumps that came with a fatal incident would tell the same story less well.
    told = {f"trace-{report.job}" for report in findings.reports if report.fatal}
    recordings = [dump for dump in recordings if dump.path.parent.name not in told]
    for source, jobs in (
        ("recorder", _recorded_jobs(recordings)),
        ("status", _status_jobs(statuses)),
    ):
        for dumps in jobs:
            try:
                findings.reports.append(_explain_dumps(source, dumps, world_size))
            except UnreadableError as error:
                findings.problems.append(f"{dumps[0].path} or a file of its job {error}")
    return findings


def _find_files(paths: Iterable[Path], problems: list[str]) -> list[Path]:
    files = []
    for path in paths:
        found = list(_search(path, _FOLDER_DEPTH, problems)) if os.path.isdir(path) else [path]
        if not found:
            problems.append(f"{path} holds no incident file, recorder dump or status file")
        files += found
    return list({os.path.realpath(path): path for path in files}.values())


def _search(folder: Path, depth: int, problems: list[str]) -> Iterator[Path]:
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        if depth == _FOLDER_DEPTH:
            problems.append(f"{folder} cannot be read: {error.strerror}")
        return
    for path in children:
        if os.path.isdir(path):
            yield from _search(path, depth - 1, problems) if depth else ()
        elif os.path.isfile(path) and _may_be_ours(path):
            yield path


def _may_be_ours(path: Path) -> bool:
    if path.match("incident-*.json") or status_reader.NAME.fullmatch(path.name):
        return True
    if not recorder_reader.NAME.fullmatch(path.name) or path.name.startswith("."):
        return False
    if re.search("trace|rank|dump", path.name):
        return True
    # The user chooses a dump's prefix. Pickled or not, it names its keys early on.
    try:
        with path.open("rb") as file:
            return re.search(b"pg_config|collective_seq_id", file.read(4096)) is not None
    except OSError:
        return False


def _group(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _report(verdict: Verdict | IncidentFile) -> Report:
    return Report(
        verdict.kind,
        verdict.fatal,
        verdict.culprit_ranks,
        verdict.suspect_ranks,
        verdict.summary,
        verdict.report or verdict.summary,
    )


def _diagnose(snapshot: dict[str, Any]) -> Report:
    try:
        # Some writers leave half a character, which no encoder takes.
        text = json.dumps(snapshot, ensure_ascii=False).encode(errors="replace")
        return _report(diagnose(msgspec.json.decode(text, type=Snapshot)))
    except (RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(f"has evidence that cannot be judged ({error})") from None


def _diagnose_again(incident: IncidentFile) -> Report:
    if not incident.evidence or not incident.ranks:
        raise UnreadableError("has no evidence")
    # Released versions talked through the job's store, and no rule knows of its loss.
    store = incident.evidence.get("store")
    if isinstance(store, dict) and store.get("state", "ok") != "ok":
        raise UnreadableError("was judged without the other nodes' evidence")
    if not (report := _diagnose(incident.evidence)).kind:
        raise UnreadableError("has evidence in which this torch-npu finds no fault")
    return report


def _explain_incident(copies: dict[Path, IncidentFile]) -> Report:
    """Diagnose the best evidence among the nodes' files of one incident."""

    def completeness(path: Path) -> tuple[bool, int]:
        copy = copies[path]
        heard = [each for each in copy.ranks if isinstance(each, dict) and each.get("groups")]
        return copy.fatal, len(heard)

    best = copies[path := max(copies, key=completeness)]
    try:
        report = _diagnose_again(best)
    except UnreadableError as error:
        report = _report(best)
        report.notes.append(f"This is the stored verdict, as the file {error}.")
    report.run_id, report.job = best.run_id, best.job or str(path)
    report.number, report.time = best.number, int(best.time)
    report.resolved = not report.fatal and any(copy.resolved for copy in copies.values())
    # A monitor lists every rank, with its pid. Ranks that wait to meet list only each other.
    if all(isinstance(each, dict) and each.get("pid") for each in best.ranks):
        report.world_size = len(best.ranks)
    report.files = list(map(str, copies))
    stored = {(each.kind, *each.culprit_ranks): path for path, each in copies.items()}
    stored.pop((report.kind, *report.culprit_ranks), None)
    report.notes += [f"{path} says instead: {copies[path].summary}" for path in stored.values()]
    return report


def _recorded_jobs(dumps: list[Dump]) -> Iterator[list[Dump]]:
    """Dumps are of one job, wherever they lie, unless a rank has several."""

    def our_job(dump: Dump) -> str:
        return dump.path.parent.name if dump.path.parent.name.startswith("trace-") else ""

    def pattern(dump: Dump) -> Hashable:
        return recorder_reader.NAME.sub(r"\g<prefix>*\g<suffix>", dump.path.name)

    def split(
        dumps: list[Dump], keys: Sequence[Callable[[Dump], Hashable]]
    ) -> Iterator[list[Dump]]:
        if keys and len({dump.rank for dump in dumps}) < len(dumps):
            for part in _group(dumps, keys[0]):
                yield from split(part, keys[1:])
        else:
            yield dumps

    for job in _group(dumps, our_job):
        yield from split(job, [pattern, lambda dump: dump.path.parent])


def _status_jobs(dumps: list[Dump]) -> Iterator[list[Dump]]:
    """Status files pile up over restarts, so each rank's newest comes last."""

    def part(dump: Dump, name: str) -> str:
        return status_reader.NAME.sub(rf"\g<{name}>", dump.path.name)

    for job in _group(dumps, lambda dump: (part(dump, "master"), dump.world_size)):
        yield sorted(job, key=lambda dump: int(part(dump, "ms")))


def _explain_dumps(source: str, given: list[Dump], world_size: int) -> Report:
    dumps = sorted({dump.rank: dump for dump in given}.values(), key=lambda dump: dump.rank)
    dumps[0].world_size = max(dumps[0].world_size, world_size)
    snapshot = to_snapshot(dumps)
    report = _diagnose(snapshot)
    report.source = source
    report.files = [str(dump.path) for dump in dumps]
    if not report.kind:
        report.summary = report.report = "no fault found in these files"
    if not any(group.collectives or group.transfers for dump in dumps for group in dump.groups):
        report.notes.append("They record no operation. Was the recorder on?")
    if len(dumps) < len(given):
        report.notes.append("Some ranks have several files; only the last of each was used.")
    if missing := [each["rank"] for each in snapshot["ranks"] if each.get("state") == "unknown"]:
        report.notes.append(f"There is no file from {name_ranks(missing)}.")
    groups = [group for dump in dumps for group in dump.groups]
    if not world_size and any(group.name == "0" and not group.members for group in groups):
        report.notes.append(
            "These files do not say how many ranks the job had, so a rank above"
            f" {snapshot['ranks'][-1]['rank']} that left none may be the culprit."
            " Give --world-size."
        )
    if report.kind == "hung" and not all(dump.has_arguments for dump in dumps):
        report.notes.append(
            "These files hold no root, reduction or split. The ranks may disagree about one of"
            " those, with nothing wrong in the links."
        )
    if waiting := [dump.rank for dump in dumps if dump.waits_elsewhere]:
        report.notes.append(
            f"An unfinished send or receive of {name_ranks(waiting)} names no peer, so that wait"
            " could not be followed."
        )
    for dump in [dump for dump in dumps if dump.exception.strip()][:3]:
        report.notes.append(f"Rank {dump.rank} reported: {dump.exception.strip()[:300]}")
    return report
