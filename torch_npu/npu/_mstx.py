"""Marks and ranges, which show in the traces of `torch.profiler`."""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator

import torch
from torch.autograd.profiler import record_function

from torch_npu._C import _profiler
from torch_npu._warnings import warn

# While a profile records only some domains.
shows_domain: Callable[[str], bool] | None = None


class _Range:
    def __init__(self, message: str, stream: torch.Stream | None, domain: str) -> None:
        self._on_thread: record_function | None = None
        self._on_stream: _profiler.StreamRange | None = None
        if (shows := shows_domain) is not None and not shows(domain):
            return
        label = message if domain == "default" else f"{domain}: {message}"
        # Kineto escapes nothing, so these would make a trace invalid JSON.
        label = re.sub(r"[\x00-\x1f]", " ", label).replace('"', "'")
        label = label.encode(errors="replace").decode()
        self._on_thread = record_function(label)
        self._on_thread.__enter__()
        if stream is not None and _profiler.is_on():
            self._on_stream = _profiler.StreamRange(label, stream)

    def end(self) -> None:
        self._on_stream = None
        if self._on_thread is not None:
            self._on_thread.__exit__(None, None, None)


_ids = itertools.count(1)
_started: dict[tuple[str, int], _Range] = {}


class _RangeStacks(threading.local):
    def __init__(self) -> None:
        self.by_domain: dict[str, list[_Range]] = {}


_pushed = _RangeStacks()


def _is_domain(domain: object) -> bool:
    if isinstance(domain, str) and domain:
        return True
    warn(f"mstx: the domain must be a non-empty string, but got {domain!r}.", stacklevel=3)
    return False


def _begin(message: object, stream: object, domain: str) -> _Range | None:
    """None for bad arguments, because instrumentation must not end a job."""
    if not isinstance(message, str) or not message:
        warn(f"mstx: the message must be a non-empty string, but got {message!r}.", stacklevel=3)
    elif stream is not None and not isinstance(stream, torch.Stream):
        warn(f"mstx: expected a stream or None, but got {stream!r}.", stacklevel=3)
    elif _is_domain(domain):
        return _Range(message, stream, domain)
    return None


def _end(span: _Range | None) -> None:
    if span is not None:
        span.end()


class mstx:
    """Marks and ranges for a profile. With a `stream`, they also show on that stream's row."""

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        """Notes a moment."""
        _end(_begin(message, stream, domain))

    @staticmethod
    def range_start(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """The id for `range_end`, which any thread may call, or 0 for bad arguments."""
        span = _begin(message, stream, domain)
        if span is None:
            return 0
        range_id = next(_ids)
        _started[domain, range_id] = span
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        """Ends the range that `range_start` gave this id."""
        if not _is_domain(domain):
            return
        span = _started.pop((domain, range_id), None) if isinstance(range_id, int) else None
        if span is None:
            warn(f"mstx: no range {range_id!r} is open in the domain {domain!r}.")
        _end(span)

    @staticmethod
    def range_push(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """The depth of the new range on this thread, from 0, or -1 for bad arguments."""
        span = _begin(message, stream, domain)
        if span is None:
            return -1
        stack = _pushed.by_domain.setdefault(domain, [])
        stack.append(span)
        return len(stack) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """The depth of the range that ends, or -1 if there is none."""
        if not _is_domain(domain):
            return -1
        if not (stack := _pushed.by_domain.get(domain)):
            warn(f"mstx: this thread has pushed no range in the domain {domain!r}.")
            return -1
        _end(stack.pop())
        return len(stack)

    @staticmethod
    @contextlib.contextmanager
    def annotate(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> Iterator[None]:
        """A range around a `with` block, or around each call of a decorated function."""
        span = _begin(message, stream, domain)
        try:
            yield
        finally:
            _end(span)

    mstx_range = annotate
