"""Has torchrun's agent end with the verdict. Its own "Root Cause" is whoever exited first."""

import contextlib
import sys
import time

from torch_npu_watchdog import processes
from torch_npu_watchdog.board import folders
from torch_npu_watchdog.board.records import Roster
from torch_npu_watchdog.text import say

_MONITOR_SECONDS = 6
# Beyond the grace period, and the time that torchrun gives its workers to stop.
_RELEVANT_SECONDS = 300


def repeat_verdict(failed_pids: list[int]) -> None:
    """Prints the verdict on the workers that failed, if they had one."""
    deadline = time.monotonic() + _MONITOR_SECONDS
    for board in folders.running_boards(lambda _: None):
        roster = folders.read_record(Roster, board / "roster.json")
        pids = roster.nodes[roster.node].pids if roster else []
        # A worker may be a shell, and the rank's pid then another.
        if not set(pids).isdisjoint(failed_pids) or not any(map(processes.exists, pids)):
            while folders.is_in_use(board) and time.monotonic() < deadline:
                time.sleep(0.02)
    for verdict in folders.kept_verdicts(_RELEVANT_SECONDS, lambda _: None):
        if not set(verdict.processes).isdisjoint(failed_pids):
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.flush()
            say(f"the job failed because of this:\n{verdict.message}\n{verdict.summary}")
            return
