"""The stored format of a profile: its folder's description, and a trace's header and events.

A trace may be larger than memory, so each event is checked by itself. Other keys are passed over.
"""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from torch_npu.profiler.analysis.chrome import TraceError

FOLDER_VERSION = 1  # Of the folder and its tables.
TRACE_VERSION = 1  # As in csrc/profiler/kineto/plugin.cpp.

Int = Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)]
Microseconds = Annotated[float, Meta(gt=-(2.0**63), lt=2.0**63)]
_Model = TypeVar("_Model", bound=Struct)


def parse(value: object, model: type[_Model]) -> _Model:
    """Decoded JSON as `model`. Raises TraceError, which names the key that does not fit."""
    try:
        return msgspec.convert(value, model)
    except msgspec.ValidationError as error:
        raise TraceError(f"is damaged: {error}") from None


class ProfilerInfo(Struct):
    """`profiler_info.json`."""

    version: int
    data_simplification: bool = False


class Extras(Struct):
    """What `profile` adds to a raw trace. Python's collections are in Unix nanoseconds."""

    metadata: dict[str, Any]
    gc: list[tuple[Int, Int]]


class GroupInfo(Struct):
    """A process group. `rank` is the trace's own, and all ranks are global."""

    name: str
    rank: Int
    ranks: tuple[Int, ...] = ()


class Versioned(Struct):
    """All that the `torch_npu` object of any version is sure to have."""

    version: Int


class NpuInfo(Versioned):
    """A trace's `torch_npu` object. `dropped` counts the work that could not be timed."""

    groups: dict[str, GroupInfo]
    dropped: Int = 0


class DistributedInfo(Struct):
    """What PyTorch notes about the default group."""

    rank: Int
    world_size: Int = 0


class KinetoHeader(Struct, kw_only=True):
    """The keys beside `traceEvents`, in any trace."""

    base_ns: Int = field(default=0, name="baseTimeNanoseconds")


class Header(KinetoHeader, kw_only=True):
    """The same, in a trace with npu events."""

    torch_npu: NpuInfo
    distributed: DistributedInfo | None = field(default=None, name="distributedInfo")


class Timing(Struct):
    """The times of an event of any kind, which need not have them."""

    ts: Microseconds = 0
    dur: Microseconds = 0


class Named(Struct):
    """An event of which only the name matters so far."""

    name: str


class Span(Named):
    """An event that lasts."""

    ts: Microseconds
    dur: Microseconds

    @property
    def end(self) -> float:
        """Never before the start."""
        return self.ts + max(self.dur, 0)


class _LaunchArgs(Struct):
    correlation: Int


class LaunchEvent(Span):
    """The host's call that queued the device event with the same `correlation`."""

    pid: Int
    args: _LaunchArgs


class _DeviceArgs(Struct):
    device: Int
    stream: Int
    correlation: Int
    operator: Int = field(default=0, name="External id")
    listens: bool = False


class DeviceEvent(Span):
    """A kernel, copy or collective."""

    args: _DeviceArgs


class _CollectiveArgs(Struct):
    group: Int
    sequence: Int
    kind: str = field(name="Collective name")
    element_size: Int = field(name="element size")
    input_count: Int = field(name="In msg nelems")
    split_counts: tuple[Int, ...] = field(default=(), name="In split size")
    peer: Int | None = None
    state: str | None = None  # Only if it did not succeed.


class CollectiveEvent(Struct):
    """What the device event of a collective or a transfer has besides."""

    args: _CollectiveArgs


class _OperatorArgs(Struct):
    identity: Int = field(default=0, name="External id")
    shapes: tuple[Any, ...] = field(default=(), name="Input Dims")
    dtypes: tuple[Any, ...] = field(default=(), name="Input type")


class OperatorEvent(Span):
    """An operator, a named range or a Python function, on the host."""

    args: _OperatorArgs = field(default_factory=_OperatorArgs)


class _MemoryArgs(Struct):
    size: Int = field(name="Bytes")
    address: Int = field(name="Addr")
    device: Int = field(name="Device Id")
    allocated: Int = field(name="Total Allocated")
    reserved: Int = field(name="Total Reserved")


class MemoryEvent(Struct):
    """An allocation or, with a negative size, a release."""

    ts: Microseconds
    args: _MemoryArgs
