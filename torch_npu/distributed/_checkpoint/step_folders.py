"""The entries of a checkpoint folder: which are whole, and how they come and go."""

import contextlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch_npu._errors import ErrCode, dist_error

_COMPLETE = re.compile(r"step-(0|[1-9][0-9]*)")
_LEFTOVER = re.compile(r"step-[0-9]+\.(partial|reports-\w+)")


class StepFolders:
    """The folders `step-N` under `path`, of which the newest `keep` stay."""

    def __init__(self, path: Path, keep: int | None) -> None:
        self.path = path
        self._keep = keep

    def complete(self, step: int) -> Path:
        """Where a step's checkpoint lies once it is whole."""
        return self.path / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Where it lies while it is written or removed."""
        return self.path / f"step-{step}.partial"

    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in ascending order."""
        named = sorted(int(entry[1]) for entry in self._matching(_COMPLETE))
        for entry in map(self.complete, named):
            if entry.is_symlink() and not entry.exists():
                warnings.warn(f"{entry} links to nothing, so it is passed over.", stacklevel=1)
        # An entry that merely has such a name is not ours to load or remove.
        return [step for step in named if (self.complete(step) / ".metadata").is_file()]

    def check_is_new(self, step: int) -> None:
        """Raises if there is a checkpoint of this step, or of a later one."""
        newest = max([-1, *self.steps()])
        if newest >= step or os.path.lexists(self.complete(step)):
            raise FileExistsError(
                f"Cannot save step {step}, because {self.complete(max(newest, step))} exists. "
                "Resume from it, remove it, or choose another folder." + dist_error(ErrCode.PARAM)
            )

    def prepare(self, step: int) -> None:
        """Removes what earlier saves have left, and creates the step's partial folder."""
        self.check_is_new(step)
        for entry in self._matching(_LEFTOVER):
            with _warn_if_not_removed(leftover := self.path / entry[0]):
                _remove(leftover)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.partial(step).mkdir()

    def new_reports(self, step: int) -> Path:
        """A folder whose name no writer of an earlier attempt knows."""
        return Path(tempfile.mkdtemp(prefix=f"step-{step}.reports-", dir=self.path))

    def publish(self, step: int) -> None:
        """Gives the step's folder its final name, and removes the checkpoints beyond `keep`."""
        _fsync_folder(self.partial(step))
        self.partial(step).rename(self.complete(step))
        _fsync_folder(self.path)
        if self._keep is None:
            return
        steps = self.steps()
        kept = {self.complete(each).resolve() for each in steps[-self._keep :]}
        # Links go first, while what they name is still there.
        for old in sorted(
            steps[: -self._keep], key=lambda each: not self.complete(each).is_symlink()
        ):
            if self.complete(old).resolve() not in kept:
                with _warn_if_not_removed(self.complete(old)):
                    # Renamed first, so that a kill leaves no half of it under a good name.
                    _remove(self.complete(old).rename(self.partial(old)))

    def set_aside(self, step: int) -> None:
        """Renames a checkpoint that must not be resumed, if there is one. Ranks may race."""
        if step in self.steps():
            aside = self.new_aside(step)
            try:
                self.complete(step).rename(aside)
            except FileNotFoundError:
                return os.rmdir(aside)
            warnings.warn(f"Step {step} is in doubt, and has been moved to {aside}.", stacklevel=1)

    def new_aside(self, step: int) -> str:
        """An empty folder for a step in doubt."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix=f"step-{step}.doubted-", dir=self.path)

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        with contextlib.suppress(FileNotFoundError):
            yield from filter(None, map(pattern.fullmatch, os.listdir(self.path)))


def _remove(entry: Path) -> None:
    if entry.is_symlink() or not entry.is_dir():
        entry.unlink()
    else:
        shutil.rmtree(entry)


@contextlib.contextmanager
def _warn_if_not_removed(old: Path) -> Iterator[None]:
    """What cannot be removed must not keep a job from saving."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Could not remove {old}: {error}", stacklevel=1)


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
