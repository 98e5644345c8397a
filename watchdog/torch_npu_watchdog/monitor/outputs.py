"""What a monitor leaves for people and tools. None of it may hold back a verdict."""

import contextlib
import functools
import math
import os
from pathlib import Path

from torch_npu_watchdog import files
from torch_npu_watchdog.board import folders
from torch_npu_watchdog.board.records import Incident, KeptVerdict, RankState, Roster, Trace
from torch_npu_watchdog.dumps import incident_writer, recorder_writer, status_writer
from torch_npu_watchdog.monitor.workers import Worker
from torch_npu_watchdog.settings import Settings
from torch_npu_watchdog.text import say

# The file comes first, so that it is there when a rank raises. On a healthy disk that is quick.
_FILE_TIMEOUT = 0.5
_PRINT_TIMEOUT = 0.1


class Outputs:
    """Each kind has a thread of its own, since each may go to another disk."""

    def __init__(self, roster: Roster, settings: Settings) -> None:
        self._roster, self._settings = roster, settings
        self._size = sum(len(node.ranks) for node in roster.nodes)
        self._incidents = Worker("write the incident file")
        self._verdicts = Worker("keep the verdict for the exporter")
        self._log = Worker("print")
        self._dumps = Worker("dump the flight recorder")
        self._statuses = Worker("write the status file")
        self._status_names: dict[int, str] = {}
        self._status_written: dict[int, tuple[object, float]] = {}
        self._pipes: dict[int, int] = {}
        if settings.status_folder and settings.status_interval <= 0:
            self.say("warning: TORCH_HCCL_STATUS_SAVE_INTERVAL must be positive, so 2 is used.")
        for rank in roster.nodes[roster.node].ranks if settings.pipe_prefix else ():
            self._dumps.submit(functools.partial(self._open_pipe, rank))

    def is_idle(self) -> bool:
        """Whether all that was asked for has been written."""
        workers = self._incidents, self._verdicts, self._log, self._dumps, self._statuses
        return all(worker.is_idle() for worker in workers)

    def say(self, message: str) -> None:
        """Writes to the job's log."""
        self._log.submit(lambda: say(message))

    def report(self, incident: Incident) -> str:
        """Writes and prints an incident, and returns its message."""
        paths: list[Path | None] = [None]
        place = self._settings, self._roster.job, self._roster.node
        is_free = self._incidents.is_idle(_PRINT_TIMEOUT)
        self._incidents.submit(lambda: paths.append(incident_writer.write(incident, *place)))
        self._incidents.is_idle(_FILE_TIMEOUT * is_free)
        message = incident_writer.message(incident, paths[-1])
        self.say(f"resolved: {incident.summary}" if incident.resolved else message)
        self._log.is_idle(_PRINT_TIMEOUT)
        return message

    def keep(self, verdict: KeptVerdict) -> None:
        """Stores a fatal verdict for the exporter and the launcher."""
        name = f"{self._roster.job}-node{self._roster.node}"
        self._verdicts.submit(lambda: folders.keep_verdict(verdict, name, self._settings.temporary))

    def dump(self, rank: int, traces: list[Path]) -> None:
        """Writes a rank's flight recorder from its trace files."""

        def write() -> None:
            read = [trace for path in traces if (trace := folders.read_record(Trace, path))]
            path = recorder_writer.default_path(self._settings, self._roster.job, rank)
            recorder_writer.write(path, read)

        if self._settings.recorder_size > 0:
            self._dumps.submit(write)

    def dump_requests(self) -> list[int]:
        """The ranks whose pipe has been written to."""
        ranks = []
        for rank, pipe in list(self._pipes.items()):
            with contextlib.suppress(BlockingIOError):
                if os.read(pipe, 1 << 16):
                    ranks.append(rank)
        return ranks

    def keep_status(self, state: RankState, error: str, now: float) -> None:
        """Writes a rank's status file, if those are on and there is news or it is due."""
        if not self._settings.status_folder or not state.groups:
            return
        interval = self._settings.status_interval if self._settings.status_interval > 0 else 2
        news = error, state.state
        before, written_at = self._status_written.get(state.rank, (None, -math.inf))
        is_due = state.state == "running" and now - written_at >= interval
        if news != before or (is_due and self._statuses.is_idle()):
            self._status_written[state.rank] = news, now
            name = status_writer.file_name(state, self._size)
            path = Path(
                self._settings.status_folder, self._status_names.setdefault(state.rank, name)
            )
            self._statuses.submit(lambda: status_writer.write(path, state, self._size, error))

    def _open_pipe(self, rank: int) -> None:
        self._pipes[rank] = files.open_pipe(Path(f"{self._settings.pipe_prefix}{rank}.pipe"))
