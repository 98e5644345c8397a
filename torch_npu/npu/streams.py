"""Streams and events. PyTorch's generic classes do the work."""

from typing import Any, NoReturn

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

    @property
    def npu_stream(self) -> int:
        """The driver's handle."""
        return int(self.native_handle)  # type: ignore[attr-defined]

    @property
    def priority(self) -> NoReturn:
        self.priority_range()

    @staticmethod
    def priority_range() -> NoReturn:
        raise NotImplementedError("NPU streams have no priority." + pta_error(ErrCode.NOT_SUPPORT))

    def __repr__(self) -> str:
        return f"<torch.npu.Stream device={self.device} stream_id={self.stream_id}>"


class SyncLaunchStream(Stream):
    """A stream that bypasses the launch queue, as all do here."""


class ExternalStream(Stream):
    """The stream whose `npu_stream` is `stream_ptr`."""

    def __new__(cls, stream_ptr: int, device: Device = None) -> "ExternalStream":
        found = _C.find_stream(index_of(device), stream_ptr) if 0 < stream_ptr < 2**64 else None
        if found is None:
            raise ValueError(
                f"{stream_ptr:#x} is not the npu_stream of a stream of npu:{index_of(device)}. "
                "Streams that another library has created cannot be used."
                + pta_error(ErrCode.VALUE)
            )
        return torch.Stream.__new__(
            cls,
            stream_id=found.stream_id,
            device_index=found.device_index,
            device_type=found.device_type,
        )


def is_current_stream_capturing() -> bool:
    """Never, since there is no graph capture. Optimizers ask."""
    return False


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

    def recorded_time(self) -> int:
        """When the event was reached, in microseconds of the device's clock."""
        if not self.event_id:
            raise RuntimeError("The event has not been recorded." + pta_error(ErrCode.VALUE))
        return _C.event_timestamp(self)
