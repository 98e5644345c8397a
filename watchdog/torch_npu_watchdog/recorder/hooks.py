"""Wraps the two functions of PyTorch in which groups begin and end.

`import torch` runs this, so all else is imported only when a group needs it.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_npu_watchdog import settings
from torch_npu_watchdog.recorder import torch_private

_Function = Callable[..., Any]
_JOB_MODULE = "torch_npu_watchdog.rank.job"


def install() -> None:
    """Wraps the functions. Call it again if another package may have replaced one."""
    if not dist.is_available():
        return
    wrappers = {torch_private.NEW_GROUP_HELPER: _new_group, "destroy_process_group": _destroy_group}
    for name, wrapper in wrappers.items():
        original = getattr(dist.distributed_c10d, name)
        if hasattr(original, "is_watched"):
            continue
        wrapped = _wrap(original, wrapper)
        for module in dist.distributed_c10d, dist:
            if getattr(module, name, None) is original:
                setattr(module, name, wrapped)


def start_recorder(job: Any, notes_sigterm: bool = False) -> None:
    """Starts following other backends' calls for this job, unless that has been done."""
    from torch_npu_watchdog.recorder import kernels, registry
    from torch_npu_watchdog.recorder.recorder import Recorder
    from torch_npu_watchdog.text import say

    if "recorder" not in job.publishers:
        try:
            registry.replace(Recorder(job, notes_sigterm))
            kernels.install()
        except OSError as error:
            say(f"warning: rank {job.rank} runs without it. {error}")
            registry.replace(None)


def _wrap(original: _Function, wrapper: _Function) -> _Function:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    vars(wrapped)["is_watched"] = True
    return wrapped


def _new_group(original: _Function, *arguments: Any, **options: Any) -> Any:
    settings.check_switch()
    if not settings.is_for_all_backends():
        return original(*arguments, **options)
    from torch_npu_watchdog.rank import ending
    from torch_npu_watchdog.rank import job as jobs
    from torch_npu_watchdog.recorder import registry

    given = inspect.signature(original).bind(*arguments, **options).arguments
    is_default = not given["global_ranks_in_group"]
    members = list(given["global_ranks_in_group"] or range(given["group_size"]))
    rank = given["group_rank"] if is_default else dist.get_rank()
    backends = dist.BackendConfig(given["backend"]).get_device_backend_map()
    if rank not in members or not registry.followed(backends) or not given.get("timeout"):
        return original(*arguments, **options)
    timeout = given["timeout"].total_seconds()
    is_native_too = len(registry.followed(backends)) < len(backends)
    if is_default:
        jobs.finish_jobs(None, only_ended=False)  # Of a default group that was aborted.
        job = _create_job(given["store"], given["group_name"], members, rank, timeout)
    else:
        job = next((job for job in jobs.open_jobs() if set(job.ranks) >= set(members)), None)
    if job:
        start_recorder(job, notes_sigterm=is_default and not is_native_too)
    if not job or not (recorder := registry.recorder):
        return original(*arguments, **options)
    if "hccl" in registry.followed(backends).values():
        ending.run_before_other_handlers()
    groups = registry.add_groups(given["group_name"], backends, members, timeout)
    first = next(filter(None, groups.values()))
    handle, store = recorder.join(first, lambda: original(*arguments, **options))
    registry.bind(handle, groups)
    return handle, store


def _create_job(store: Any, name: str, ranks: list[int], rank: int, timeout: float) -> Any:
    from torch_npu_watchdog.rank import job, missing_ranks
    from torch_npu_watchdog.rank.secret import job_secret
    from torch_npu_watchdog.recorder import registry

    own = registry.own_backend()
    secret = own.job_secret(store) if own else job_secret(store)
    try:
        return job.create(store, secret, name, ranks, rank, timeout)
    except missing_ranks.RendezvousError as error:
        raise dist.DistBackendError(str(error)) from None


def _destroy_group(original: _Function, group: Any = None) -> None:
    if _JOB_MODULE not in sys.modules:
        return original(group)  # type: ignore[no-any-return]
    from torch_npu_watchdog.rank import ending, job
    from torch_npu_watchdog.recorder import registry

    error, is_default = ending.passing_error(), group is None or group is dist.group.WORLD
    if (recorder := registry.recorder) and is_default:
        recorder.leave(error)
    elif recorder:
        recorder.leave_group(group, error)
    with recorder.aborting_stuck_groups() if recorder else contextlib.nullcontext():
        original(group)
    registry.replace(None) if is_default else registry.forget_destroyed()
    verdict = job.finish_jobs(error, only_ended=not is_default)
    if verdict and error is None:
        ending.forget_unheard_verdict()
        raise dist.DistBackendError(verdict)
