"""Which steps a `MemoryCheckpoint`'s folder has, and which it is owed."""

import warnings
from typing import Any

from torch_npu.distributed._checkpoint.folder import CheckpointFolder


class WriteThrough:
    """Every rank must make the same calls, and then has the same attributes."""

    def __init__(self, folder: CheckpointFolder, every: int | None) -> None:
        self.folder, self._every = folder, every
        self.due = -1  # The last step that was meant for the folder. It or a later one must arrive.
        self.newest = -1  # In the folder, or on its way there.
        self._previous: int | None = None  # The step before this one, in doubt or not.
        self._is_checked = False
        self._aside: str | None = None

    def resume(self, step: int, due: int, on_disk: list[int]) -> None:
        """A failure may have interrupted the write that was `due`."""
        self._previous, self.due, self.newest = step, due, max(on_disk, default=-1)
        self._is_checked = False

    def is_due(self, step: int) -> bool:
        """Whether `every` asks for this step. The answer is this rank's own."""
        return bool(self._every and step // self._every > (self._previous or 0) // self._every)

    def begin(self, step: int, is_due: bool) -> None:
        """Raises if the folder has later steps, which a restart would prefer to this one."""
        if not self._is_checked:
            self.folder._check_is_new(step)
        self._previous, self._is_checked = step, True
        if is_due:
            self.due = step

    def write(self, dicts: dict[str, Any], step: int) -> None:
        """In the background."""
        self.folder.save(dicts, step, blocking=False)
        self.newest = step

    def write_aside(self, dicts: dict[str, Any], step: int) -> None:
        """Under a name that nothing resumes, in the place of the last such step."""
        self._aside = self.folder._save_aside(dicts, step, instead_of=self._aside)
        warnings.warn(
            f"Step {step} is in doubt, and has been saved as {self._aside}.", stacklevel=4
        )
