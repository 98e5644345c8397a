"""Files that only this user can read and that appear whole, and files that may be anything."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path


def read_bounded(path: Path, limit: int) -> bytes:
    """Reads a regular file of at most `limit` bytes. An OSError's `strerror` gives the reason."""
    # Opening a FIFO would wait for ever for a writer.
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {limit >> 20} MiB")
    return data


def open_own(path: Path, flags: int = os.O_RDONLY) -> int:
    """A descriptor. It follows no link, which could lead anywhere, and waits at no FIFO."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


@contextlib.contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """`open_own` as a context manager."""
    file = open_own(path, flags)
    try:
        yield file
    finally:
        os.close(file)


def open_pipe(path: Path) -> int:
    """Creates a FIFO unless it is there. Held open for both, it never makes a writer wait."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    status = path.lstat()
    if not stat.S_ISFIFO(status.st_mode) or status.st_uid != os.geteuid():
        raise FileExistsError(f"{path} is there already, and is no pipe of yours.")
    return open_own(path, os.O_RDWR)


def write_whole(path: Path, content: bytes, replace: bool = True) -> bool:
    """Writes a file so that it appears whole.

    Returns False if the file was there, and was not to be replaced.
    """
    draft = path.with_name(f".draft-{os.urandom(8).hex()}")
    try:
        with open(open_own(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(content)
        (os.rename if replace else os.link)(draft, path)
    except FileExistsError:
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return True


def create_folders(folder: Path) -> Path:
    """Creates a folder that the user has chosen. Each new level is private."""
    if not folder.is_dir():
        create_folders(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
    return folder


def private_root(parent: str | None = None) -> Path:
    """This user's folder in `parent`, or in the temporary directory."""
    return Path(
        parent or os.environ.get("TMPDIR", "").strip() or "/tmp", f"torch_npu-{os.geteuid()}"
    )


def is_private_folder(folder: Path) -> bool:
    """Whether it is a real folder, which is this user's and closed to others."""
    status = folder.lstat()
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return is_private and stat.S_ISDIR(status.st_mode)


def create_private_folder(parent: str, name: str) -> Path:
    """Creates `name` in this user's folder in `parent`.

    Others can write to `parent`, so a link or another user's folder in its place is refused.
    """
    for folder in private_root(parent), private_root(parent) / name:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        if not is_private_folder(folder):
            raise PermissionError(
                f"{folder} is a link, belongs to someone else or is open to others. "
                "Remove it, or set TMPDIR."
            )
    return folder
