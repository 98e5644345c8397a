"""Which machine and which node a process is on."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

from torch_npu_watchdog import settings
from torch_npu_watchdog.text import encodable


def host() -> str:
    """The host's name, for verdicts."""
    return encodable(socket.gethostname())


def machine() -> str:
    """An id that is equal for processes that reach each other over loopback."""
    boot = b""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return _digest(boot or host(), _inode("/proc/self/ns/net"))


def node() -> str:
    """An id for processes that can share a board: same kernel, container, user and node id."""
    shared_memory = os.stat("/dev/shm").st_dev if os.path.isdir("/dev/shm") else 0
    name = settings.text("TORCH_NPU_NODE_ID")
    return _digest(
        machine(), host(), _inode("/proc/self/ns/pid"), shared_memory, os.geteuid(), name
    )


def _inode(path: str) -> int:
    return os.stat(path).st_ino if os.path.exists(path) else 0


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
