"""Reads a file that a user names, which may be anything."""

import errno
import stat
from pathlib import Path


def read_bounded(path: Path, limit: int) -> bytes:
    """Raises OSError, whose `strerror` gives the reason. `limit` is in bytes."""
    # Opening a FIFO would wait for ever for a writer.
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {limit >> 20} MiB")
    return data
