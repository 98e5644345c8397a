"""Loads the files that jobs leave behind. They are untrusted, and none of them can run code."""

import contextlib
import io
import json
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import msgspec
import psutil

from torch_npu_watchdog.board.records import MAX_RANKS
from torch_npu_watchdog.files import read_bounded

MAX_FILE_BYTES = 256 << 20
_MAX_LOADED_BYTES = 4 << 30
_PICKLE_START = b"\x80"
_T = TypeVar("_T")

Int = Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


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


def convert(content: object, model: type[_T], name: str = "") -> _T:
    """Return loaded content as that model. ``name`` says what it is, unless a whole file."""
    try:
        # A small pickle can refer to one long list again and again.
        with _bounded_memory() if isinstance(content, dict) else contextlib.nullcontext():
            return msgspec.convert(content, model, strict=False)  # Some writers quote numbers.
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UnreadableError(f"is damaged: {error}{f' - in `{name}`' if name else ''}") from None
    except MemoryError:
        raise UnreadableError("is damaged: it is too large to load") from None
