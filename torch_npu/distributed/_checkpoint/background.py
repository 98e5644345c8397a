"""Saves that need nothing but the file system once they have begun.

The ranks plan together, on the caller's thread. Each then writes its part on a thread of its own,
and leaves a report in a folder beside the checkpoint. Rank 0 commits the checkpoint when it has all
reports, and removes that folder to say so. A destroyed group or a failed device therefore loses no
save.
"""

import contextlib
import io
import os
import pickle
import shutil
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private.checkpoint import _DistWrapper, _wrap_exception
from torch_npu.distributed._checkpoint import at_exit
from torch_npu.distributed._checkpoint.step_folders import StepFolders

# A rank that is at work touches a file this often. When none has for long, the missing are dead.
_HEARTBEAT_SECONDS = 1.0
_HEARTBEAT_TIMEOUT_SECONDS = 30.0
_MAX_POLL_SECONDS = 0.5

_abandoned = threading.Event()


def abandon_all() -> None:
    """Makes this process's saves fail, so that none waits for a rank that has gone."""
    _abandoned.set()


def forget_abandoned() -> None:
    """Returns when they have ended. Their failure is then none of the process's."""
    while at_exit.unreported_saves:
        join, _ = at_exit.unreported_saves.popitem()
        join()
    _abandoned.clear()


def _check_not_abandoned() -> None:
    if _abandoned.is_set():
        raise RuntimeError("The job is being restarted." + dist_error(ErrCode.UNAVAIL))


class CachingSavePlanner(DefaultSavePlanner):
    """Keeps its plan while no rank's changes, because training waits for the planning."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.ranks = _DistWrapper(group, group is not None, coordinator_rank=0)
        self.progress = 0
        self._planned: SavePlan | None = None

    def plan_with_all_ranks(self, state: dict[str, Any], writer: FileSystemWriter) -> None:
        """Sets `local_plan`. Every rank must call it."""
        self.set_up_planner(state, writer.storage_meta(), self.ranks.is_coordinator)
        own = self.create_local_plan()
        if not all(self.ranks.all_gather_object(own == self._planned)):
            self._planned = None
            self.local_plan = self.ranks.reduce_scatter(
                "plan",
                lambda: own,
                lambda plans: writer.prepare_global_plan(self.create_global_plan(plans)[0]),
            )
            self._planned = own

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        _check_not_abandoned()
        self.progress += 1
        return super().resolve_data(write_item)


class BackgroundSave:
    """One rank's part in a save.

    Threads: both are daemons, so that a stuck disk cannot hold the process past a deadline.
    """

    def __init__(
        self,
        folders: StepFolders,
        step: int,
        reports: Path,
        planner: CachingSavePlanner,
        timeout: float,
    ) -> None:
        self.path = folders.complete(step)
        self.outcome: futures.Future[None] = futures.Future()
        self._folders, self._step, self._planner, self._timeout = folders, step, planner, timeout
        self._reports = reports
        self._rank, self._size = planner.ranks.get_rank(), planner.ranks.get_world_size()
        # The next save removes the reports, and with them this way to the folder. So a node that
        # wakes up after it has been replaced cannot write into a later attempt at the same step.
        partial = reports / os.pardir / folders.partial(step).name
        # Copying ahead would use the device's streams.
        self._writer = FileSystemWriter(partial, per_thread_copy_ahead=0)
        self._is_awaited = False
        self._is_given_up = False

    @staticmethod
    def prepare_reports(folders: StepFolders, step: int) -> Path:
        """Creates the folder in which the ranks report. One rank calls it."""
        reports = folders.new_reports(step)
        (reports / "written").mkdir()
        (reports / "failed").mkdir()
        (reports / "heartbeat").touch()
        return reports

    def plan(self, state: dict[str, Any]) -> None:
        """Agrees with the other ranks on who writes what."""
        self._planner.plan_with_all_ranks(state, self._writer)

    def start(self) -> None:
        """Begins to write what was planned, and returns."""
        threading.Thread(target=self._run, name="npu-checkpoint", daemon=True).start()

    def join(self) -> BaseException | None:
        """Waits, for as long as the save makes progress, and returns its error."""
        self._is_awaited = True
        while not self._is_given_up:
            progress = self._planner.progress
            if futures.wait([self.outcome], self._timeout).done:
                return self.outcome.exception()
            self._is_given_up = self._planner.progress == progress
        return TimeoutError(
            f"Writing {self.path} has made no progress for {self._timeout:g} s."
            + dist_error(ErrCode.TIMEOUT)
        )

    def _run(self) -> None:
        try:
            with self._heartbeat():
                self._write_part()
            if self._rank == 0:
                self._poll(lambda: not self._missing())
                with self._heartbeat():
                    self._commit()
            else:
                self._poll(self._is_committed)
        except BaseException as error:
            self.outcome.set_exception(self._report_failure(error))
        else:
            self.outcome.set_result(None)

    def _write_part(self) -> None:
        try:
            results = self._writer.write_data(self._planner.local_plan, self._planner).wait()
        finally:
            self._planner.state_dict = {}  # The copy on the host.
        self._report("written", pickle.dumps(results))

    def _commit(self) -> None:
        # These are as trusted as the checkpoint, which is a pickle in the same folder.
        reports = (self._reports / "written" / str(rank) for rank in range(self._size))
        results = [pickle.loads(report.read_bytes()) for report in reports]
        self._writer.finish(self._planner.metadata, results)
        self._folders.publish(self._step)
        spent = self._reports.rename(f"{self._reports}_spent")
        shutil.rmtree(spent, ignore_errors=True)  # Otherwise the next save does.

    def _is_committed(self) -> bool:
        # Listing a folder, unlike asking for a name in it, gets past NFS's cache.
        names = os.listdir(self._folders.path)
        return self.path.name in names and self._reports.name not in names

    def _missing(self) -> list[int]:
        written = set(os.listdir(self._reports / "written"))
        return [rank for rank in range(self._size) if str(rank) not in written]

    def _report(self, kind: str, content: bytes) -> None:
        draft = self._reports / f"{kind}-{self._rank}"
        draft.write_bytes(content)
        draft.rename(self._reports / kind / str(self._rank))

    def _report_failure(self, error: BaseException) -> CheckpointException:
        if isinstance(error, CheckpointException):  # Another rank's.
            return error
        with contextlib.suppress(OSError):
            try:
                text = "".join(traceback.format_exception_only(error)).strip()
                self._report("failed", text.encode(errors="backslashreplace"))
            except OSError:  # A full disk still takes an empty file.
                (self._reports / "failed" / str(self._rank)).touch()
        return CheckpointException("write", {self._rank: _wrap_exception(error)})

    def _raise_failures(self) -> None:
        for report in (self._reports / "failed").iterdir():
            text = report.read_text() or "it could not write to the disk"
            error = RuntimeError(f"Rank {report.name} failed to save {self.path}: {text}")
            raise CheckpointException("write", {int(report.name): _wrap_exception(error)})

    def _poll(self, is_over: Callable[[], bool]) -> None:
        pause, silence, heartbeat = 0.005, 0.0, None
        while not is_over():
            _check_not_abandoned()
            latest = heartbeat
            with contextlib.suppress(FileNotFoundError):  # Rank 0 is removing the reports.
                self._raise_failures()
                with (self._reports / "heartbeat").open() as file:
                    latest = os.fstat(file.fileno()).st_mtime_ns
            # Pauses are added up, so that time in which the job was stopped does not count.
            silence = silence + pause if self._is_awaited and latest == heartbeat else 0.0
            if silence > _HEARTBEAT_TIMEOUT_SECONDS:
                if (self.path / ".metadata").is_file():
                    return  # Rank 0 died after the commit.
                raise TimeoutError(
                    f"Ranks {self._missing() or [0]} have died or stopped in the middle of saving "
                    f"{self.path}." + dist_error(ErrCode.TIMEOUT)
                )
            heartbeat = latest
            self._planner.progress += 1
            _abandoned.wait(pause := min(2 * pause, _MAX_POLL_SECONDS))

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        over = threading.Event()

        def beat() -> None:
            progress, idle = -1, 0.0
            while not over.wait(_HEARTBEAT_SECONDS) and idle < self._timeout:
                idle = idle + _HEARTBEAT_SECONDS if progress == self._planner.progress else 0.0
                progress = self._planner.progress
                with contextlib.suppress(OSError):
                    os.utime(self._reports / "heartbeat")

        threading.Thread(target=beat, name="npu-checkpoint-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            over.set()
