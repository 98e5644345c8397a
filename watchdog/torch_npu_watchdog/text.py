"""Makes text from users, boards and files safe to show and to store."""

import contextlib
import os
from collections.abc import Collection

_MOST_RANKS_LISTED = 16


def printable(text: str, keep_newlines: bool = False) -> str:
    """Spell out, as Python does, each character that a terminal would obey or could not show."""
    return "".join(
        character
        if character.isprintable() or (keep_newlines and character == "\n")
        else character.encode("unicode_escape").decode("ascii")
        for character in text
    )


def encodable(text: str) -> str:
    """Spell out the bytes of a path or a variable that were not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def name_ranks(ranks: Collection[int]) -> str:
    """Text for a verdict, as in "rank 3" or "ranks 0, 1". A long list is cut short."""
    listed = ", ".join(map(str, sorted(ranks)[:_MOST_RANKS_LISTED]))
    more = len(ranks) - _MOST_RANKS_LISTED
    return f"rank{'s' * (len(ranks) != 1)} {listed}{f' and {more} more' * (more > 0)}"


def say(message: str) -> None:
    """Write to the job's log in one piece, and not through a lock that a stuck thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"torch_npu watchdog: {printable(message, keep_newlines=True)}\n".encode())
