"""Follows the incident files that one attempt's watchdog writes."""

import contextlib
import os
import time
from pathlib import Path

from torch_npu_launcher.state._policy import Verdict
from torch_npu_watchdog.dumps import incidents
from torch_npu_watchdog.dumps.loading import UnreadableError

# These ranks would not act on SIGTERM. An unreachable one may be healthy.
UNRESPONSIVE_KINDS = ("frozen", "stalled")
# These ranks will never exit by themselves. From other verdicts a script may recover.
STUCK_KINDS = (*UNRESPONSIVE_KINDS, "unreachable")
# Beyond the watchdog's grace period. The script has survived a verdict that is older.
_RELEVANT_SECONDS = 150
_LOOK_SECONDS = 0.2
_LONGEST_TEXT = 16 << 10


class IncidentReader:
    """Make it before the workers start: files that exist by then are of other attempts."""

    def __init__(self, run_id: str, world_size: int) -> None:
        self._run_id, self._world_size = run_id.strip(), world_size
        self._settled = set(_files())
        self._versions: dict[Path, tuple[int, int]] = {}
        self._warned_at: dict[str, float] = {}
        self._jobs: set[str] = set()
        self._fatal: Verdict | None = None
        self.unreachable: Verdict | None = None  # A warning of that kind, while it stands.
        self._fatal_at = self._looked_at = 0.0

    def fatal(self) -> Verdict | None:
        """The watchdog's fatal verdict on this attempt, if there is a recent one."""
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self.look()
        return self._fatal if time.monotonic() < self._fatal_at + _RELEVANT_SECONDS else None

    def first_warned_at(self) -> float:
        """When the watchdog first warned of what has ended the attempt, or else now."""
        verdict = self._fatal or self.unreachable
        return self._warned_at.get(verdict.kind if verdict else "", time.monotonic())

    def look(self) -> None:
        """Reads the files that are new or have changed."""
        self._looked_at = time.monotonic()
        for path in sorted(set(_files()) - self._settled):
            with contextlib.suppress(OSError):
                status = path.stat()
                if self._versions.get(path) != (version := (status.st_ino, status.st_mtime_ns)):
                    self._versions[path] = version
                    for report in incidents.explain([path]).reports:
                        self._note(path, report)

    def _note(self, path: Path, report: incidents.Report) -> None:
        if report.run_id != self._run_id or report.fatal:
            self._settled.add(path)
        if report.run_id != self._run_id:
            return
        text = f"{report.report[:_LONGEST_TEXT]}\n  Incident file: {path}"
        # After `shrink_group` the watchdog's ranks are no longer the launcher's.
        culprits = report.culprit_ranks if report.world_size in (0, self._world_size) else []
        verdict = Verdict(report.kind, culprits, text)
        if report.kind == "unreachable":
            self.unreachable = None if report.resolved else verdict
        if report.resolved:
            self._warned_at.pop(report.kind, None)
        elif not report.fatal:
            self._warned_at.setdefault(report.kind, time.monotonic())
        elif report.job not in self._jobs:  # A script that recovers begins a new job.
            self._jobs.add(report.job)
            self._fatal, self._fatal_at = verdict, time.monotonic()


def _files() -> list[Path]:
    try:
        folder = incidents.default_folder()
        names = os.listdir(folder)
    except (OSError, UnreadableError):  # The watchdog warns of a folder that it cannot use.
        return []
    return [
        folder / name for name in names if name.startswith("incident-") and name.endswith(".json")
    ]
