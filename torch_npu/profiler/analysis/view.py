"""Adds to a trace what a viewer cannot draw from PyTorch's events."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch_npu.profiler.analysis import chrome, schema
from torch_npu.profiler.analysis.chrome import Event

EXTRAS = "torch_npu_extras"  # A key of a raw trace's header.
RESERVED_KEYS = (EXTRAS, "torch_npu", "traceEvents", "baseTimeNanoseconds", "distributedInfo")
NPU_DEVICE_TYPE = 20  # c10::DeviceType::PrivateUse1


def pack(metadata: dict[str, object], collections: list[list[int]]) -> str:
    """In hex, since Kineto rewrites backslashes. Python's collections are in Unix nanoseconds."""
    return json.dumps(json.dumps({"metadata": metadata, "gc": collections}).encode().hex())


def write(raw: Path, path: Path) -> None:
    """Copies a raw trace, with its metadata, Python's collections and a graph of memory."""
    header: dict[str, Any] = {}
    recorded = chrome.read(raw, header)
    first = list(itertools.islice(recorded, 1))  # Kineto puts most of the header before it.
    collections = _unpack(header)

    def events() -> Iterator[Event]:
        yield from itertools.chain(first, recorded)
        late = _unpack(header)  # A tool may have changed the order of the keys.
        base = schema.parse(header, schema.KinetoHeader).base_ns
        where = {"ph": "X", "cat": "gc", "name": "Python GC", "pid": "Python GC", "tid": 0}
        for start, end in collections + late:
            yield where | {"ts": (start - base) / 1000, "dur": (end - start) / 1000}

    chrome.write(path, header, with_memory(events()))


def _unpack(header: dict[str, Any]) -> list[tuple[int, int]]:
    """Replaces what `pack` made with its metadata, and returns its collections."""
    if EXTRAS not in header:
        return []
    try:
        extras = schema.parse(json.loads(bytes.fromhex(header.pop(EXTRAS))), schema.Extras)
    except (ValueError, TypeError):
        raise chrome.TraceError(f"is damaged: {EXTRAS} cannot be decoded") from None
    header |= extras.metadata
    return extras.gc


def is_device_memory(event: Event) -> bool:
    """Whether the event is an allocation or a release on an NPU."""
    args = event.get("args")
    return (
        event.get("name") == "[memory]"
        and isinstance(args, dict)
        and args.get("Device Type") == NPU_DEVICE_TYPE
    )


def with_memory(events: Iterable[Event]) -> Iterator[Event]:
    """Follows each allocation with a point of a graph of the device's memory."""
    for event in events:
        if event.get("cat") == "npu_memory":
            continue  # Made anew.
        yield event
        if is_device_memory(event):
            args = event["args"]
            yield {
                "ph": "C",
                "cat": "npu_memory",
                "name": "memory (bytes)",
                "pid": args.get("Device Id"),
                "ts": event.get("ts"),
                "args": {
                    "allocated": args.get("Total Allocated"),
                    "reserved": args.get("Total Reserved"),
                },
            }
