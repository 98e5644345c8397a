"""The processes that descend from this launcher, including those whose parents have gone."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from torch_npu_launcher.util._console import LaunchError, say

_MARK = "TORCH_NPU_LAUNCH_ID"
_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_GRACE_SECONDS = 1  # Helpers such as Python's resource tracker tidy up when left alone.
_KILL_SECONDS = 30

Child = subprocess.Popen[bytes]


class ProcessTree:
    """Orphans become this process's children, so no worker's descendant can slip away.

    Only the main thread may use it.
    """

    def __init__(self) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            say(f"warning: cannot adopt orphans: {os.strerror(ctypes.get_errno())}")
        # As after `helper & exec torch_npu_run`.
        self._unrelated = set(psutil.Process().children(recursive=True))
        self._mark = uuid.uuid4().hex
        self._children: dict[int, Child] = {}
        self._kept: set[Child] = set()
        self._orphan_killer = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("_orphan_killer.py"), _MARK, self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._children[self._orphan_killer.pid] = self._orphan_killer
        self._kept.add(self._orphan_killer)

    def start(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> Child:
        """Starts a child in a session of its own, marked as this launcher's."""
        environment = {**env, _MARK: self._mark}
        try:
            child = subprocess.Popen(command, env=environment, start_new_session=True, **options)
        except OSError as error:
            raise LaunchError(f"cannot start {command[0]}: {error.strerror}") from None
        self._children[child.pid] = child
        return child

    def keep(self, child: Child, is_kept: bool = True) -> None:
        """Whether `kill_all` spares it."""
        (self._kept.add if is_kept else self._kept.discard)(child)

    def reap(self) -> None:
        """Collects the children and orphans that have ended. Never blocks."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = self._children.pop(ended.si_pid, None)
                if child and child.returncode is None:
                    child.poll()
                else:
                    os.waitpid(ended.si_pid, os.WNOHANG)
        self._children = {
            pid: child for pid, child in self._children.items() if child.returncode is None
        }

    def kill_all(self, gently: bool = True) -> None:
        """Returns when all but the kept children are gone."""
        begun = time.monotonic()
        if gently:
            self._send(signal.SIGTERM)
            while self._members() and time.monotonic() < begun + _ORPHAN_GRACE_SECONDS:
                time.sleep(0.02)
        while survivors := self._send(signal.SIGKILL):
            if time.monotonic() > begun + _KILL_SECONDS:
                pids = ", ".join(str(process.pid) for process in survivors)
                raise LaunchError(f"SIGKILL does not end pid {pids}; this node may need a reboot")
            time.sleep(0.02)

    def close(self) -> None:
        """Kills every descendant, the kept ones too."""
        self._kept.clear()
        self.kill_all(gently=False)

    def _send(self, number: signal.Signals) -> list[psutil.Process]:
        members = self._members()
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)  # psutil makes sure that the pid has not been reused.
        return members

    def _is_unrelated(self, child: psutil.Process) -> bool:
        # Ours all start a session, and no process can join another.
        if child in self._unrelated or os.getsid(child.pid) == os.getsid(0):
            return True
        if os.getpid() == 1 and child.pid not in self._children:  # It gets everybody's orphans.
            with contextlib.suppress(psutil.ZombieProcess):
                return bool(env := child.environ()) and env.get(_MARK) != self._mark
        return False

    def _members(self) -> list[psutil.Process]:
        """A dead child counts until it is collected: its own children may be on their way to us."""
        self.reap()
        kept = {child.pid for child in self._kept if child.returncode is None}
        found = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if child.pid not in kept and not self._is_unrelated(child):
                    found.append(child)
                    found += child.children(recursive=True)
        return found
