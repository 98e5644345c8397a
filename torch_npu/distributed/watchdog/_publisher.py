"""Joins the C++ WatchDog of our `hccl` groups to the job that `torch_npu_watchdog` keeps.

Every `import torch` loads this, so the rest is imported only when a group needs it.
"""

import atexit
import contextlib
import contextvars
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._errors import ErrCode, dist_error

if TYPE_CHECKING:
    from torch_npu_watchdog.board.records import Trace

_may_begin_job = contextvars.ContextVar("may_begin_job", default=True)


def register() -> None:
    """Gives the extension its callbacks, and has the groups finished at exit."""
    _c10d._set_job_joiner(_join_job)
    _c10d._dump_hccl_trace, _c10d._dump_hccl_trace_json = _dump_hccl_trace, _dump_hccl_trace_json
    atexit.register(lambda: _finish_groups(getattr(sys, "last_value", None)))


@contextlib.contextmanager
def without_new_job() -> Iterator[None]:
    """A group that this thread makes inside is not watched, unless a job has all of its ranks."""
    before = _may_begin_job.set(False)
    try:
        yield
    finally:
        _may_begin_job.reset(before)


class _Publisher:
    def publish(self) -> None:
        _c10d._publish_state()

    def trace(self) -> "Trace":
        import msgspec

        from torch_npu_watchdog.board.records import Trace

        return msgspec.json.decode(_c10d._recorder_trace(), type=Trace)

    def tick(self, now: float) -> None:
        """It has a thread of its own."""

    def leave(self, error: BaseException | None) -> None:
        _finish_groups(error)


def _join_job(
    store: Any, name: str, ranks: list[int], rank: int, is_default: bool, timeout: timedelta
) -> tuple[bytes, list[int], bool]:
    """Gives the board, the job's ranks, and whether the job outlasts this group."""
    if not _may_begin_job.get():
        return b"", [], False
    from torch_npu_watchdog import settings
    from torch_npu_watchdog.rank import job as jobs
    from torch_npu_watchdog.rank.missing_ranks import RendezvousError

    # One that a group of another backend has begun.
    begun = (each for each in jobs.open_jobs() if "hccl" not in each.publishers)
    job = shared = next((each for each in begun if set(each.ranks) >= set(ranks)), None)
    try:
        secret, clone = _c10d._job_secret(store), _c10d._SpareConnections.clone
        job = job or jobs.create(store, secret, name, ranks, rank, timeout.total_seconds(), clone)
    except RendezvousError as error:
        raise dist.DistBackendError(f"{error}{dist_error(ErrCode.TIMEOUT)}") from None
    except settings.SettingError as error:
        raise RuntimeError(f"{error}{dist_error(ErrCode.VALUE)}") from None
    if job is None:
        return b"", [], False
    job.publishers["hccl"], job.ends_with_hccl = _Publisher(), is_default or not shared
    # After a rebuild, the other backends' groups go on in the new job.
    if is_default and dist.is_initialized() and settings.is_for_all_backends():
        from torch_npu_watchdog.recorder import hooks

        hooks.start_recorder(job)
    return os.fsencode(job.board), job.ranks, not job.ends_with_hccl


def _finish_groups(error: BaseException | None) -> None:
    if isinstance(error, KeyboardInterrupt):
        _c10d._set_process_ending("signal", "")
    elif error is not None:
        from torch_npu_watchdog.tracebacks import quote

        _c10d._set_process_ending("exception", quote(error))
    # A send may still be under way when a script ends. One that crashed should not wait for it.
    _c10d._finish_all_groups(drain=error is None)
    _c10d._close_shared_jobs()


def _dump_hccl_trace(
    includeCollectives: bool = True, includeStackTraces: bool = True, onlyActive: bool = False
) -> bytes:
    import pickle

    return pickle.dumps(_select(includeCollectives, includeStackTraces, onlyActive), protocol=2)


def _dump_hccl_trace_json(includeCollectives: bool = True, onlyActive: bool = False) -> bytes:
    import json

    return json.dumps(_select(includeCollectives, True, onlyActive)).encode()


def _select(entries: bool, frames: bool, only_active: bool) -> dict[str, Any]:
    from torch_npu_watchdog.dumps.recorder_writer import as_dump

    dump = as_dump([_Publisher().trace()])
    dump["entries"] = [
        entry | {"frames": entry["frames"] * frames}
        for entry in dump["entries"]
        if entries and not (only_active and entry["retired"])
    ]
    return dump
