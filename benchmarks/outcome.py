"""How a benchmark says whether it met its floor, and how it ends."""

import signal
import subprocess
import sys
from collections.abc import Callable

from torch_npu_watchdog.cli.errors import CommandError


def against(bound: str, is_met: bool) -> str:
    """The note that follows a figure, such as "(floor 2x: met)"."""
    return f"({bound}: {'met' if is_met else 'MISSED'})"


def run_benchmark(main: Callable[[], bool | None]) -> None:
    """Exit with status 1 if ``main`` fails or returns False. A SIGTERM ends its jobs too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(1 if main() is False else 0)
    except (CommandError, subprocess.TimeoutExpired) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
