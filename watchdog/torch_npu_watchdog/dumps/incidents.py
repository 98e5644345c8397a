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

from torch_npu_watchdog.board.records import INCIDENT_SCHEMA, Snapshot
from torch_npu_watchdog.diagnosis import diagnose
from torch_npu_watchdog.dumps import loading, recorder_reader, status_reader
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


@dataclass
class Findings:
    reports: list[Report] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # With files that could not be used.


def default_folder() -> Path:
    if chosen := os.environ.get("TORCH_NPU_INCIDENT_DIR", "").strip():
        return Path(chosen)
    private = private_root()
    if os.path.lexists(private):
        info = private.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
            raise UnreadableError(f"{private} is a link or belongs to someone else")
    return private / "incidents"


def files_of_latest_job(folder: Path) -> list[Path]:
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
    incidents, recordings, statuses = [], [], []
    for path in _find_files(paths, findings.problems):
        try:
            content = loading.load(path)
            keys = content.keys() if isinstance(content, dict) else set()
            if isinstance(content, dict) and "schema" in keys:
                incidents.append(_read_incident(path, content))
            elif isinstance(content, dict) and "last_comm_op" in keys:
                statuses.append(status_reader.read(path, content))
            elif (
                isinstance(content, dict) and "version" in keys and keys & {"entries", "pg_config"}
            ):
                recordings.append(recorder_reader.read(path, content))
            else:
                raise UnreadableError("is not an incident file, a recorder dump or a status file")
        except UnreadableError as error:
            findings.problems.append(f"{path} {error}")

    for copies in _group(incidents, lambda each: (each[0].job, each[0].number)):
        findings.reports.append(_explain_incident(copies))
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


def _read_verdict(content: dict[Any, Any]) -> Report:
    def ranks(name: str) -> list[int]:
        return [loading.checked_rank(rank, name) for rank in loading.field(content, name, list, [])]

    summary = loading.field(content, "summary", str, "")
    return Report(
        loading.field(content, "kind", str),
        loading.field(content, "fatal", bool, False),
        ranks("culprit_ranks"),
        ranks("suspect_ranks"),
        summary,
        loading.field(content, "report", str, summary),
    )


def _diagnose(snapshot: dict[str, Any]) -> Report:
    try:
        # Some writers leave half a character, which no encoder takes.
        text = json.dumps(snapshot, ensure_ascii=False).encode(errors="replace")
        verdict = diagnose(msgspec.json.decode(text, type=Snapshot))
    except (RecursionError, ValueError) as error:
        raise UnreadableError(f"has evidence that cannot be judged ({error})") from None
    return _read_verdict(vars(verdict))


def _read_incident(path: Path, content: dict[Any, Any]) -> tuple[Report, dict[str, Any]]:
    schema = loading.field(content, "schema", int)
    if schema != INCIDENT_SCHEMA:
        advice = ": upgrade it" if schema > INCIDENT_SCHEMA else ""
        raise UnreadableError(
            f"has schema {schema}, and this torch-npu reads {INCIDENT_SCHEMA}{advice}"
        )
    stored = _read_verdict(content)
    stored.files = [str(path)]
    stored.run_id = loading.field(content, "run_id", str, "")
    stored.job = loading.field(content, "job", str, "") or str(path)
    stored.number = loading.field(content, "number", int, 0)
    stored.time = loading.field(content, "time", int, 0)
    stored.resolved = loading.field(content, "resolved", bool, False)
    evidence = loading.field(content, "evidence", dict, {})
    loading.field(evidence, "ranks", list, [])
    return stored, evidence


def _explain_incident(copies: list[tuple[Report, dict[str, Any]]]) -> Report:
    """Diagnose the best evidence among the nodes' files of one incident."""

    def completeness(copy: tuple[Report, dict[str, Any]]) -> tuple[bool, int]:
        ranks = copy[1].get("ranks") or []
        heard = [each for each in ranks if isinstance(each, dict) and each.get("groups")]
        return copy[0].fatal, len(heard)

    report, evidence = max(copies, key=completeness)
    stored = [(copy.files[0], _kind_and_culprits(copy), copy.summary) for copy, _ in copies]
    try:
        if not evidence.get("ranks"):
            raise UnreadableError("has no evidence")
        # Nodes once talked through the job's store. No rule knows of its loss any more.
        if loading.field(evidence, "store", dict, {}).get("state", "ok") != "ok":
            raise UnreadableError("was judged without the other nodes' evidence")
        verdict = _diagnose(evidence)
        if not verdict.kind:
            raise UnreadableError("has evidence in which this torch-npu finds no fault")
        for name in ("kind", "fatal", "culprit_ranks", "suspect_ranks", "summary", "report"):
            setattr(report, name, getattr(verdict, name))
    except UnreadableError as error:
        report.notes.append(f"This is the stored verdict, as the file {error}.")
    differing = {
        gist: (file, summary)
        for file, gist, summary in stored
        if gist != _kind_and_culprits(report)
    }
    report.notes += [f"{file} says instead: {summary}" for file, summary in differing.values()]
    report.resolved = not report.fatal and any(copy.resolved for copy, _ in copies)
    report.files = [file for file, _, _ in stored]
    return report


def _kind_and_culprits(report: Report) -> Hashable:
    return report.kind, tuple(report.culprit_ranks)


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
