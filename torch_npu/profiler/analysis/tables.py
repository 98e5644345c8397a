"""The CSV tables of one rank's profile. Each function yields its header, then its rows."""

import collections
from collections.abc import Iterator
from decimal import Decimal

from torch_npu.profiler.analysis.host_events import Allocation, HostEvents
from torch_npu.profiler.analysis.intervals import Intervals
from torch_npu.profiler.analysis.trace import Trace, is_communication

Table = Iterator[list[object]]
_MB = 1 << 20


def _header(names: str) -> list[object]:
    return list(names.split("|"))


def _unix(trace: Trace, time: float) -> Decimal:
    """A float would lose the nanoseconds."""
    return trace.base + Decimal(f"{time:.3f}")


def kernel_details(trace: Trace, host: HostEvents) -> Table:
    """A row for each kernel, with the operator that launched it."""
    yield _header(
        "Step Id|Device_id|Stream ID|Name|Type|Start Time(us)|Duration(us)|Wait Time(us)|Operator"
        "|Input Shapes|Input Data Types"
    )
    last_ends: dict[tuple[int, int], float] = {}
    for work in sorted(trace.work, key=lambda each: each.start):
        gap = work.start - last_ends.get((work.device, work.stream), work.start)
        last_ends[work.device, work.stream] = work.end
        if work.category != "kernel":
            continue
        index, operator = trace.step_at(work.launched), host.by_identity.get(work.operator)
        yield [
            None if index is None else trace.steps[index].number,
            work.device,
            work.stream,
            work.name,
            _type_of(work.name),
            _unix(trace, work.start),
            work.end - work.start,
            max(gap, 0.0),
            *((operator.name, operator.shapes, operator.dtypes) if operator else [None] * 3),
        ]


def _type_of(kernel: str) -> str:
    return kernel.removeprefix("host::").removeprefix("aclnn")


def op_statistic(trace: Trace, host: HostEvents) -> Table:
    """The time of each type of kernel, the largest first."""
    yield _header(
        "Device_id|OP Type|Count|Total Time(us)|Min Time(us)|Avg Time(us)|Max Time(us)|Ratio(%)"
    )
    durations = collections.defaultdict(list)
    totals: dict[int, float] = collections.defaultdict(float)
    for work in trace.work:
        if work.category == "kernel" and not is_communication(work):
            durations[work.device, _type_of(work.name)].append(work.end - work.start)
            totals[work.device] += work.end - work.start
    for (device, name), times in sorted(durations.items(), key=lambda item: -sum(item[1])):
        total = sum(times)
        share = 100 * total / (totals[device] or 1)
        yield [device, name, len(times), total, min(times), total / len(times), max(times), share]


def operator_details(trace: Trace, host: HostEvents) -> Table:
    """A row for each operator, with its time on the host and on the device."""
    yield _header(
        "Name|Input Shapes|Call Stack|Host Self Duration(us)|Host Total Duration(us)"
        "|Device Self Duration(us)|Device Total Duration(us)"
    )
    for each in host.operators:
        total = each.end - each.start
        on_host = max(total - each.host_inside, 0.0), total
        yield [each.name, each.shapes, each.stack(), *on_host, each.device_self, each.device_total]


def step_trace_time(trace: Trace, host: HostEvents) -> Table:
    """Each step's time, divided into compute, communication and their overlap."""
    yield _header(
        "Device_id|Step|Computing|Communication(Not Overlapped)|Overlapped|Communication|Free|Stage"
        "|Bubble|Communication(Not Overlapped and Exclude Receive)|Preparing"
    )
    steps = trace.device_steps()
    for device in sorted({work.device for work in trace.work}):
        mine = [work for work in trace.work if work.device == device]
        compute = Intervals((w.start, w.end) for w in mine if not is_communication(w))
        receives = Intervals((w.start, w.end) for w in mine if w.name == "hccl::recv")
        others = Intervals(
            (w.start, w.end) for w in mine if is_communication(w) and w.name != "hccl::recv"
        )
        sets = compute, receives | others, compute | others, compute | others | receives, receives
        for number, start, end in steps:
            computing, communicating, without_receives, busy, bubble = (
                each.length_within(start, end) for each in sets
            )
            gap_start, gap_end = next(sets[3].gaps_within(start, end), (start, start))
            times = [
                computing,
                busy - computing,
                communicating + computing - busy,
                communicating,
                end - start - busy,
                end - start - bubble,
                bubble,
                without_receives - computing,
                gap_end - start if gap_start == start else 0,
            ]
            yield [device, number, *(max(0.0, time) for time in times)]


def memory_record(trace: Trace, host: HostEvents) -> Table:
    """The allocator's totals at each allocation and release."""
    yield _header("Component|Timestamp(us)|Total Allocated(MB)|Total Reserved(MB)|Device Type")
    for each in host.allocations:
        yield ["PTA", _unix(trace, each.start), *_totals(each), f"NPU:{each.device}"]


def operator_memory(trace: Trace, host: HostEvents) -> Table:
    """A row for each allocation, with its operator and its lifetime."""
    yield _header(
        "Name|Size(KB)|Allocation Time(us)|Release Time(us)|Duration(us)"
        "|Allocation Total Allocated(MB)|Allocation Total Reserved(MB)"
        "|Release Total Allocated(MB)|Release Total Reserved(MB)|Device Type"
    )
    lifetimes: list[list[Allocation | None]] = []
    live: dict[tuple[int, int], list[Allocation | None]] = {}
    for each in host.allocations:
        if each.size > 0:
            lifetimes.append([each, None])
            live[each.device, each.address] = lifetimes[-1]
        elif life := live.pop((each.device, each.address), None):
            life[1] = each
        else:
            lifetimes.append([None, each])  # From before the recording.
    for taken, freed in lifetimes:
        either = taken or freed
        assert either is not None
        yield [
            taken and taken.parent and taken.parent.name,
            abs(either.size) / 1024,
            taken and _unix(trace, taken.start),
            freed and _unix(trace, freed.start),
            taken and freed and freed.start - taken.start,
            *_totals(taken),
            *_totals(freed),
            f"NPU:{either.device}",
        ]


def _totals(at: Allocation | None) -> list[float | None]:
    return [at.allocated / _MB, at.reserved / _MB] if at else [None, None]


TABLES = (
    kernel_details,
    op_statistic,
    operator_details,
    step_trace_time,
    memory_record,
    operator_memory,
)
