"""Checks of the machine around the devices. They only warn."""

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

import psutil

from torch_npu._C import _health
from torch_npu.health.preflight._report import HostCheck

_GIB = 1 << 30
_FEWEST_FILES = 4096
_FEWEST_PROCESSES = 4096


def check_host(holders: Mapping[int, list[str]]) -> list[HostCheck]:
    """Looks at memory, disks and limits, and lists who holds the devices."""
    checks: dict[str, Callable[[], tuple[bool, str]]] = {
        "memory": _memory,
        "working_disk": lambda: _disk(os.getcwd(), _GIB),
        "temporary_disk": lambda: _disk(tempfile.gettempdir(), _GIB),
        "shared_memory": partial(_disk, "/dev/shm", _GIB // 4),  # Data loaders need it.
        "open_files": partial(_limit, psutil.RLIMIT_NOFILE, _FEWEST_FILES, "ulimit -n"),
        "processes": partial(_limit, psutil.RLIMIT_NPROC, _FEWEST_PROCESSES, "ulimit -u"),
        "device_holders": partial(_holders, holders),
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(HostCheck(name, *check()))
        except (OSError, psutil.Error) as error:
            results.append(HostCheck(name, False, f"could not be read: {error}"))
    return results


def _memory() -> tuple[bool, str]:
    memory = psutil.virtual_memory()
    total = min(memory.total, _health.usable_memory())
    available = min(memory.available, total)
    detail = f"{available / _GIB:.1f} of {total / _GIB:.1f} GiB available"
    return available >= max(_GIB, total / 10), detail


def _disk(folder: str, least: int) -> tuple[bool, str]:
    free = psutil.disk_usage(folder).free
    return free >= least, f"{free / _GIB:.2f} GiB free in {folder}"


def _limit(resource: int, least: int, command: str) -> tuple[bool, str]:
    limit, _ = psutil.Process().rlimit(resource)
    if limit == psutil.RLIM_INFINITY:
        return True, "no limit"
    advice = f"; raise it to {least} or more with `{command}`" if limit < least else ""
    return not advice, f"the limit is {limit}{advice}"


def _holders(holders: Mapping[int, list[str]]) -> tuple[bool, str]:
    held = [f"device {device}: {', '.join(names)}" for device, names in sorted(holders.items())]
    return not held, "; ".join(held) or "none"
