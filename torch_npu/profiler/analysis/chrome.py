"""Reads and writes Chrome traces event by event, so that their size does not matter."""

import contextlib
import gzip
import io
import json
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

MAX_TRACE_BYTES = 8 << 30
_MAX_VALUE_CHARACTERS = 32 << 20
_MAX_EXPANSION = 300  # Real traces shrink to between a tenth and a fiftieth.
_CHUNK = 1 << 20
_LOOKAHEAD = 1 << 16  # Enough for the rest of an event that needs repair.
_SPACE = re.compile(r"\s*")
# Kineto does not escape the quotes in a range's name.
_RAW_NAME = re.compile(r'(\{[^{}]{0,200}?"name": ")(.{0,4096}?)(",\s+"pid": )', re.DOTALL)

Event = dict[str, Any]


class TraceError(ValueError):
    """Says what is wrong with a file, in words that follow its name."""


class CutShortError(TraceError):
    """The file ends in the middle of the trace."""

    def __init__(self) -> None:
        super().__init__("is cut short; its writer may have been killed, or the disk was full")


def read(path: Path, header: dict[str, Any]) -> Iterator[Event]:
    """Yield the events. What else the file holds goes into `header` as it is met."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise TraceError("is not a regular file")
        if status.st_size > MAX_TRACE_BYTES:
            raise _too_large()
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            data: Any = gzip.GzipFile(fileobj=file) if is_packed else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            with io.TextIOWrapper(data, encoding, errors="replace") as text:
                yield from _Parser(text, file.tell).parse(header)
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"is a damaged gzip file ({error})") from None
    except EOFError:
        raise CutShortError from None
    except OSError as error:
        raise TraceError(f"cannot be read: {error.strerror}") from None


def _too_large() -> TraceError:
    return TraceError(
        f"is larger than the limit of {MAX_TRACE_BYTES >> 30} GiB; record fewer steps"
    )


class _Parser:
    def __init__(self, file: IO[str], bytes_read: Callable[[], int]) -> None:
        self._file, self._bytes_read = file, bytes_read
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text, self._at = "", 0
        self._passed = 0  # Characters before `_text`.

    def parse(self, header: dict[str, Any]) -> Iterator[Event]:
        if not self._peek():
            raise TraceError("is empty; its writer may have been killed, or the disk was full")
        if self._peek() == "[":
            yield from self._events()
            return
        if self._peek() != "{":
            raise TraceError("is not a Chrome trace: it is not JSON")
        has_events = False
        for _ in self._items("{", "}"):
            key = self._value()
            self._take(":")
            if key == "traceEvents":
                has_events = True
                yield from self._events()
            else:
                header[str(key)] = self._value()
        if not has_events:
            raise TraceError("is not a Chrome trace: it has no traceEvents")

    def _events(self) -> Iterator[Event]:
        for _ in self._items("[", "]"):
            event = self._value()
            if not isinstance(event, dict):
                raise self._damage("an event is not an object")
            yield event

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, expected: str) -> None:
        if not self._peek():
            raise CutShortError
        if self._peek() != expected:
            raise self._damage(f"expected {expected!r}")
        self._at += 1

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if (event := self._with_raw_name()) is not None:
                    return event
                rest = self._text[error.pos :]
                may_go_on = error.msg.startswith("Unterminated") or len(rest.strip()) < 16
                if (may_go_on or len(rest) < _LOOKAHEAD) and self._read_more():
                    continue
                raise CutShortError() if may_go_on else self._damage(error.msg) from None
            except (RecursionError, ValueError):
                raise self._damage("a value is too long or too deeply nested") from None
            # A number may go on in the next chunk.
            if len(self._text) - end > 32 or isinstance(value, dict) or not self._read_more():
                self._at = end
                return value

    def _with_raw_name(self) -> Event | None:
        match = _RAW_NAME.match(self._text, self._at)
        if match is None or '"' not in match[2]:
            return None
        repaired = match[1] + match[3] + self._text[match.end() : match.end() + _LOOKAHEAD]
        try:
            event, end = self._decode(repaired)
        except (RecursionError, ValueError):
            return None
        self._at += end + len(match[2])
        return {**event, "name": match[2]}

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > _MAX_VALUE_CHARACTERS:
            raise self._damage(f"one value is larger than {_MAX_VALUE_CHARACTERS >> 20} MiB")
        more = self._file.read(max(_CHUNK, held))
        if not more:
            return False
        self._passed += self._at
        self._text, self._at = self._text[self._at :] + more, 0
        if self._passed > MAX_TRACE_BYTES:
            raise _too_large()
        if self._passed > _MAX_EXPANSION * max(self._bytes_read(), 1 << 14):
            raise TraceError(f"unpacks to over {_MAX_EXPANSION} times its size, as no trace does")
        return True

    def _damage(self, what: str) -> TraceError:
        return TraceError(f"is damaged near character {self._passed + self._at}: {what}")


def write(path: Path, header: dict[str, Any], events: Iterable[Event]) -> None:
    """Keys that `header` gains while `events` are read come after those."""
    with replacing(path) as file:
        early = dict(header)
        file.write("{\n")
        for key, value in early.items():
            file.write(f"{json.dumps(key)}: {json.dumps(value)},\n")
        file.write('"traceEvents": [')
        for number, event in enumerate(events):
            file.write((",\n" if number else "\n") + json.dumps(event))
        file.write("\n]")
        for key, value in header.items():
            if key not in early:
                file.write(f",\n{json.dumps(key)}: {json.dumps(value)}")
        file.write("}\n")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """A private file that takes the place of `path` once it is whole. `.gz` compresses it."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
    os.close(handle)
    try:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(temporary, "wt", encoding="utf-8", errors="replace", newline="") as file:
            yield file
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
