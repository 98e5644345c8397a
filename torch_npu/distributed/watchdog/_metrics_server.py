"""Starts a job's metrics endpoint.

The endpoint is a process of its own, so that it answers while any rank is frozen or dead.
"""

import contextlib
import errno
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from torch_npu._text import printable

PORT_VARIABLE = "TORCH_NPU_METRICS_PORT"
ADDRESS_VARIABLE = "TORCH_NPU_METRICS_ADDR"
LOOPBACK = "127.0.0.1"

# The endpoint of the job's previous attempt may not yet have seen that its ranks are gone.
_HANDOVER_SECONDS = 1

_endpoints: dict[int, subprocess.Popen[bytes]] = {}  # By the pid that started it, for forks' sake.


def start_for_job(board_folder: Path) -> None:
    """Serve this board until its last rank has left. A failure is only a warning."""
    setting = os.environ.get(PORT_VARIABLE, "")
    if not setting.strip():
        return
    try:
        port = parse_port(setting)
        _stop_previous_endpoint()
        with listen(os.environ.get(ADDRESS_VARIABLE), port, _HANDOVER_SECONDS) as listener:
            _launch(listener, board_folder)
    except Exception as error:
        warn(f"{error}. The job continues without metrics; see {PORT_VARIABLE}.")


def parse_port(text: str) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) <= 5 and 0 < int(digits) < 65536):
        raise ValueError(f"{text!r} is not a port number from 1 to 65535")
    return int(digits)


def listen(address: str | None, port: int, patience: float = 0) -> socket.socket:
    """Open the port, on loopback by default, or raise an OSError that says why not."""
    host = (address or "").strip().strip("[]") or LOOPBACK
    deadline = time.monotonic() + patience
    while True:
        try:
            choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, place = min(choices, key=lambda choice: choice[0])  # IPv4 first.
            return socket.create_server(place, family=family)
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


def _stop_previous_endpoint() -> None:
    if previous := _endpoints.pop(os.getpid(), None):
        previous.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            previous.wait(5)


def _launch(listener: socket.socket, board_folder: Path) -> None:
    program = Path(__file__).with_name("_metrics_main.py")
    endpoint = subprocess.Popen(
        [sys.executable, program, board_folder, str(listener.fileno()), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,  # Out of reach of signals to the rank's process group.
    )
    _endpoints[os.getpid()] = endpoint
    threading.Thread(target=endpoint.wait, name="npu-metrics-reaper", daemon=True).start()
