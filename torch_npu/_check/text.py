"""A report, for a terminal."""

import os
import textwrap
from collections.abc import Iterator

from torch_npu._check.report import Finding, Location, Report
from torch_npu_watchdog.text import name_ranks, printable

_TITLES = {
    "refused": "A card would refuse this",
    "race": "Data race",
    "memory": "Out of memory",
    "fallback": "Falls back to the CPU",
    "synchronization": "The host waits inside the step",
    "float64": "float64",
}


def format_report(report: Report) -> str:
    """The findings, the memory, and the answer last."""
    parts = [format_finding(finding, report.steps) for finding in report.findings]
    if report.peaks:
        parts.append("\n".join(_memory(report)))
    return "\n\n".join([*parts, " ".join(_answer(report))])


def format_finding(finding: Finding, steps: int = 0) -> str:
    """Where, what, how often, and the remedy."""
    title = f"{'error' if finding.fails else 'slow'}: {_TITLES[finding.kind]}"
    what = finding.text.removeprefix("Data race: ")
    details = [what[0].upper() + what[1:] if finding.kind == "race" else what]
    if finding.earlier_stack is not None:
        details.append(f"The earlier access is at {_place(finding.earlier_location)}.")
    if node := next((each for each in finding.stack if each.line == 0), None):
        details.append(f"This happens in the backward pass, in {node.function}.")
    if often := ", ".join(_frequency(finding, steps)):
        details.append(f"Seen {often}.")
    details.append(f"Remedy: {finding.remedy}")
    lines = [f"{_place(finding.location)}: {title}", *map(_indented, details)]
    return printable("\n".join(lines), keep_newlines=True)


def _indented(text: str) -> str:
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ", **options)  # type: ignore[arg-type]


def _frequency(finding: Finding, steps: int) -> Iterator[str]:
    if finding.count and finding.kind != "memory":
        yield _count(finding.count, "time")
    if finding.steps:
        yield f"in {finding.steps} of {_count(steps, 'step')}"
    if finding.ranks:
        yield f"on {name_ranks(finding.ranks)}"


def _place(location: Location | None) -> str:
    if location is None or location.line == 0:
        return "(no Python line)"
    file = location.file.removeprefix(os.getcwd() + os.sep)
    return printable(f"{file}:{location.line}")


def _memory(report: Report) -> Iterator[str]:
    yield f"Peak memory of tensors, against the card's {_size(report.card_memory)}:"
    for peak in report.peaks:
        owner = f"process {peak.pid}" if peak.rank is None else f"rank {peak.rank}"
        share = f"{_size(peak.bytes)} ({peak.bytes / report.card_memory:.0%})"
        yield f"  {owner}, npu:{peak.device}: {share}, at {_place(peak.location)}"


def _answer(report: Report) -> Iterator[str]:
    errors = sum(finding.fails for finding in report.findings)
    slow = len(report.findings) - errors
    yield "Passed:" if report.passed else "Failed:"
    if report.processes:
        yield f"{_count(errors, 'finding')} would fail on a card, and {slow} would be slow."
        yield f"That covers {_count(report.steps, 'step')} on the host driver."
    else:
        yield "no process of the command used an npu device, so nothing was checked."
    if report.exit_status:
        yield f"The command ended with status {report.exit_status}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:.1f} {name}"
