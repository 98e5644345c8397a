"""Streams and events. PyTorch's generic classes do the work."""

from typing import Any, NoReturn

import torch

from torch_npu import _C
from torch_npu._C import _memory
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu._runtime import Device, index_of


class Stream(torch.Stream):
    """A queue of work on one device. Streams come from a pool; a negative `priority` is high."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> "Stream":
        arguments: dict[str, Any] = identity or {
            "device": torch.device("npu", index_of(device)),
            "priority": priority,
        }
        return super().__new__(cls, **arguments)

    def record_event(self, event: "torch.Event | None" = None) -> "torch.Event":
        """Records `event`, or a new one, on this stream, and returns it."""
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def npu_stream(self) -> int:
        """The driver's handle."""
        return int(self.native_handle)  # type: ignore[attr-defined]

    @property
    def priority(self) -> NoReturn:
        """Raises NotImplementedError, since a priority cannot be read back."""
        self.priority_range()

    @staticmethod
    def priority_range() -> NoReturn:
        """Raises NotImplementedError, since priorities cannot be read back."""
        raise NotImplementedError(
            "The priority of an NPU stream cannot be read back." + pta_error(ErrCode.NOT_SUPPORT)
        )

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
    """Whether work on the current stream goes into a graph. It does not start the device."""
    return _C.is_initialized() and torch.accelerator.current_stream().is_capturing()


class Event(torch.Event):
    """A position on a stream. An interprocess event belongs to the device that is current."""

    _is_interprocess = False

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess and enable_timing:
            raise ValueError(
                "An interprocess event cannot have enable_timing." + pta_error(ErrCode.VALUE)
            )
        event = super().__new__(cls, device="npu", enable_timing=enable_timing, blocking=blocking)
        if interprocess:
            _memory.share_event(event, index_of(None))
            event._is_interprocess = True
        return event

    def ipc_handle(self) -> bytes:
        """What `from_ipc_handle` takes in another process. Valid while this event exists."""
        if not self._is_interprocess:
            raise RuntimeError(
                "Only an event created with interprocess=True can be sent to another process."
                + pta_error(ErrCode.VALUE)
            )
        return _memory.export_event(self)

    @classmethod
    def from_ipc_handle(cls, device: Device, handle: bytes) -> "Event":
        """Another process's event. `device` is this process's index of that event's card."""
        if not isinstance(handle, bytes):
            raise TypeError(
                f"Expected the bytes from ipc_handle(), but got {handle!r}."
                + pta_error(ErrCode.TYPE)
            )
        event = cls()
        _memory.import_event(event, index_of(device), handle)
        event._is_interprocess = True
        return event

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_ipc_handle, (self.device, self.ipc_handle())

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
