"""Reads the Python stacks of this node's ranks.

py-spy does it from outside where the kernel allows. Otherwise the rank is asked, and if it holds
the GIL and cannot answer, faulthandler is set off in it.
"""

import contextlib
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from torch_npu_watchdog import files, threads, tracebacks
from torch_npu_watchdog.board import folders, layout
from torch_npu_watchdog.processes import is_running

_PY_SPY_SECONDS = 0.7
# Running Python code hands the GIL over within milliseconds. If it takes this long, its holder is
# inside one call, so no stack is changing and they can be read without it.
_GIL_TIMEOUT = 0.5
_LONGEST_PERIOD = 5


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    thread_name: str | None = None


@dataclass
class _StackSample:
    first_wanted_at: float
    wanted_at: float
    due_at: float = -math.inf
    text: str = ""


class Stacks:
    """Threads: one for each sample, which ends within two seconds."""

    def __init__(self, board: Path, max_age: float) -> None:
        """A stack that has not been asked for during `max_age` belongs to an earlier stall."""
        self._board, self._max_age = board, max_age
        self._samples: dict[int, _StackSample] = {}
        self._has_py_spy = True

    def latest(self, rank: int, now: float) -> str:
        """A rank's latest stacks.

        Empty at first. It is kept fresh for as long as it is asked for.
        """
        sample = self._samples.get(rank)
        if sample is None or now - sample.wanted_at > self._max_age:
            sample = self._samples[rank] = _StackSample(now, now)
        sample.wanted_at = now
        if now >= sample.due_at:
            sample.due_at = now + min(1 + (now - sample.first_wanted_at) / 2, _LONGEST_PERIOD)
            threads.start("read a stack", self._read, rank, sample)
        return sample.text

    def _read(self, rank: int, sample: _StackSample) -> None:
        if pid := folders.lock_holder(self._board / f"process-{rank}"):
            with contextlib.suppress(OSError):
                text = self._from_outside(pid) or self._from_inside(rank, pid)
                sample.text = text[: tracebacks.LONGEST_STACKS] or sample.text

    def _from_outside(self, pid: int) -> str:
        import shutil
        import subprocess

        path = os.pathsep.join((os.environ.get("PATH", ""), os.path.dirname(sys.executable)))
        program = shutil.which("py-spy", path=path) if self._has_py_spy else None
        try:
            command = [program or "", "dump", "--nonblocking", "--json", f"--pid={pid}"]
            output = subprocess.run(command, capture_output=True, timeout=_PY_SPY_SECONDS).stdout
            found = msgspec.json.decode(output, type=list[_Thread])
        except (OSError, ValueError, subprocess.TimeoutExpired):
            self._has_py_spy = False
            return ""
        found.sort(key=lambda thread: thread.thread_name != "MainThread")
        return "".join(
            tracebacks.format_thread(
                thread.thread_name or "",
                [(f.filename, f.line, f.name.rpartition(".")[2]) for f in thread.frames],
            )
            for thread in found
        )

    def _from_inside(self, rank: int, pid: int) -> str:
        answer, dump = self._board / f"stacks-{rank}", self._board / f"process-{rank}"
        answer.unlink(missing_ok=True)
        folders.notify(self._board / f"process-{rank}.wake", layout.STACKS_WANTED)
        deadline = time.monotonic() + _GIL_TIMEOUT
        while time.monotonic() < deadline:
            if answer.exists():
                return files.read_bounded(answer, 1 << 20).decode(errors="replace")
            time.sleep(0.02)
        if not is_running(pid):  # It would dump when it goes on, and its stacks change.
            return ""
        os.truncate(dump, 0)
        folders.notify(self._board / f"process-{rank}.dump", b"!")
        time.sleep(0.1)
        # faulthandler lists the main thread last.
        stacks = files.read_bounded(dump, 1 << 20).decode(errors="replace").split("\n\n")[::-1]
        ours = os.path.join("torch_npu_watchdog", "rank", "job.py")
        return "".join(each.strip() + "\n" for each in stacks if each.strip() and ours not in each)
