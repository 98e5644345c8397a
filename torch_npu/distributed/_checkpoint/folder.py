"""`CheckpointFolder`: checkpoints on disk, which can be written in the background on `hccl`."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.constants import default_pg_timeout

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private.checkpoint import flatten_state_dict
from torch_npu.distributed._checkpoint import at_exit, call_signatures
from torch_npu.distributed._checkpoint.background import BackgroundSave, CachingSavePlanner
from torch_npu.distributed._checkpoint.state_dicts import (
    InPlaceLoadPlanner,
    RequestedKeys,
    as_dicts,
    can_copy_to_host,
    check_no_nested_dtensors,
    copy_to_host,
    hand_back,
)
from torch_npu.distributed._checkpoint.step_folders import StepFolders

_T = TypeVar("_T")


class CheckpointFolder:
    """One job's checkpoints: for each a folder `step-N`, as `torch.distributed.checkpoint` saves.

    A checkpoint gets its name only when every rank's part is on disk. With `keep`, all but that
    many are then removed. Every rank must make the same calls, and see the same files.
    """

    def __init__(self, path: str | os.PathLike[str], *, keep: int | None = None) -> None:
        if keep is not None:
            check_int("keep", keep, least=1)
        self._path = Path(path).expanduser().absolute()
        self._folders = StepFolders(self._path, keep)
        self._saving: BackgroundSave | None = None
        self._is_closed = False
        self._group = _new_group() if dist.is_initialized() else None
        self._planner = CachingSavePlanner(self._group)

    def __enter__(self) -> "CheckpointFolder":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            self.close()
        elif self._saving is not None and not isinstance(error, KeyboardInterrupt):
            # A failure would hide the error that is passing, so the end of the process tells of it.
            at_exit.wait_through_exits(self._saving.join)

    def latest(self) -> int | None:
        """The step of the newest whole checkpoint, or None."""
        return max(self._steps(), default=None)

    def load(self, state: dict[str, Any], step: int | None = None, *, strict: bool = True) -> int:
        """Fills `state` in place from a checkpoint, by default the newest, and returns its step.

        The number of ranks and the sharding may differ from those that saved it. `state` may omit
        whole entries, but if `strict`, each that it has needs a place for all that was saved in it.
        """
        if step is not None:
            check_int("step", step, least=0)
        steps = self._steps()
        step = max(steps, default=None) if step is None else step
        if step is None or step not in steps:
            which = f"no step {step}, only {steps}" if steps else "no checkpoint"
            raise FileNotFoundError(f"{self._path} has {which}." + dist_error(ErrCode.NOT_FOUND))
        checkpoint, dicts = self._folders.complete(step), as_dicts(state)
        if strict:
            self._check_covers_checkpoint(dicts, checkpoint)
        load(dicts, checkpoint_id=checkpoint, planner=InPlaceLoadPlanner(), **self._ranks())
        hand_back(dicts, state)
        return step

    def save(self, state: dict[str, Any], step: int, *, blocking: bool = True) -> None:
        """Writes `state` as the checkpoint of `step`, which must be later than any in the folder.

        Unless `blocking`, it returns once `state` is copied to the host. An error in writing is
        then raised by the next call, or else fails the process when that ends.
        """
        check_int("step", step, least=0)
        try:
            self._save(state, step, bool(blocking))
        except SystemExit:  # From a signal's handler.
            path, error = self._folders.complete(step), RuntimeError("The script exited in save().")
            if self._saving is None or self._saving.path != path:
                at_exit.unreported_saves[lambda: None if path.is_dir() else error] = path
            raise

    def wait(self) -> None:
        """Returns when the save under way, if there is one, is whole on disk."""
        if self._is_closed:
            raise ValueError(f"{self._path} has been closed." + dist_error(ErrCode.UNAVAIL))
        if (saving := self._saving) is None:
            return
        error = saving.join()  # Ctrl-C here leaves the save to be waited for again.
        self._saving = None
        at_exit.unreported_saves.pop(saving.join, None)
        if error is not None:
            # A stuck writer may still hold the old one.
            self._planner = CachingSavePlanner(self._group)
            raise error

    def close(self) -> None:
        """Waits, then gives up the group, unless that has gone with the default one."""
        if self._is_closed:
            return
        self.wait()
        self._is_closed = True
        if self._group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(self._group)

    def _save(self, state: dict[str, Any], step: int, blocking: bool) -> None:
        self.wait()
        mine = step, blocking, call_signatures.of_this_rank()
        call_signatures.check_save(self._planner.ranks.all_gather_object(mine))
        dicts = as_dicts(state)
        check_no_nested_dtensors(flat := flatten_state_dict(dicts)[0])
        self._on_first_rank(lambda: self._folders.prepare(step))
        if blocking or not can_copy_to_host(flat):
            save(dicts, checkpoint_id=self._folders.partial(step), **self._ranks())
            self._on_first_rank(lambda: self._folders.publish(step))
            return
        reports = self._on_first_rank(lambda: BackgroundSave.prepare_reports(self._folders, step))
        timeout = default_pg_timeout if self._group is None else timeout_of(self._group)
        saving = BackgroundSave(
            self._folders, step, reports, self._planner, timeout.total_seconds()
        )
        saving.plan(copy_to_host(dicts))
        at_exit.unreported_saves[saving.join] = saving.path
        self._saving = saving
        saving.start()
        if at_exit.has_begun:  # Nothing later would wait for it.
            self.wait()

    def _steps(self) -> list[int]:
        self.wait()
        return self._on_first_rank(self._folders.steps)

    def _set_aside(self, step: int) -> None:
        self.wait()
        self._on_first_rank(lambda: self._folders.set_aside(step))

    def _save_aside(self, dicts: dict[str, Any], step: int, instead_of: str | None) -> str:
        self.wait()
        aside = self._on_first_rank(lambda: self._folders.new_aside(step))
        save(dicts, checkpoint_id=aside, **self._ranks())
        if instead_of:
            self._on_first_rank(lambda: shutil.rmtree(instead_of, ignore_errors=True))
        return aside

    def _check_is_new(self, step: int) -> None:
        self.wait()
        self._on_first_rank(lambda: self._folders.check_is_new(step))

    def _check_covers_checkpoint(self, dicts: dict[str, Any], checkpoint: Path) -> None:
        requested = RequestedKeys(dicts)
        # Ranks may hold different entries, as the stages of a pipeline do.
        for other in self._planner.ranks.gather_object(requested) or ():
            requested.add(other)
        self._on_first_rank(lambda: requested.check_covers(checkpoint))

    def _ranks(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self._group is None}

    def _on_first_rank(self, action: Callable[[], _T]) -> _T:
        """Gives every rank the result or the error, so that none is left waiting."""
        if self._group is None:
            return action()
        outcome: list[Any] = [None, None]
        if self._group.rank() == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        outcome = self._planner.ranks.broadcast_object(outcome)
        result: _T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result


def check_int(name: str, value: object, least: int) -> None:
    """Raises ValueError for an argument that is no integer, or too small."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(
            f"{name} must be an integer of at least {least}, but got {value!r}."
            + dist_error(ErrCode.VALUE)
        )


def timeout_of(group: Any) -> Any:
    """The timeout of a group's operations, as a timedelta."""
    return group._get_backend(group._device_types[0]).options._timeout


def _new_group() -> Any:
    return dist.new_group(timeout=timeout_of(dist.group.WORLD), group_desc="checkpoint")
