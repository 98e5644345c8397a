"""What the launcher tells its user."""

import contextlib
import sys

from torch_npu_watchdog.text import printable


class LaunchError(Exception):
    """Ends this launcher with status 1. The text is all that the user sees."""


def say(text: str) -> None:
    """Writes a message to stderr, under the launcher's name."""
    # A terminal that has hung up must not keep the workers from being stopped.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"torch_npu_run: {printable(text, keep_newlines=True)}\n")
        sys.stderr.flush()


def first_line(error: object) -> str:
    """PyTorch's errors go on with a C++ stack."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
