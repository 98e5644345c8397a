"""The host's side of a trace: operators inside each other, and the memory that they took."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from torch_npu.profiler.analysis import schema
from torch_npu.profiler.analysis.chrome import Event
from torch_npu.profiler.analysis.trace import DeviceWork
from torch_npu.profiler.analysis.view import is_device_memory

_PYTHON = "python_function"


@dataclass(slots=True)
class Operator:
    """Also a named range or, with `with_stack`, a Python function."""

    name: str
    category: str
    start: float
    end: float
    identity: int
    shapes: str
    dtypes: str
    parent: "Operator | None" = None  # The innermost that is not a Python function.
    caller: "Operator | None" = None  # The innermost that is one.
    host_inside: float = 0
    device_self: float = 0
    device_total: float = 0

    def stack(self) -> str:
        """The Python functions that it was called from, the innermost first."""
        names, frame = [], self.caller
        while frame is not None:
            names.append(frame.name)
            frame = frame.caller
        return ";".join(names)


@dataclass(slots=True)
class Allocation:
    """Or, with a negative size, a release."""

    start: float
    size: int
    address: int
    device: int
    allocated: int
    reserved: int
    parent: Operator | None = None


class _Thread(NamedTuple):
    operators: list[Operator]
    allocations: list[Allocation]


@dataclass
class HostEvents:
    """Collects a trace's operators and allocations."""

    operators: list[Operator] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    by_identity: dict[int, Operator] = field(default_factory=dict)
    _threads: dict[str, _Thread] = field(
        default_factory=lambda: collections.defaultdict(lambda: _Thread([], []))
    )

    def visit(self, event: Event) -> None:
        """Keeps the event if it is an operator or an allocation."""
        if is_device_memory(event):
            memory = schema.parse(event, schema.MemoryEvent)
            allocation = Allocation(memory.ts, **msgspec.structs.asdict(memory.args))
            self._threads[str(event.get("tid"))].allocations.append(allocation)
        elif event.get("ph") == "X" and event.get("cat") in ("cpu_op", "user_annotation", _PYTHON):
            span = schema.parse(event, schema.OperatorEvent)
            operator = Operator(
                span.name,
                event["cat"],
                span.ts,
                span.end,
                span.args.identity,
                ";".join(map(_plain, span.args.shapes)),
                ";".join(map(_plain, span.args.dtypes)),
            )
            self._threads[str(event.get("tid"))].operators.append(operator)

    def finish(self, work: list[DeviceWork]) -> None:
        """Nests the operators and gives them their device times, once all have been visited."""
        for thread in self._threads.values():
            _nest(thread)
            self.operators += [each for each in thread.operators if each.category != _PYTHON]
            self.allocations += thread.allocations
        self.operators.sort(key=lambda each: each.start)
        self.allocations.sort(key=lambda each: each.start)
        self.by_identity = {each.identity: each for each in self.operators if each.identity}
        for each in work:
            if operator := self.by_identity.get(each.operator):
                operator.device_self += each.end - each.start
            while operator is not None:
                operator.device_total += each.end - each.start
                operator = operator.parent


def _plain(value: object) -> str:
    return str(value).removeprefix("[").removesuffix("]").replace(", ", ",")


def _nest(thread: _Thread) -> None:
    open_now: list[Operator] = []
    items: list[Operator | Allocation] = [*thread.operators, *thread.allocations]
    for item in sorted(items, key=lambda each: (each.start, -getattr(each, "end", each.start))):
        end = item.end if isinstance(item, Operator) else item.start
        # A range need not lie inside the function that opened it, so these are no stack.
        open_now = [each for each in open_now if each.end >= item.start]
        around = [each for each in reversed(open_now) if each.end + 0.002 >= end]
        item.parent = next((each for each in around if each.category != _PYTHON), None)
        if isinstance(item, Operator):
            item.caller = next((each for each in around if each.category == _PYTHON), None)
            if item.parent is not None and item.category != _PYTHON:
                item.parent.host_inside += item.end - item.start
            open_now.append(item)
