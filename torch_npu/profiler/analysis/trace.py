"""What one rank's trace says about its device. Times are microseconds after `Trace.base`."""

import bisect
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch_npu.profiler.analysis import chrome, schema
from torch_npu.profiler.analysis.chrome import Event, TraceError

_STEP = re.compile(r"ProfilerStep#(\d{1,18})")


class MergedTraceError(TraceError):
    """The file is a timeline of all ranks, and not one rank's trace."""


class Group(NamedTuple):
    """A process group, with its global ranks."""

    name: str
    ranks: tuple[int, ...]


class Step(NamedTuple):
    """A training step."""

    number: int | None  # None for a whole trace that has no steps.
    start: float
    end: float


class DeviceWork(NamedTuple):
    """A kernel, copy or collective."""

    name: str
    category: str
    device: int
    stream: int
    start: float
    end: float
    launched: float
    operator: int  # The "External id" of the operator that launched it, or 0.


@dataclass(slots=True, eq=False)
class CollectiveCall:
    """One rank's part in a collective or a transfer."""

    kind: str
    group: int  # A key of `Trace.groups`.
    sequence: int
    peer: int | None  # The root, or the other end.
    start: float
    end: float
    succeeded: bool
    input_bytes: int
    split_bytes: list[int]  # Of the input, if its parts differ.
    waited: float | None = None  # Known once it has been matched with the other ranks' parts.


@dataclass
class Trace:
    """What is kept of one trace file."""

    path: Path
    header: dict[str, Any] = field(default_factory=dict)
    base: int = 0  # Microseconds of Unix time, by that rank's clock.
    rank: int | None = None
    world_size: int = 0
    process: int | None = None
    window: tuple[float, float] = (math.inf, -math.inf)  # Of the recording, on the host.
    groups: dict[int, Group] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)  # On the host.
    work: list[DeviceWork] = field(default_factory=list)
    calls: list[CollectiveCall] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def step_at(self, time: float) -> int | None:
        """An index of `steps`. A moment between two steps belongs to the earlier."""
        index = bisect.bisect_right(self.steps, time, key=lambda step: step.start) - 1
        return index if index >= 0 and time < self.steps[-1].end else None

    def device_steps(self) -> list[Step]:
        """The steps, each lasting until the device has done the work launched in it."""
        ends = [step.end for step in self.steps]
        for work in self.work:
            # A receive may be posted long before it is needed.
            if work.name != "hccl::recv" and (index := self.step_at(work.launched)) is not None:
                ends[index] = max(ends[index], work.end)
        steps: list[Step] = []
        for step, end in zip(self.steps, ends, strict=True):
            start = max(step.start, steps[-1].end) if steps else step.start
            steps.append(Step(step.number, start, max(start, end)))
        return steps


def is_communication(work: DeviceWork) -> bool:
    """Whether it is a collective or a transfer between ranks."""
    return work.name.startswith("hccl::")


def load_trace(
    path: Path, step_name: str | None = None, visit: Callable[[Event], None] | None = None
) -> Trace:
    """Steps are PyTorch's, or the ranges called `step_name`. `visit` sees every event."""
    trace = Trace(path)
    launches: dict[int, float] = {}
    damage = None
    is_whole = True
    try:
        for event in chrome.read(path, trace.header):
            if _is_merged(trace.header):
                break
            try:
                _add_event(trace, event, launches, step_name)
                if visit is not None:
                    visit(event)
            except TraceError as error:
                damage = damage or error  # The header may yet explain it.
    except chrome.CutShortError as error:
        if not trace.work or "torch_npu" not in trace.header:
            raise
        is_whole = False
        trace.problems.append(f"{error}. Only its first steps are used")
    if "torch_npu" in trace.header:
        _read_header(trace)
        if damage is not None:
            raise damage
    elif trace.calls:
        raise TraceError(
            "is damaged: it has collectives, but no torch_npu object with their groups"
        )
    _finish_steps(trace, step_name, is_whole)
    return trace


def _add_event(trace: Trace, event: Event, launches: dict[int, float], step: str | None) -> None:
    category = event.get("cat") if event.get("ph") == "X" else None
    if category in ("kernel", "gpu_memcpy"):
        _add_work(trace, event, launches)
    elif category == "privateuse1_runtime":
        launch = schema.parse(event, schema.LaunchEvent)
        launches[launch.args.correlation] = launch.ts
        trace.process = launch.pid
    elif category == "user_annotation":
        _add_step(trace, event, step)
    elif category == "Trace":
        window = schema.parse(event, schema.Span)
        trace.window = window.ts, window.end


def _add_step(trace: Trace, event: Event, step_name: str | None) -> None:
    name = schema.parse(event, schema.Named).name
    numbered = _STEP.fullmatch(name) if step_name is None else None
    if numbered or name == step_name:  # The times of other ranges are not needed.
        span = schema.parse(event, schema.Span)
        trace.steps.append(Step(int(numbered[1]) if numbered else None, span.ts, span.end))


def _add_work(trace: Trace, event: Event, launches: dict[int, float]) -> None:
    span = schema.parse(event, schema.DeviceEvent)
    # If it listens, only a background thread has waited until its end.
    start = span.end if span.args.listens else span.ts
    work = DeviceWork(
        sys.intern(span.name),
        sys.intern(event["cat"]),
        span.args.device,
        span.args.stream,
        start,
        span.end,
        launches.pop(span.args.correlation, start),
        span.args.operator,
    )
    trace.work.append(work)
    if is_communication(work):
        args = schema.parse(event, schema.CollectiveEvent).args
        call = CollectiveCall(
            sys.intern(args.kind),
            args.group,
            args.sequence,
            args.peer,
            work.start,
            work.end,
            succeeded=args.state is None,
            input_bytes=args.element_size * args.input_count,
            split_bytes=[args.element_size * count for count in args.split_counts],
        )
        trace.calls.append(call)


def _is_merged(header: dict[str, Any]) -> bool:
    return isinstance(ours := header.get("torch_npu"), dict) and "merged" in ours


def _read_header(trace: Trace) -> None:
    version = schema.parse(trace.header["torch_npu"], schema.Versioned).version
    if version > schema.TRACE_VERSION:
        raise TraceError(
            f"has version {version} of the format, and this release reads {schema.TRACE_VERSION}"
        )
    if _is_merged(trace.header):
        raise MergedTraceError("is a merged timeline; name the ranks' own traces")
    header = schema.parse(trace.header, schema.Header)
    trace.base = header.base_ns // 1000
    if header.distributed is not None:
        trace.rank, trace.world_size = header.distributed.rank, header.distributed.world_size
    for number in sorted({call.group for call in trace.calls}):
        if (group := header.torch_npu.groups.get(str(number))) is None:
            raise TraceError(
                f"is damaged: it has a collective of group {number}, but no such group"
            )
        trace.groups[number], trace.rank = Group(group.name, group.ranks), group.rank
    if dropped := header.torch_npu.dropped:
        trace.problems.append(f"lacks {dropped} kernels or copies that could not be timed")


def _finish_steps(trace: Trace, step_name: str | None, is_whole: bool) -> None:
    trace.steps.sort(key=lambda step: step.start)
    if step_name is not None:
        if not trace.steps:
            raise TraceError(f"has no range called {step_name!r}")
        trace.steps = [step._replace(number=number) for number, step in enumerate(trace.steps)]
    if not is_whole:
        # Work is written after the steps, in the order of its launch.
        trace.steps = [step for step in trace.steps if step.end <= trace.work[-1].launched]
        if not trace.steps:
            raise chrome.CutShortError
    elif not trace.steps:
        first, last = trace.window
        first = min(first, min((work.launched for work in trace.work), default=first))
        last = max(last, max((work.end for work in trace.work), default=last))
        trace.steps = [Step(None, first, last)] if first <= last else []
