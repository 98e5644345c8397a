"""Opens the ports on which metrics are served."""

import contextlib
import errno
import functools
import os
import socket
import sys
import time
from collections.abc import Mapping

from torch_npu_watchdog.text import printable

PORT_VARIABLE = "TORCH_NPU_METRICS_PORT"
ADDRESS_VARIABLE = "TORCH_NPU_METRICS_ADDR"
LOOPBACK = "127.0.0.1"

# The monitor of the job's previous attempt may not yet have seen that its ranks are gone.
_HANDOVER_SECONDS = 1


def open_for_job(environment: Mapping[str, str]) -> socket.socket | None:
    """Opens a job's metrics port. None if no port is set. A failure is only a warning."""
    if not (setting := environment.get(PORT_VARIABLE, "")).strip():
        return None
    try:
        return listen(environment.get(ADDRESS_VARIABLE), parse_port(setting), _HANDOVER_SECONDS)
    except (OSError, ValueError) as error:
        warn(f"{error}. The job continues without metrics; see {PORT_VARIABLE}.")
        return None


def parse_port(text: str) -> int:
    """A port number, or a ValueError that says what one is."""
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) <= 5 and 0 < int(digits) < 65536):
        raise ValueError(f"{text!r} is not a port number from 1 to 65535")
    return int(digits)


def listen(address: str | None, port: int, retry_seconds: float = 0) -> socket.socket:
    """Open the port, on loopback by default, or raise an OSError that says why not."""
    host = (address or "").strip().strip("[]") or LOOPBACK
    deadline = time.monotonic() + retry_seconds
    while True:
        try:
            choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, socket_address = min(choices, key=lambda choice: choice[0])  # IPv4 first.
            return socket.create_server(socket_address, family=family)
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            if code != errno.EADDRINUSE or time.monotonic() >= deadline:
                reason = os.strerror(code) if code > 0 else f"bad {ADDRESS_VARIABLE} or --addr"
                raise OSError(f"cannot listen on {host!r}, port {port}: {reason}") from None
        time.sleep(0.02)


@functools.lru_cache(maxsize=256)
def warn(message: str) -> None:
    """Say it once. Not with `warnings`, whose filters could turn it into an exception."""
    with contextlib.suppress(OSError, ValueError):
        print(f"torch_npu: warning: metrics: {printable(message)}", file=sys.stderr, flush=True)
