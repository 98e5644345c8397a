"""The job's secret, where torch_npu is not there to give it. job_secret.cpp has the same rule."""

import contextlib
import functools
import os
import stat
from pathlib import Path
from typing import Any

from torch_npu_watchdog import files, settings
from torch_npu_watchdog.rank.address import root_store


def job_secret(store: Any) -> bytes:
    """The user's secret, or one that the ranks of one torchrun share through a private file."""
    if given := settings.text("TORCH_NPU_JOB_SECRET"):
        return os.fsencode(given)
    # Decided from the environment, since a stranger could answer through the store.
    is_torchruns = str(getattr(root_store(store), "port", None)) == settings.text("MASTER_PORT")
    is_alone = settings.text("LOCAL_WORLD_SIZE") == settings.text("WORLD_SIZE") != ""
    return _of_this_attempt() if is_torchruns and is_alone else b""


@functools.cache  # A job may outlast the cleaning of its log folder.
def _of_this_attempt() -> bytes:
    # torchrun makes <private folder of the run>/<attempt>/<local rank>/ for each error file.
    attempt = Path(settings.text("TORCHELASTIC_ERROR_FILE")).parent.parent
    with contextlib.suppress(OSError):
        run = attempt.parent.lstat()
        is_private = run.st_uid == os.geteuid() and not run.st_mode & 0o077
        if attempt.name.startswith("attempt_") and stat.S_ISDIR(run.st_mode) and is_private:
            file = attempt / ".torch_npu-secret"
            files.write_whole(file, os.urandom(16).hex().encode(), replace=False)
            return files.read_bounded(file, 1 << 20)
    return b""
