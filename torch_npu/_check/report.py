"""Merges the ranks' logs into one list of findings by source line, with the worst first."""

import itertools
from collections.abc import Sequence
from typing import get_args

import msgspec

from torch_npu._check import remedies
from torch_npu._check.log import Frame, Kind, Occurrences, ProcessLog, Stack

CARD_MEMORY = 64 << 30  # Of an Ascend 910B1, 910B2 or 910B3.
FAILING: tuple[Kind, ...] = ("refused", "race", "memory")


class Location(msgspec.Struct, frozen=True):
    """A line of Python. A file of `<backward>` marks where the backward pass takes over."""

    file: str
    line: int
    function: str


class Finding(msgspec.Struct):
    """One kind of trouble at one line, on all ranks that have it."""

    kind: Kind
    fails: bool
    location: Location | None
    text: str
    remedy: str
    stack: list[Location]
    earlier_location: Location | None = None
    earlier_stack: list[Location] | None = None
    ranks: list[int] = []
    count: int = 0
    steps: int = 0


class Peak(msgspec.Struct):
    """The most memory that one process's tensors have had on one device."""

    rank: int | None
    pid: int
    device: int
    bytes: int
    location: Location | None


class Report(msgspec.Struct, kw_only=True):
    """What `torch-npu check --json` prints."""

    schema: int = 1
    passed: bool
    exit_status: int
    processes: int
    steps: int
    findings: list[Finding]
    card_memory: int
    peaks: list[Peak]


def summarize(logs: Sequence[ProcessLog], exit_status: int, card_memory: int) -> Report:
    """A job passes if it has used a device, has ended well, and has no finding that fails."""
    merged: dict[object, Finding] = {}
    subjects: dict[object, str] = {}
    for log in logs:
        steps: dict[object, set[int]] = {}
        over = [_too_large(*peak, card_memory) for peak in log.peaks.values()]
        for found in itertools.chain(log.findings, filter(None, over)):
            if found.kind == "synchronization" and not _is_in_step(found, log.steps):
                continue
            if found.kind == "float64" and _is_printing(found.stack):
                continue
            # One call may be several kernels, as matmul is. The first stands for all.
            subject = found.remedy if found.kind in ("refused", "float64") else found.subject
            key = found.kind, subject, location_of(found.stack), location_of(found.earlier or ())
            if subjects.setdefault(key, found.subject) != found.subject:
                continue
            finding = merged.setdefault(key, describe(found))
            finding.count += found.count
            steps.setdefault(key, set()).update(found.steps)
            finding.steps = max(finding.steps, min(len(steps[key]), log.steps))
            if log.rank is not None and log.rank not in finding.ranks:
                finding.ranks.append(log.rank)
    findings = sorted(
        merged.values(), key=lambda each: (get_args(Kind).index(each.kind), -each.count)
    )
    return Report(
        passed=bool(logs) and exit_status == 0 and not any(each.fails for each in findings),
        exit_status=exit_status,
        processes=len(logs),
        steps=max((log.steps for log in logs), default=0),
        findings=findings,
        card_memory=card_memory,
        peaks=[
            Peak(log.rank, log.pid, device, size, location_of(stack))
            for log in logs
            for device, (size, stack) in sorted(log.peaks.items())
        ],
    )


def describe(found: Occurrences) -> Finding:
    """The finding, still without its ranks and counts."""
    text, remedy = remedies.explain(found)
    fails = found.kind in FAILING
    finding = Finding(found.kind, fails, location_of(found.stack), text, remedy, _of(found.stack))
    if found.earlier is not None:
        finding.earlier_location = location_of(found.earlier)
        finding.earlier_stack = _of(found.earlier)
    return finding


def location_of(stack: Stack) -> Location | None:
    """The innermost line that is neither PyTorch's nor ours, or else the innermost of all."""
    frames = [frame for frame in stack if frame.is_users] or stack
    return _of(frames)[-1] if frames else None


def _of(frames: Sequence[Frame]) -> list[Location]:
    return [Location(frame.file, frame.line, frame.function) for frame in frames]


def _is_in_step(found: Occurrences, steps: int) -> bool:
    if steps >= 2:
        return len(found.steps) >= 2
    # A loop that does not train shows only by repeating, as the uploads of Module.to() also do.
    return found.count >= 2 and found.subject != remedies.UPLOAD


def _is_printing(stack: Stack) -> bool:
    """PyTorch's formatter converts to float64, which the script cannot help."""
    return any(frame.file.endswith("/torch/_tensor_str.py") for frame in stack)


def _too_large(size: int, stack: Stack, card_memory: int) -> Occurrences | None:
    if size <= card_memory:
        return None
    return Occurrences(
        "memory",
        "",
        "The tensors need more memory than the card has. They reach their peak here.",
        "Use a smaller batch, activation checkpointing, or more ranks to shard over.",
        stack,
        None,
        count=1,
    )
