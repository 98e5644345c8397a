"""A worker without torch, which notes its start and waits for the file `finish`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["JOB_FOLDER"])


def note(event, **fields):
    line = {"event": event, "pid": os.getpid(), "env": dict(os.environ), **fields}
    with (FOLDER / "notes").open("ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")


def stall_until_killed():
    """As in `programs`, which would make every worker import pytest."""
    time.sleep(600)
    raise AssertionError("nobody has killed this process")


def on_sigterm(*_):
    note("terminated")
    sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, on_sigterm)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    note("working")
    while not (FOLDER / "finish").exists():
        time.sleep(0.05)
