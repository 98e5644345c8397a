"""Kills what a launcher has started, if that launcher is killed: ``_orphan_killer.py NAME VALUE``.

It waits for the end of its input, then looks for that variable in the processes' environments.
"""

import contextlib
import sys
import time

import psutil

_SECONDS = 10


def _marked(name: str, value: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(name) == value:
                found += [process, *process.children(recursive=True)]
    return found


def _main(name: str, value: str) -> None:
    sys.stdin.read()
    deadline = time.monotonic() + _SECONDS
    while (processes := _marked(name, value)) and time.monotonic() < deadline:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


if __name__ == "__main__":
    _main(*sys.argv[1:])
