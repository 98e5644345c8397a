"""The ``explain`` command: why a job failed, from the files that it left."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from dataclasses import asdict
from pathlib import Path

from torch_npu_watchdog.board.records import MAX_RANKS
from torch_npu_watchdog.cli import options
from torch_npu_watchdog.cli.errors import CommandError
from torch_npu_watchdog.cli.output import show, warn
from torch_npu_watchdog.dumps import incidents
from torch_npu_watchdog.dumps.loading import UnreadableError
from torch_npu_watchdog.text import printable

_FILES_SHOWN = 4
_SOURCES = {"recorder": "Flight-recorder dumps", "status": "Status files"}


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add ``explain`` to a command's subcommands."""
    parser = commands.add_parser(
        "explain",
        help="say which rank made a job fail, from the files that it left",
        description="Give the verdict on incident files, on flight-recorder dumps (ours, PyTorch's"
        " or those of Huawei's package) or on status files. No file can run code. The exit status"
        " is 1 if none could be used.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="files or folders (default: the latest job in the incident folder)",
    )
    parser.add_argument(
        "--world-size",
        type=options.positive_int,
        default=0,
        metavar="N",
        help="how many ranks the job had, which Gloo's dumps do not say",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _run(args: argparse.Namespace) -> int:
    if args.world_size > MAX_RANKS:
        raise CommandError(f"--world-size must be at most {MAX_RANKS}")
    findings = incidents.explain(args.paths or _latest_job(), args.world_size)
    reports, problems = findings.reports, [printable(each) for each in findings.problems]
    if not reports:
        raise CommandError("\n".join(problems))
    for problem in problems:
        warn("explain", problem)
    if args.json:
        most_severe = max(reversed(reports), key=_severity)
        every = {"reports": [asdict(report) for report in reports], "problems": findings.problems}
        show(json.dumps(asdict(most_severe) | every, indent=2))
    else:
        show("\n\n".join(map(_format, reports)))
    return 0


def _latest_job() -> list[Path]:
    try:
        folder = incidents.default_folder()
        files = incidents.files_of_latest_job(folder)
    except (UnreadableError, OSError) as error:
        raise CommandError(printable(str(error))) from None
    if not files:
        raise CommandError(
            f"there is no incident file in {printable(str(folder))}: name the files or their"
            " folder, or set TORCH_NPU_INCIDENT_DIR as the job did"
        )
    return files


def _severity(report: incidents.Report) -> tuple[bool, ...]:
    return bool(report.kind), report.fatal, not report.resolved, report.source == "incident"


def _format(report: incidents.Report) -> str:
    files = report.files[:_FILES_SHOWN]
    if len(report.files) > len(files):
        files.append(f"and {len(report.files) - len(files)} more")
    footer = [*report.notes, f"{_describe_source(report)}:", *(f"  {file}" for file in files)]
    body = printable(report.report.rstrip(), keep_newlines=True)
    return "\n".join([body, "", *map(printable, footer)])


def _describe_source(report: incidents.Report) -> str:
    if report.source in _SOURCES:
        return _SOURCES[report.source]
    text = "A warning that has passed" if report.resolved else "A warning"
    text = "This ended the job" if report.fatal else text
    if report.run_id:
        text += f" (run {report.run_id})"
    with contextlib.suppress(OverflowError, OSError, ValueError):
        if report.time:
            text += time.strftime(" at %Y-%m-%d %H:%M:%S %Z", time.localtime(report.time))
    return f"{text}. From"
