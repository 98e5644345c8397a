"""`MemoryCheckpoint`: what is saved when, and which step is resumed."""

import contextlib
import hashlib
import os
import warnings
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_npu._errors import ErrCode, dist_error
from torch_npu.distributed import _doubt, _keeper, _useful_time
from torch_npu.distributed._checkpoint import call_signatures
from torch_npu.distributed._checkpoint.folder import CheckpointFolder, check_int
from torch_npu.distributed._checkpoint.replicas import Replicas, Survey
from torch_npu.distributed._checkpoint.sigterm import HeldSigterm
from torch_npu.distributed._checkpoint.slots import Slots
from torch_npu.distributed._checkpoint.snapshot import Layout, Snapshot, read, restore
from torch_npu.distributed._checkpoint.state_dicts import as_dicts, hand_back
from torch_npu.distributed._checkpoint.write_through import WriteThrough
from torch_npu_watchdog import settings
from torch_npu_watchdog.diagnosis.signatures import Signatures

_open: dict[str, "MemoryCheckpoint"] = {}  # By the name of their memory.


class _Request(NamedTuple):
    step: int
    blocking: bool
    size: int
    wants_disk: bool
    is_signalled: bool
    is_doubted: bool
    signatures: Signatures


class MemoryCheckpoint:
    """The last two steps, in host memory that outlives the worker, with a copy on another node.

    It writes through to `folder` `every` so many steps, on SIGTERM and at the end, and falls back
    on it. Every rank of the default group must make the same calls.
    """

    def __init__(self, folder: CheckpointFolder | None = None, *, every: int | None = None) -> None:
        if not isinstance(folder, CheckpointFolder | None):
            raise TypeError(
                f"Expected a CheckpointFolder, but got {type(folder)}." + dist_error(ErrCode.TYPE)
            )
        if every is not None:
            check_int("every", every, least=1)
            _check_has_folder(folder, "every")
        self._folder, self._group = folder, dist.group.WORLD
        self._disk = WriteThrough(folder, every) if folder else None
        self._name = hashlib.sha256(os.fsencode(folder._path) if folder else b"").hexdigest()[:16]
        if (other := _open.get(self._name)) and other._group is self._group:
            raise ValueError(
                "Another MemoryCheckpoint is open, and they would share their memory. Close it, or "
                "give each a folder of its own." + dist_error(ErrCode.PARAM)
            )
        if other:  # An earlier attempt has left it open.
            other._release()
        self._step = -1  # The last that was saved or loaded.
        self._layout: Layout | None = None  # Of that step, unless only a part was loaded.
        self._is_doubted = False
        keeper, place = _keeper.address(), _place_on_node()
        with contextlib.ExitStack() as parts:
            slots = Slots(lambda index: _keeper.open_file(keeper, f"{place}/{self._name}/{index}"))
            parts.callback(slots.close)
            self._replicas = Replicas(slots, keeper)
            parts.callback(self._replicas.close)
            record = _keeper.open_file(keeper, f"{place}/{_useful_time.FILE}")
            parts.callback(os.close, record)
            self._parts = parts.pop_all()
        self._useful = _useful_time.UsefulTime(record)
        self._sigterm = HeldSigterm(is_wanted=folder is not None)
        _open[self._name] = self

    def __enter__(self) -> "MemoryCheckpoint":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            return self.close()
        try:
            # NaN in one step's collective may come from the weights that the one before has left.
            is_nan = isinstance(error, dist.DistBackendError) and str(error).startswith(
                "nonfinite:"
            )
            if is_nan:
                self._replicas.doubt()
            if self._folder:
                self._folder.__exit__(kind, error, traceback)
                if is_nan:  # Now, since the mark in memory ends with the job.
                    self._folder._folders.set_aside(self._step)
        finally:
            self._release()

    def latest(self) -> int | None:
        """The newest step that is whole for all ranks, in memory or in the folder, or None."""
        survey, on_disk = self._look()
        newest = max([*on_disk, *(version.step for version in survey.whole)], default=None)
        if survey.newest and not survey.whole:
            warnings.warn(
                f"Step {survey.newest.step} in memory is in doubt, lacks a rank's part, or was "
                "saved by another number of ranks. "
                + ("No other is left." if newest is None else f"The folder has step {newest}."),
                stacklevel=2,
            )
        self._useful.restart()
        return newest

    def load(self, state: dict[str, Any], step: int | None = None, *, strict: bool = True) -> int:
        """Fills `state` in place as `CheckpointFolder.load` does, and returns the step.

        The folder is read only for a step that memory does not have.
        """
        if step is not None:
            check_int("step", step, least=0)
        survey, on_disk = self._look()
        in_memory = {version.step: version for version in survey.whole}
        steps = sorted({*in_memory, *on_disk})
        step = max(steps, default=None) if step is None else step
        if step is None or step not in steps:
            which = f"no step {step}, only {steps}" if steps else "no checkpoint"
            raise FileNotFoundError(f"There is {which}." + dist_error(ErrCode.NOT_FOUND))
        layout, due = None, -1
        if version := in_memory.get(step):
            slot, dicts = self._replicas.fetch(version, survey.whole[version]), as_dicts(state)
            layout, due = restore(slot, dicts, strict), slot.header.due
            if not all(self._replicas.exchange(layout is not None)):
                layout = self._layout if step == self._step else None
            hand_back(dicts, state)
        elif self._folder:
            self._folder.load(state, step, strict=strict)
            self._replicas.current = None
        self._step, self._layout, self._is_doubted = step, layout, False
        if self._disk:
            self._disk.resume(step, due, on_disk)
        _doubt.clear()
        self._useful.restart()
        return step

    def save(
        self,
        state: dict[str, Any],
        step: int,
        *,
        blocking: bool = False,
        write_through: bool = False,
    ) -> None:
        """Copies `state` to this node's memory as `step`, which must be later than the last.

        The other node's copy and the folder's follow in the background, unless `blocking`.
        `write_through` sends this step to the folder, whatever `every` says.
        """
        self._check_open()
        check_int("step", step, least=self._step + 1)
        if write_through:
            _check_has_folder(self._folder, "write_through")
        dicts = as_dicts(state)
        snapshot, disk = Snapshot(dicts), self._disk
        is_due = disk is not None and disk.is_due(step)
        requests = self._agree(step, bool(blocking), snapshot.size, write_through or is_due)
        is_signalled = any(each.is_signalled for each in requests)
        is_due = is_signalled or any(each.wants_disk for each in requests)
        if disk:
            disk.begin(step, is_due)
        if self._is_trusted(requests):
            sizes = [each.size for each in requests]
            self._replicas.save(snapshot, step, sizes, disk.due if disk else None)
            self._step, self._layout = step, snapshot.layout
            if disk and disk.due > disk.newest:
                disk.write(dicts, step)
        elif disk and is_due:
            self._write_last_step()
            disk.write_aside(dicts, step)
        self._useful.count(step)
        if blocking or is_signalled:
            self.wait()
        if is_signalled:  # A signal that has come since the agreement waits for the next save.
            self._replicas.exchange(None)  # So that no rank is still at its part when one ends.
            self._sigterm.deliver()

    def wait(self) -> None:
        """Returns when the last save has reached the other node, and the folder if it was due."""
        self._check_open()
        self._replicas.exchange(None)
        if self._folder:
            self._folder.wait()

    def close(self) -> None:
        """Gives the folder the last step, and waits. The memory stays until the job ends."""
        try:
            if _open.get(self._name) is self:
                self._write_last_step()
            if self._folder and not self._folder._is_closed:
                self._folder.wait()
        finally:
            self._release()

    def _look(self) -> tuple[Survey, list[int]]:
        self._check_open()
        survey = self._replicas.survey()
        if self._folder and survey.doubted:
            self._folder._set_aside(survey.doubted.step)
        return survey, self._folder._steps() if self._folder else []

    def _agree(self, step: int, blocking: bool, size: int, wants_disk: bool) -> list[_Request]:
        status = self._sigterm.is_pending, _doubt.is_raised(), call_signatures.of_this_rank()
        requests = self._replicas.exchange(_Request(step, blocking, size, wants_disk, *status))
        call_signatures.check_save(
            [(each.step, each.blocking, each.signatures) for each in requests]
        )
        return requests

    def _is_trusted(self, requests: list[_Request]) -> bool:
        doubters = [rank for rank, each in enumerate(requests) if each.is_doubted]
        if doubters and not self._is_doubted:
            warnings.warn(
                f"Step {requests[0].step} is not saved, because of suspected corruption on rank "
                f"{doubters[0]}. Saving goes on when the checks have been quiet for a while.",
                stacklevel=3,
            )
        self._is_doubted = bool(doubters)
        return not doubters

    def _write_last_step(self) -> None:
        """From memory, since the script's own state may have changed."""
        if not (disk := self._disk) or self._step <= disk.newest:
            return
        if self._group is not dist.group.WORLD or disk.folder._is_closed:
            why = "the folder was closed, or the process group destroyed, before the checkpoint"
        elif self._layout is None:
            why = "only a part of it was loaded, or it has a ShardedTensor"
        else:
            return disk.write(read(self._replicas.own(), self._layout), self._step)
        warnings.warn(f"Step {self._step} is in memory alone, because {why}.", stacklevel=3)

    def _check_open(self) -> None:
        if _open.get(self._name) is not self:
            raise ValueError("This MemoryCheckpoint is closed." + dist_error(ErrCode.UNAVAIL))

    def _release(self) -> None:
        if _open.get(self._name) is self:
            del _open[self._name]
            self._parts.close()
            self._sigterm.close()


def _check_has_folder(folder: CheckpointFolder | None, option: str) -> None:
    if folder is None:
        raise ValueError(
            f"{option} needs a CheckpointFolder to write to." + dist_error(ErrCode.PARAM)
        )


def _place_on_node() -> int:
    """Not LOCAL_RANK, which is 0 for all under --virtual-local-rank."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return int(settings.text("RANK") or rank) % int(settings.text("LOCAL_WORLD_SIZE") or 1)
