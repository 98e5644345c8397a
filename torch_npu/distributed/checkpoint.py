"""Distributed checkpoints that survive a kill, and can be written in the background on `hccl`."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.stateful import Stateful

from torch_npu.utils._error_code import ErrCode, dist_error

__all__ = ["CheckpointFolder"]

_WHOLE = re.compile(r"step-(0|[1-9][0-9]*)")
_PARTIAL = re.compile(r"step-[0-9]+\.partial")
_T = TypeVar("_T")


class CheckpointFolder:
    """One job's checkpoints: for each a folder `step-N`, as `torch.distributed.checkpoint` saves.

    A checkpoint gets its name only when every rank's part is on disk. With `keep`, all but that
    many are then removed. Every rank must make the same calls, and see the same files.
    """

    def __init__(self, path: str | os.PathLike[str], *, keep: int | None = None) -> None:
        if keep is not None:
            _check_int("keep", keep, least=1)
        self._path = Path(path).expanduser().absolute()
        self._keep = keep
        self._saving: Future[None] | None = None
        self._is_closed = False
        self._group = _new_group() if dist.is_initialized() else None
        uses_npu = self._group is not None and torch.device("cpu") not in self._group._device_types
        self._stream = torch.Stream("npu") if uses_npu else None
        # Interpreter exit joins this thread, so a script may end while a save is under way.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="npu-checkpoint")

    def __enter__(self) -> "CheckpointFolder":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:  # After an error the other ranks may never finish their parts.
            self.close()

    def latest(self) -> int | None:
        """The step of the newest whole checkpoint, or None."""
        self.wait()
        return self._on_first_rank(lambda: max(self._steps(), default=None))

    def load(self, state: dict[str, Any], step: int | None = None) -> int:
        """Fills `state` in place from a checkpoint, by default the newest, and returns its step.

        The number of ranks and the sharding may differ from those that saved it.
        """
        if step is not None:
            _check_int("step", step, least=0)
        self.wait()
        steps = self._on_first_rank(self._steps)
        step = max(steps, default=None) if step is None else step
        if step is None or step not in steps:
            which = f"no step {step}, only {steps}" if steps else "no checkpoint"
            raise FileNotFoundError(f"{self._path} has {which}." + dist_error(ErrCode.NOT_FOUND))
        _check_optimizers(state, self._whole(step))
        load(state, checkpoint_id=self._whole(step), **self._ranks())
        return step

    def save(self, state: dict[str, Any], step: int, *, blocking: bool = True) -> None:
        """Writes `state` as the checkpoint of `step`, which must be later than any in the folder.

        Unless `blocking`, it returns once `state` is copied to the host. An error in writing is
        then raised by the next call.
        """
        _check_int("step", step, least=0)
        self.wait()
        self._check_agreed(step)
        self._on_first_rank(lambda: self._prepare(step))
        if blocking:
            self._write(state, step)
        else:
            self._saving = self._writer.submit(self._write_aside, _copy_to_host(state), step)

    def wait(self) -> None:
        """Returns when the save under way, if there is one, is whole on disk."""
        if self._is_closed:
            raise ValueError(f"{self._path} has been closed." + dist_error(ErrCode.UNAVAIL))
        if self._saving is not None:
            self._saving.exception()  # Ctrl-C here leaves the save to be waited for again.
            saving, self._saving = self._saving, None
            saving.result()

    def close(self) -> None:
        """Waits, then gives up the thread and the group. Call it before destroying the default."""
        if self._is_closed:
            return
        self.wait()
        self._is_closed = True
        self._writer.shutdown()
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def _check_agreed(self, step: int) -> None:
        if self._group is None:
            return
        steps = [step] * self._group.size()
        dist.all_gather_object(steps, step, group=self._group)
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks are saving different steps: {sorted(set(steps))}."
                + dist_error(ErrCode.PARAM)
            )

    def _ranks(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self._group is None}

    def _write_aside(self, state: dict[str, Any], step: int) -> None:
        if self._stream is not None:
            # On the training's stream, each would wait for the other's slowest rank.
            torch.accelerator.set_stream(self._stream)
        self._write(state, step)

    def _write(self, state: dict[str, Any], step: int) -> None:
        save(state, checkpoint_id=self._partial(step), **self._ranks())
        self._on_first_rank(lambda: self._publish(step))

    def _on_first_rank(self, action: Callable[[], _T]) -> _T:
        """Gives every rank the result or the error, so that none is left waiting."""
        if self._group is None:
            return action()
        outcome: list[Any] = [None, None]
        if self._group.rank() == 0:
            try:
                outcome[0] = action()
            except OSError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        result: _T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result

    def _whole(self, step: int) -> Path:
        return self._path / f"step-{step}"

    def _partial(self, step: int) -> Path:
        return self._path / f"step-{step}.partial"

    def _entries(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        with contextlib.suppress(FileNotFoundError):
            yield from filter(None, map(pattern.fullmatch, os.listdir(self._path)))

    def _steps(self) -> list[int]:
        steps = (int(entry[1]) for entry in self._entries(_WHOLE))
        # A folder that merely has such a name is not ours to load or remove.
        return sorted(step for step in steps if (self._whole(step) / ".metadata").is_file())

    def _prepare(self, step: int) -> None:
        newest = max([-1, *self._steps()])
        if newest >= step or self._whole(step).exists():
            raise FileExistsError(
                f"Cannot save step {step}, because {self._whole(max(newest, step))} exists. Resume "
                "from it, remove it, or choose another folder." + dist_error(ErrCode.PARAM)
            )
        for entry in self._entries(_PARTIAL):
            shutil.rmtree(self._path / entry[0])
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._partial(step).mkdir()

    def _publish(self, step: int) -> None:
        _flush_names(self._partial(step))
        self._partial(step).rename(self._whole(step))
        _flush_names(self._path)
        for old in self._steps()[: -self._keep] if self._keep else []:
            # Renamed first, so that a kill leaves no half of it under a good name.
            shutil.rmtree(self._whole(old).rename(self._partial(old)))


def _check_int(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(
            f"{name} must be an integer of at least {least}, but got {value!r}."
            + dist_error(ErrCode.VALUE)
        )


def _check_optimizers(state: dict[str, Any], checkpoint: Path) -> None:
    """PyTorch fills only what exists, so it would skip a new optimizer's moments without a word."""
    for key, each in state.items():
        if isinstance(each, torch.optim.Optimizer) and not any(each.state.values()):
            saved = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
            if any(name.startswith(f"{key}.state.") for name in saved):
                raise ValueError(
                    f"The optimizer {key!r} has no state yet, so that in {checkpoint} would be "
                    "left out. Create it first, with torch.distributed.checkpoint.state_dict."
                    "get_optimizer_state_dict(model, optimizer)." + dist_error(ErrCode.PARAM)
                )


def _new_group() -> Any:
    """Collectives from a second thread need a group of their own, or ranks would mix them up."""
    world: Any = dist.group.WORLD
    return dist.new_group(
        timeout=world._get_backend(world._device_types[0]).options._timeout, group_desc="checkpoint"
    )


def _copy_to_host(state: dict[str, Any]) -> Any:
    plain = {
        key: each.state_dict() if isinstance(each, Stateful) else each
        for key, each in state.items()
    }
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    with contextlib.closing(DefaultStager(options)) as stager:
        return stager.stage(plain)


def _flush_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
