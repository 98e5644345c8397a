"""Marks and ranges, which show in the traces of `torch.profiler`."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch.autograd.profiler import record_function

from torch_npu._warnings import warn

_ids = itertools.count(1)
_started: dict[tuple[str, int], record_function] = {}


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.by_domain: dict[str, list[record_function]] = {}


_pushed = _Stacks()


def _is_domain(domain: object) -> bool:
    if isinstance(domain, str) and domain:
        return True
    warn(f"mstx: the domain must be a non-empty string, but got {domain!r}.", stacklevel=3)
    return False


def _begin(message: object, stream: object, domain: str) -> record_function | None:
    """None for bad arguments, because instrumentation must not end a job."""
    if not isinstance(message, str) or not message:
        warn(f"mstx: the message must be a non-empty string, but got {message!r}.", stacklevel=3)
    elif stream is not None and not isinstance(stream, torch.Stream):
        warn(f"mstx: expected a stream or None, but got {stream!r}.", stacklevel=3)
    elif _is_domain(domain):
        label = message if domain == "default" else f"{domain}: {message}"
        span = record_function(label.encode(errors="replace").decode())
        span.__enter__()
        return span
    return None


def _end(span: record_function | None) -> None:
    if span is not None:
        span.__exit__(None, None, None)


class mstx:
    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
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
