"""Streams and events. PyTorch's generic classes do the work."""

from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu._runtime import Device, index_of
from torch_npu.utils._error_code import ErrCode, pta_error


class Stream(torch.Stream):
    """A queue of work on one device. Streams come from a pool, and `priority` has no effect."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> "Stream":
        arguments: dict[str, Any] = identity or {
            "device": torch.device("npu", index_of(device)),
            "priority": priority,
        }
        return super().__new__(cls, **arguments)

    def record_event(self, event: "torch.Event | None" = None) -> "torch.Event":
        event = Event() if event is None else event
        event.record(self)
        return event

    def __repr__(self) -> str:
        return f"<torch.npu.Stream device={self.device} stream_id={self.stream_id}>"


class Event(torch.Event):
    """A position on a stream."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess:
            raise NotImplementedError(
                "Events cannot be shared between processes." + pta_error(ErrCode.NOT_SUPPORT)
            )
        return super().__new__(cls, device="npu", enable_timing=enable_timing, blocking=blocking)

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to `end_event`. Both need `enable_timing=True`."""
        if not issubclass(type(end_event), torch.Event):
            raise TypeError(f"Expected an event, but got {end_event!r}." + pta_error(ErrCode.TYPE))
        return _C.elapsed_time(self, end_event)
