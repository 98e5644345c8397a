"""Loads the files that jobs leave behind. They are untrusted, and none of them can run code."""

import contextlib
import io
import json
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

from torch_npu_watchdog.board.records import MAX_RANKS
from torch_npu_watchdog.files import read_bounded

MAX_FILE_BYTES = 256 << 20
_MAX_LOADED_BYTES = 4 << 30
_PICKLE_START = b"\x80"
_T = TypeVar("_T")
_TYPE_NAMES = {
    bool: "true or false",
    dict: "a mapping",
    int: "a whole number",
    list: "a list",
    str: "text",
}


class UnreadableError(Exception):
    """Says what is wrong with a file, in words that follow its name."""


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(
            f"refers to code ({module[:80]}.{name[:80]}), as no dump does; it was not run"
        )


def load(path: Path) -> object:
    """Return the content of a JSON file, or of a pickle of plain data."""
    try:
        data = read_bounded(path, MAX_FILE_BYTES)
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}") from None
    if not data.strip(b"\0 \r\n\t"):
        raise UnreadableError("is empty; its writer may have been killed, or the disk was full")
    try:
        with _bounded_memory():
            return _unpickle(data) if data.startswith(_PICKLE_START) else _parse_json(data)
    except (MemoryError, RecursionError):
        raise UnreadableError("is damaged: it is too large or too deeply nested to load") from None


def _unpickle(data: bytes) -> object:
    try:
        return _DataUnpickler(io.BytesIO(data)).load()
    except (UnreadableError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UnreadableError(f"is a truncated or damaged pickle ({error})") from None


def _parse_json(data: bytes) -> object:
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.lstrip().startswith("{"):
        return None  # Not ours, which the caller says.
    try:
        # Status files quote exceptions, line breaks and all.
        return json.loads(text, strict=False)
    except ValueError as error:
        raise UnreadableError(f"is truncated or damaged JSON ({error})") from None


@contextlib.contextmanager
def _bounded_memory() -> Iterator[None]:
    # Five damaged bytes of a pickle can ask for 64 GiB.
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + _MAX_LOADED_BYTES
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def checked(value: object, kind: type[_T], name: str) -> _T:
    """Return ``value`` if it is of that kind. Some writers quote their numbers."""
    result: Any = value
    if kind is int and isinstance(value, str | float):
        with contextlib.suppress(ValueError, OverflowError):
            result = int(value)
    elif kind is list and isinstance(value, tuple):
        result = list(value)
    if not isinstance(result, kind) or (isinstance(result, int) and abs(result) >= 2**63):
        raise UnreadableError(f"is damaged: `{name}` should be {_TYPE_NAMES[kind]}")
    return result


def field(record: dict[Any, Any], name: str, kind: type[_T], default: _T | None = None) -> _T:
    """Return a field of that kind, which is required unless it has a default."""
    value = record.get(name)
    if value is not None:
        return checked(value, kind, name)
    if default is None:
        raise UnreadableError(f"is damaged: `{name}` is missing")
    return default


def checked_rank(value: object, name: str) -> int:
    rank = checked(value, int, name)
    if not 0 <= rank < MAX_RANKS:
        raise UnreadableError(f"is damaged: {rank} in `{name}` is not a rank")
    return rank
