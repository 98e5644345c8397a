"""Tells when a call on a device starts and ends, by events around it. Nothing here waits."""

import ctypes
import functools
import threading
from typing import Any

import torch

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}

# A query from any thread would spoil a capture, so queries are made under this and while it is 0.
capture_lock = threading.Lock()
captures_under_way = 0


class Device:
    def __init__(self, device: torch.device) -> None:
        self.index = device.index or 0
        self.device, self._module = device, torch.get_device_module(device.type)
        self._elapsed = _acl_elapsed if device.type == "npu" else self._module.Event.elapsed_time
        self._latest: tuple[Any, float] | None = None  # An event, and its time.
        _count_captures(getattr(self._module, _GRAPH_CLASSES.get(device.type, ""), None))
        _count_captures(getattr(torch.accelerator, "Graph", None))

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured into a graph."""
        return bool(self._module.is_current_stream_capturing())

    def mark(self) -> Any:
        """An event behind what the current stream has been given."""
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self.device))
        return event

    def seconds_at(self, event: Any) -> float:
        """The time of an event that has happened, on the device's clock.

        Short steps keep it precise.
        """
        latest, self._latest = self._latest, None  # It may be the one at fault.
        seconds = latest[1] + self._elapsed(latest[0], event) / 1e3 if latest else 0
        self._latest = event, seconds
        return float(seconds)

    def allocated_bytes(self) -> int:
        """The device's memory in tensors.

        It takes the allocator's lock, so it is not for the thread that gives the heartbeat.
        """
        return int(self._module.memory_allocated(self.device))


def _acl_elapsed(start: Any, end: Any) -> float:
    """Huawei's own `elapsed_time` first waits until its task queue is empty."""
    milliseconds = ctypes.c_float()
    if status := _acl().aclrtEventElapsedTime(ctypes.byref(milliseconds), start, end):
        raise RuntimeError(f"aclrtEventElapsedTime returned {status}")
    return milliseconds.value


@functools.cache
def _acl() -> ctypes.CDLL:
    return ctypes.CDLL("libascendcl.so")  # That package has loaded it.


@functools.cache
def _count_captures(graph: Any) -> None:
    if graph is None:
        return
    begin, end = graph.capture_begin, graph.capture_end

    def change(by: int) -> None:
        global captures_under_way
        with capture_lock:
            captures_under_way = max(captures_under_way + by, 0)

    @functools.wraps(begin)
    def capture_begin(*arguments: Any, **options: Any) -> Any:
        change(+1)
        try:
            return begin(*arguments, **options)
        except BaseException:
            change(-1)
            raise

    @functools.wraps(end)
    def capture_end(*arguments: Any, **options: Any) -> Any:
        try:
            return end(*arguments, **options)
        finally:
            change(-1)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
