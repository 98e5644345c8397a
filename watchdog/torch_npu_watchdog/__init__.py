"""Names the rank that made a distributed job hang or fail.

`import torch` loads this package. With `TORCH_NPU_WATCHDOG=all` it follows every process group.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch_npu_watchdog import settings

__all__ = ["dump", "on_incident", "status"]

_Callback = TypeVar("_Callback", bound=Callable[[dict[str, Any]], object])


def status() -> dict[str, Any]:
    """The job's `run_id`, the state of this node's `ranks`, and the current `incident` or None."""
    from torch_npu_watchdog.rank import job

    return job.current().status()


def dump(path: str | os.PathLike[str] | None = None) -> Path:
    """Writes this rank's flight recorder, in the format that `torchfrtrace` reads.

    Returns the file, which by default is where a failure would put it.
    """
    from torch_npu_watchdog.rank import job

    return job.current().dump(None if path is None else Path(os.path.abspath(path)))


def on_incident(callback: _Callback) -> _Callback:
    """Has `callback(incident)` called on a helper thread, for warnings and fatal verdicts.

    The incident is a dict with the keys of an incident file. Works as a decorator too.
    """
    from torch_npu_watchdog.rank import callbacks

    if not callable(callback):
        raise TypeError(f"Expected a function, but got {callback!r}.")
    callbacks.registered.append(callback)
    return callback


def _autoload() -> None:
    """The entry point for `import torch`."""
    if settings.text("TORCH_NPU_WATCHDOG"):
        from torch_npu_watchdog import startup  # noqa: F401  (unless the .pth file has)

        _install()


def _install() -> None:
    """The variable is read again whenever a group is made."""
    from torch_npu_watchdog.rank import ending
    from torch_npu_watchdog.recorder import hooks

    ending.install()
    hooks.install()
