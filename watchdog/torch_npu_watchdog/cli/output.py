"""How the commands print."""

import os
import sys
from collections.abc import Sequence

from torch_npu_watchdog.text import printable

program = "torch-npu"  # The command that is running.


def show(text: str) -> bool:
    """Print ``text``, whatever the terminal's encoding, and return whether it had a reader.

    A reader that leaves, as ``head`` does, costs a command neither its files nor its exit status.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # Python flushes once more at its exit.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return False
    return True


def warn(command: str, message: str) -> None:
    """Print a warning of a subcommand to stderr."""
    print(f"{program} {command}: warning: {printable(message)}", file=sys.stderr)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay rows out as the lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
