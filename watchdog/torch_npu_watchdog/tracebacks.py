"""Shortens exceptions and stacks for a verdict, and keeps what points to the cause."""

import itertools
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from traceback import TracebackException

LONGEST_STACKS = 16 << 10
SERVICE_THREAD = "npu-watchdog"
_FRAMES_PER_THREAD = 24
_LONGEST_QUOTE = 4 << 10  # In bytes, as in watchdog.cpp.
_MOST_EXCEPTIONS = 6
_MOST_MEMBERS = 3  # Of one exception group.
_LONGEST_FRAME = 300
_STANDARD_LIBRARY = os.path.join(os.path.dirname(traceback.__file__), "")
_FRAMEWORK = re.compile(r"/(torch|torch_npu|torch_npu_watchdog)/")


def quote(error: BaseException) -> bytes:
    """The traceback as Python prints it, or if that is too long, the gist of each exception."""
    described = TracebackException.from_exception(error)
    whole = _encode("".join(described.format()))
    if len(whole) <= _LONGEST_QUOTE:
        return whole
    parts = list(itertools.islice(_related(described, "Traceback"), _MOST_EXCEPTIONS))
    return b"".join(_shortened(title, each, _LONGEST_QUOTE // len(parts)) for title, each in parts)


def format_thread(name: str, frames: Sequence[tuple[str, int, str]]) -> str:
    """A thread's stack in faulthandler's form.

    `frames` are files, lines and functions, innermost first.
    """
    if name == SERVICE_THREAD or not frames:
        return ""
    places = sorted(by_interest([file for file, _, _ in frames])[:_FRAMES_PER_THREAD])
    lines = ('  File "{}", line {} in {}\n'.format(*frames[place]) for place in places)
    return f"Thread {name} (most recent call first):\n" + "".join(lines)


def by_interest(files: Sequence[str]) -> list[int]:
    """The places in a stack whose innermost frame comes first, with the most telling first."""
    own = (place for place, file in enumerate(files) if not _is_installed(file))
    outside = (place for place, file in enumerate(files) if not _is_framework(file))
    firsts = [*itertools.islice(own, 1), *itertools.islice(outside, 1)]
    return list(dict.fromkeys([*firsts, *range(len(files))]))


def _is_installed(file: str) -> bool:
    is_generated = file.startswith(("<frozen ", "<eval_with_key>"))
    return is_generated or "-packages/" in file or _is_framework(file)


def _is_framework(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_standard or _FRAMEWORK.search(file) is not None


def _related(last: TracebackException, title: str) -> Iterator[tuple[str, TracebackException]]:
    """An exception, the two ends of the chain that led to it, and the members of those."""
    chain = [last]
    while earlier := _earlier(chain[-1]):
        chain.append(earlier)
    shown = [(title, last)]
    if len(chain) > 2:
        shown.append((f"The first of {len(chain) - 1} exceptions that led to it", chain[-1]))
    if len(chain) > 1:
        shown.append(("The exception just before it", chain[1]))
    yield from shown
    for _, group in shown:
        members = getattr(group, "exceptions", None) or []
        for number, member in enumerate(members[:_MOST_MEMBERS], 1):
            yield from _related(member, f"Exception {number} of the group's {len(members)}")


def _earlier(error: TracebackException) -> TracebackException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _shortened(title: str, error: TracebackException, room: int) -> bytes:
    heading = f"{title} (shortened, most recent call last):\n".encode()
    room -= len(heading)
    # Each on its own first, as a SyntaxError's type comes after its line of source.
    lines = [_clip(_encode(line), room // 2) for line in error.format_exception_only()]
    if len(lines) > 1:
        lines = [_clip(line, room // 6) for line in lines]
    message = _clip(b"".join(lines), room // 2)
    room -= len(message)
    frames = error.stack[::-1]
    kept = {}
    for place in by_interest([frame.filename for frame in frames]):
        text = _clip(_encode(traceback.format_list([frames[place]])[0]), min(_LONGEST_FRAME, room))
        kept[place] = text
        room -= len(text)
        if room < _LONGEST_FRAME:
            break
    return b"".join([heading, *(kept[place] for place in sorted(kept, reverse=True)), message])


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _clip(text: bytes, room: int) -> bytes:
    """Leaves out a part near the end, in whole characters."""
    if len(text) <= room:
        return text
    gap = b" [...] "
    tail = (room - len(gap)) // 4
    ends = text[: room - len(gap) - tail], text[-tail:]
    return gap.join(each.decode(errors="ignore").encode() for each in ends)
