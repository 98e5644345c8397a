"""The allocator's statistics as a table for people."""

from collections.abc import Callable

from torch_npu._C import _memory
from torch_npu.npu._runtime import Device, index_of

_WIDTH = 75
_COLUMNS = {
    "current": "Cur Usage",
    "peak": "Peak Usage",
    "allocated": "Tot Alloc",
    "freed": "Tot Freed",
}
_SIZES = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
}
_COUNTS = {
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize NPU segments",
}


def _scaled(number: int, step: int, units: list[str]) -> str:
    while number >= 100_000 and len(units) > 1:
        number, units = number // step, units[1:]
    return f"{number:6} {units[0]:3}"


def _size(number: int) -> str:
    return _scaled(number, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def _count(number: int) -> str:
    return _scaled(number, 1000, ["", "K", "M", "G", "T"])


def _row(label: str, stat: dict[str, int], show: Callable[[int], str]) -> str:
    return " | ".join([f" {label:21}", *(show(stat[column]) for column in _COLUMNS)])


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of `memory_stats`. Unless abbreviated, it shows the large and small pools too."""
    index = index_of(device)
    stats = _memory.stats(index)
    failures = f"NPU OOMs: {stats['num_ooms']}    Allocation retries: {stats['num_alloc_retries']}"
    lines = [
        "=" * _WIDTH,
        f"PyTorch NPU memory summary, device ID {index}".center(_WIDTH),
        failures.center(_WIDTH),
        "=" * _WIDTH,
        " | ".join([f" {'Metric':21}", *(f"{title:10}" for title in _COLUMNS.values())]),
    ]
    for labels, show in ((_SIZES, _size), (_COUNTS, _count)):
        for key, label in labels.items():
            stat = stats[key]
            lines += ["-" * _WIDTH, _row(label, stat.get("all", stat), show)]
            if "all" in stat and not abbreviated:
                for pool in ("large", "small"):
                    lines.append(_row(f"      from {pool} pool", stat[f"{pool}_pool"], show))
    lines.append("=" * _WIDTH)
    return "".join(f"|{line:{_WIDTH}}|\n" for line in lines)
