"""Keeps a healthy worker's process through another's failure."""

import contextlib
import functools
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from torch_npu import npu
from torch_npu.distributed import _doubt, _launcher_link
from torch_npu.distributed._checkpoint import background
from torch_npu.distributed._launcher_link import LauncherLink
from torch_npu.distributed.dtensor import _meshes

__all__ = ["restartable"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def restartable(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function that makes its process groups, resumes and trains.

    Under `torch_npu_run` it is called again in the same process after another rank's failure, with
    the same arguments, rank and world size. Anywhere else it simply runs.
    """

    @functools.wraps(function)
    def run(*arguments: _P.args, **options: _P.kwargs) -> _T:
        call = functools.partial(function, *arguments, **options)
        # Taken out, since the link is not for an inner function or for a child process.
        if not (address := os.environ.pop(_launcher_link.VARIABLE, "")):
            return call()
        try:
            if dist.is_initialized():
                warnings.warn(
                    "This process will be replaced after any failure, because init_process_group "
                    "was called outside the restartable function.",
                    stacklevel=2,
                )
                return call()
            with contextlib.closing(LauncherLink(address, _interrupt)) as link:
                return _call_until_done(call, link)
        finally:
            os.environ[_launcher_link.VARIABLE] = address

    return run


def _call_until_done(call: Callable[[], _T], link: LauncherLink) -> _T:
    excepthook = sys.excepthook
    while True:
        try:
            with link.working():
                return call()
        except (Exception, CheckpointException) as error:
            if not link.is_stopped and not any(map(_is_from_a_group, _chain(error))):
                raise
            if not link.asks_to_unwind(traceback.format_exception_only(error)[0]):
                raise
        _unwind()  # Only now, as the error's frames hold the model.
        link.say_ready()
        gc.collect()  # It is slow, and the launchers need not wait for it.
        npu.empty_cache()
        link.await_next_generation()
        sys.excepthook = excepthook  # Each init_process_group wraps it.


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _is_from_a_group(error: BaseException) -> bool:
    """Whether it may be another rank's doing. The launcher decides whose it was."""
    is_gloos = type(error) is RuntimeError and "/gloo/" in str(error)
    return is_gloos or isinstance(error, dist.DistError | CheckpointException)


def _interrupt() -> None:
    """Makes the function raise, if it waits for a rank that will not come. For any thread."""
    background.abandon_all()
    for device in _devices_in_use():
        npu.stop_device(device)


def _unwind() -> None:
    """Leaves PyTorch as a new process would find it, or the two would make different calls."""
    _interrupt()
    for device in _devices_in_use():
        npu.restart_device(device)
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
    dist.distributed_c10d._world.group_count = 0  # An unfinished init_process_group has counted.
    background.forget_abandoned()
    _meshes.forget()
    _doubt.clear()


def _devices_in_use() -> list[int]:
    devices = range(npu.device_count() if npu.is_initialized() else 0)
    return [device for device in devices if npu.max_memory_reserved(device)]
