"""Saves each recording in a folder of its own."""

import atexit
import datetime
import itertools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from torch_npu._errors import ErrCode, prof_error
from torch_npu.profiler.analysis.folder import RAW_TRACE, SUFFIX, write_info
from torch_npu.profiler.profiler import analyse, profile

_MAX_WORKER_NAME_BYTES = 200
_EXIT_TIMEOUT_SECONDS = 1800
_ANALYSE = "import sys; from torch_npu.profiler import analyse; analyse(sys.argv[1])"


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str] | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[torch.profiler.profile], None]:
    """An `on_trace_ready` that writes `{worker_name}_{time}_ascend_pt` in `dir_name`."""
    if worker_name and (
        set(worker_name) & {"/", "\0"} or len(os.fsencode(worker_name)) > _MAX_WORKER_NAME_BYTES
    ):
        raise ValueError(
            f"worker_name must fit in a file name, with no slash and at most "
            f"{_MAX_WORKER_NAME_BYTES} bytes, but got {worker_name!r}." + prof_error(ErrCode.VALUE)
        )
    work_path = os.environ.get("ASCEND_WORK_PATH", "").strip()
    default = Path(work_path, "profiling_data") if work_path else Path()
    parent = Path(dir_name or default).expanduser().absolute()
    parent.mkdir(parents=True, exist_ok=True)  # A bad path fails now, not after the recording.

    def save(profiler: torch.profiler.profile) -> None:
        folder = _new_folder(parent, worker_name or f"{socket.gethostname()}_{os.getpid()}")
        raw = folder / RAW_TRACE
        raw.parent.mkdir()
        if isinstance(profiler, profile):
            shutil.copyfile(profiler._raw_trace(), raw)
        else:
            profiler.export_chrome_trace(str(raw))
        keeps_raw = isinstance(profiler, profile) and profiler._config._keeps_raw_trace
        write_info(folder, keeps_raw)
        if analyse_flag and async_mode:
            _analyse_in_background(folder)
        elif analyse_flag:
            analyse(folder)

    return save


def _new_folder(parent: Path, worker: str) -> Path:
    """Ranks may share a worker name, and a millisecond."""
    now = datetime.datetime.now()
    stamps = itertools.count(int(f"{now:%Y%m%d%H%M%S}{now.microsecond // 1000:03}"))
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = parent / f"{worker}_{next(stamps)}{SUFFIX}"
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:
            continue
        return folder


def _analyse_in_background(folder: Path) -> None:
    """In a process, because a thread would hold the GIL against the training loop."""
    child = subprocess.Popen([sys.executable, "-c", _ANALYSE, folder], stdin=subprocess.DEVNULL)

    def finish() -> None:
        try:
            child.wait(_EXIT_TIMEOUT_SECONDS)
        finally:
            child.kill()

    atexit.register(finish)
