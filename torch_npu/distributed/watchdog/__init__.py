"""The watchdog of this rank: what it sees, and what it decides."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu.utils._error_code import ErrCode, dist_error

__all__ = ["dump", "on_incident", "status"]

_Callback = TypeVar("_Callback", bound=Callable[[dict[str, Any]], object])
_callbacks: list[Callable[[dict[str, Any]], object]] = []


def status() -> dict[str, Any]:
    """The job's `run_id`, the state of this node's `ranks`, and the current `incident` or None."""
    current: dict[str, Any] = json.loads(_c10d._watchdog_status())
    return current


def dump(path: str | os.PathLike[str] | None = None) -> Path:
    """Writes this rank's flight recorder, in the format that `torchfrtrace` reads.

    Returns the file, which by default is where a failure would put it.
    """
    given = None if path is None else os.fsencode(os.path.abspath(path))
    return Path(os.fsdecode(_c10d._dump_recorder(given)))


def on_incident(callback: _Callback) -> _Callback:
    """Has `callback(incident)` called on a helper thread, for warnings and fatal verdicts.

    The incident is a dict with the keys of an incident file. Works as a decorator too.
    """
    if not callable(callback):
        raise TypeError(f"Expected a function, but got {callback!r}." + dist_error(ErrCode.TYPE))
    _callbacks.append(callback)
    return callback
