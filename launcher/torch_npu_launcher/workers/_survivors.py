"""Workers that have unwound after another's failure, and wait for the next generation."""

import contextlib
import os
import signal
from collections.abc import Mapping
from typing import Any

from torch_npu_launcher.workers._links import WorkerLink, WorkerLinks
from torch_npu_launcher.workers._process_tree import Child, ProcessTree

# A script may have read these once and for all, so a worker is kept only while they stay.
_FIXED = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")


class Survivors:
    """The tree spares them, with their descendants."""

    def __init__(self, tree: ProcessTree) -> None:
        self.links = WorkerLinks()
        self._tree = tree
        self._waiting: dict[int, tuple[Child, WorkerLink, Mapping[str, str]]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, local_rank: int, child: Child, link: WorkerLink, env: Mapping[str, str]) -> None:
        """Keeps a worker that is ready. `env` is that of the generation that has ended."""
        self._tree.keep(child)
        self._waiting[local_rank] = child, link, env

    def dismiss(self, unless_fit_for: Mapping[int, Mapping[str, str]] | None = None) -> None:
        """Kills them, apart from those that can be given their local rank's next variables."""
        self.links.current()
        before = len(self._waiting)
        for local_rank, (child, link, old) in list(self._waiting.items()):
            new = (unless_fit_for or {}).get(local_rank, {})
            if not link.is_ready or any(old[name] != new.get(name) for name in _FIXED):
                del self._waiting[local_rank]
                self._tree.keep(child, False)
                if child.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
        if len(self._waiting) < before:
            self._tree.kill_all()

    def take(self, local_rank: int, assignment: dict[str, Any]) -> Child | None:
        """Sends that rank's worker back to work. None if it was not kept."""
        if local_rank not in self._waiting:
            return None
        child, link, _ = self._waiting.pop(local_rank)
        self._tree.keep(child, False)
        link.assign(assignment)
        return child
