"""Adds to a trace what a viewer cannot draw from PyTorch's events."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch_npu.profiler import _chrome
from torch_npu.profiler._chrome import Event

EXTRAS = "torch_npu_extras"  # A key of a raw trace's header.
RESERVED_KEYS = (EXTRAS, "torch_npu", "traceEvents", "baseTimeNanoseconds", "distributedInfo")
NPU_DEVICE_TYPE = 20  # c10::DeviceType::PrivateUse1


def pack(metadata: dict[str, object], collections: list[list[int]]) -> str:
    """In hex, since Kineto rewrites backslashes. Python's collections are in Unix nanoseconds."""
    return json.dumps(json.dumps({"metadata": metadata, "gc": collections}).encode().hex())


def write(raw: Path, path: Path) -> None:
    header: dict[str, Any] = {}
    events = _chrome.read(raw, header)
    first = list(itertools.islice(events, 1))  # The header comes before it.
    collections = []
    try:
        if EXTRAS in header:
            extras = json.loads(bytes.fromhex(header.pop(EXTRAS)))
            base = header.get("baseTimeNanoseconds", 0)
            header |= extras["metadata"]
            collections = [
                {"ph": "X", "cat": "gc", "name": "Python GC", "pid": "Python GC", "tid": 0}
                | {"ts": (start - base) / 1000, "dur": (end - start) / 1000}
                for start, end in extras["gc"]
            ]
    except (ValueError, TypeError, KeyError):
        raise _chrome.TraceError(f"is damaged: {EXTRAS} cannot be decoded") from None
    _chrome.write(path, dict(header), with_memory(itertools.chain(first, events, collections)))


def is_device_memory(event: Event) -> bool:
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
