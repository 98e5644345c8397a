"""``torch-npu info``: what a bug report needs."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
from typing import Any

import torch

import torch_npu
from torch_npu import _C, _driver, npu
from torch_npu.npu import _vendor
from torch_npu_watchdog.cli.output import show
from torch_npu_watchdog.text import printable

_SETTING = re.compile(
    r"TORCH_(NPU|HCCL|TRANSFER|DEVICE_BACKEND)_|(P2P_)?HCCL_|ASCEND_|ACL_|NPU_|INF_NAN_|GLOO_"
    r"|PYTORCH_(NPU_|NO_NPU_|ALLOC_)|OOM_SNAPSHOT_|TASK_QUEUE_ENABLE|STREAMS_PER_DEVICE"
    r"|MULTI_STREAM_MEMORY_REUSE|CPU_AFFINITY_CONF|RANK_TABLE_FILE|OMP_NUM_THREADS"
)
_SECRET = re.compile("PASS|SECRET|TOKEN|CREDENTIAL|AUTH|_KEY", re.IGNORECASE)
_HARDWARE = (
    "nothing in this package has run on an Ascend card; the cann driver has passed only against a"
    " test double"
)


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``info`` and its options."""
    parser = commands.add_parser(
        "info",
        help="show the driver, versions, devices and settings",
        description="Show the driver, versions, devices and settings, for a bug report."
        " The exit status is 1 if no device can be used.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    report = gather()
    show(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0 if report["devices"] else 1


def gather() -> dict[str, Any]:
    """The report that ``--json`` prints. It opens the devices, and hides secrets."""
    devices, problems = _devices()
    versions = {
        "torch_npu": torch_npu.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    for component in _vendor._COMPONENTS:
        if version := _vendor.get_cann_version(component):
            versions[component] = version
    return {
        "schema": 1,
        "driver": _driver.chosen().name,
        "hardware": _HARDWARE,
        "problems": problems,
        "versions": versions,
        "cores": len(os.sched_getaffinity(0)),
        "devices": devices,
        "settings": {
            name: "(hidden)"
            if _SECRET.search(name)
            else re.sub(r"//[^/\s]*@", "//(hidden)@", value)
            for name, value in sorted(os.environ.items())
            if _SETTING.match(name)
        },
    }


def inventory() -> tuple[int, str]:
    """The number of devices, and why there are fewer than there should be. It never raises."""
    if not _driver.chosen().registers:
        return 0, _driver.chosen().problem
    try:
        return _C.inventory()
    except RuntimeError as error:
        return 0, _without_suffix(error)


def _devices() -> tuple[list[dict[str, Any]], list[str]]:
    """Those that work, and what is wrong with the rest. A broken setup is what gets reported."""
    count, problem = inventory()
    devices: list[dict[str, Any]] = []
    problems = [problem]
    for index in range(count):
        try:
            free, total = npu.mem_get_info(index)
            name = npu.get_device_name(index)
            devices.append({"index": index, "name": name, "free_bytes": free, "total_bytes": total})
        except (RuntimeError, AssertionError) as error:
            problems.append(_without_suffix(error))
    return devices, list(dict.fromkeys(filter(None, problems)))


def _without_suffix(error: Exception) -> str:
    return str(error).partition("\n[ERROR]")[0]


def _as_text(report: dict[str, Any]) -> str:
    rows = [("driver", report["driver"] or "none"), ("hardware", report["hardware"])]
    rows += [("problem", problem) for problem in report["problems"]]
    rows += [*report["versions"].items(), ("cores", str(report["cores"]))]
    for device in report["devices"]:
        free, total = device["free_bytes"] / 2**30, device["total_bytes"] / 2**30
        rows.append(
            (f"npu:{device['index']}", f"{device['name']}, {free:.1f} of {total:.1f} GiB free")
        )
    rows += [("setting", f"{name}={value}") for name, value in report["settings"].items()]
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {printable(text)}" for label, text in rows)
