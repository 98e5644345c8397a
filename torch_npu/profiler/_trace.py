"""What one rank's trace says about its device. Times are microseconds after `Trace.base`."""

import bisect
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch_npu.profiler import _chrome
from torch_npu.profiler._chrome import Event, TraceError

VERSION = 1  # As in csrc/profiler/kineto.cpp.
_STEP = re.compile(r"ProfilerStep#(\d{1,18})")
_LARGEST = 1 << 63
_T = TypeVar("_T")


class MergedTraceError(TraceError):
    pass


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Step(NamedTuple):
    number: int | None  # None for a whole trace that has no steps.
    start: float
    end: float


class Work(NamedTuple):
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
class Call:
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
    path: Path
    header: dict[str, Any] = field(default_factory=dict)
    base: int = 0  # Microseconds of Unix time, by that rank's clock.
    rank: int | None = None
    process: int | None = None
    window: tuple[float, float] = (math.inf, -math.inf)  # Of the recording, on the host.
    groups: dict[int, Group] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)  # On the host.
    work: list[Work] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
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


def is_communication(work: Work) -> bool:
    return work.name.startswith("hccl::")


def load(
    path: Path, step_name: str | None = None, visit: Callable[[Event], None] | None = None
) -> Trace:
    """Steps are PyTorch's, or the ranges called `step_name`. `visit` sees every event."""
    trace = Trace(path)
    launches: dict[int, float] = {}
    damage = None
    is_whole = True
    try:
        for event in _chrome.read(path, trace.header):
            if _is_merged(trace.header):
                break
            try:
                _add_event(trace, event, launches, step_name)
                if visit is not None:
                    visit(event)
            except TraceError as error:
                damage = damage or error  # The header may yet explain it.
    except _chrome.CutShortError as error:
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
    _settle_steps(trace, step_name, is_whole)
    return trace


def _add_event(trace: Trace, event: Event, launches: dict[int, float], step: str | None) -> None:
    category = event.get("cat") if event.get("ph") == "X" else None
    if category in ("kernel", "gpu_memcpy"):
        _add_work(trace, event, launches)
    elif category == "privateuse1_runtime":
        launches[get(get(event, "args", dict), "correlation", int)] = extent(event)[0]
        trace.process = get(event, "pid", int)
    elif category == "user_annotation":
        _add_step(trace, event, step)
    elif category == "Trace":
        trace.window = extent(event)


def get(mapping: dict[str, Any], key: str, kind: type[_T], default: _T | None = None) -> _T:
    value = mapping.get(key, default)
    if kind is float and type(value) is int and abs(value) < _LARGEST:
        value = float(value)
    if type(value) is not kind or (isinstance(value, int | float) and not abs(value) < _LARGEST):
        raise TraceError(f"is damaged: {key!r} is {repr(value)[:60]}")
    return value  # type: ignore[return-value, unused-ignore]


def extent(event: Event) -> tuple[float, float]:
    start = get(event, "ts", float)
    return start, start + max(get(event, "dur", float), 0)


def _whole_numbers(mapping: dict[str, Any], key: str) -> list[int]:
    return [get({key: each}, key, int) for each in get(mapping, key, list, [])]


def _add_step(trace: Trace, event: Event, step_name: str | None) -> None:
    name = get(event, "name", str)
    if name == step_name:
        trace.steps.append(Step(None, *extent(event)))
    elif step_name is None and (match := _STEP.fullmatch(name)):
        trace.steps.append(Step(int(match[1]), *extent(event)))


def _add_work(trace: Trace, event: Event, launches: dict[int, float]) -> None:
    args = get(event, "args", dict)
    start, end = extent(event)
    if get(args, "listens", bool, False):  # Only a background thread has waited until then.
        start = end
    work = Work(
        sys.intern(get(event, "name", str)),
        sys.intern(event["cat"]),
        get(args, "device", int),
        get(args, "stream", int),
        start,
        end,
        launches.pop(get(args, "correlation", int), start),
        get(args, "External id", int, 0),
    )
    trace.work.append(work)
    if is_communication(work):
        size = get(args, "element size", int)
        call = Call(
            sys.intern(get(args, "Collective name", str)),
            get(args, "group", int),
            get(args, "sequence", int),
            get(args, "peer", int) if "peer" in args else None,
            start,
            end,
            succeeded="state" not in args,
            input_bytes=size * get(args, "In msg nelems", int),
            split_bytes=[size * count for count in _whole_numbers(args, "In split size")],
        )
        trace.calls.append(call)


def _is_merged(header: dict[str, Any]) -> bool:
    return isinstance(ours := header.get("torch_npu"), dict) and "merged" in ours


def _read_header(trace: Trace) -> None:
    ours = get(trace.header, "torch_npu", dict)
    if (version := get(ours, "version", int)) > VERSION:
        raise TraceError(f"has version {version} of the format, and this release reads {VERSION}")
    if _is_merged(trace.header):
        raise MergedTraceError("is a merged timeline; name the ranks' own traces")
    trace.base = get(trace.header, "baseTimeNanoseconds", int, 0) // 1000
    if "distributedInfo" in trace.header:
        trace.rank = get(get(trace.header, "distributedInfo", dict), "rank", int)
    groups = get(ours, "groups", dict)
    for number in sorted({call.group for call in trace.calls}):
        group = get(groups, str(number), dict)
        trace.groups[number] = Group(get(group, "name", str), tuple(_whole_numbers(group, "ranks")))
        trace.rank = get(group, "rank", int)
    if dropped := get(ours, "dropped", int, 0):
        trace.problems.append(f"lacks {dropped} kernels or copies that could not be timed")


def _settle_steps(trace: Trace, step_name: str | None, is_whole: bool) -> None:
    trace.steps.sort(key=lambda step: step.start)
    if step_name is not None:
        if not trace.steps:
            raise TraceError(f"has no range called {step_name!r}")
        trace.steps = [step._replace(number=number) for number, step in enumerate(trace.steps)]
    if not is_whole:
        # Work is written after the steps, in the order of its launch.
        trace.steps = [step for step in trace.steps if step.end <= trace.work[-1].launched]
        if not trace.steps:
            raise _chrome.CutShortError
    elif not trace.steps:
        first, last = trace.window
        first = min(first, min((work.launched for work in trace.work), default=first))
        last = max(last, max((work.end for work in trace.work), default=last))
        trace.steps = [Step(None, first, last)] if first <= last else []
