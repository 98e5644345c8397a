"""Finds the processes that have this node's devices open, as far as /proc shows them."""

import contextlib
import os
import re
from collections import defaultdict

import psutil

# As csrc/driver/api/occupancy.h writes it.
_MARK = re.compile(rb"/memfd:npu-held:(\w+):(\d+):(.*) \(deleted\)", re.DOTALL)
_LONGEST_NODE = 200
_CARD = re.compile(rb"/dev/davinci(\d+)")  # Any software that uses a card has this open.


def find_holders(driver: str) -> dict[int, list[str]]:
    """Describes the other processes that hold each physical device."""
    node = os.fsencode(os.environ.get("TORCH_NPU_NODE_ID", "").strip(" \t\r\n"))[:_LONGEST_NODE]
    nodes = (_CARD.fullmatch(b"/dev/" + name) for name in os.listdir(b"/dev"))
    cards = sorted(int(card[1]) for card in nodes if card) if driver == "cann" else []
    holders = defaultdict(list)
    for pid in set(psutil.pids()) - {os.getpid()}:
        devices = {held_device(target, driver, node, cards) for target in _open_files(pid)}
        with contextlib.suppress(psutil.Error):
            for device in devices:
                if device is not None:
                    holders[device].append(_describe(psutil.Process(pid)))
    return dict(holders)


def held_device(target: bytes, driver: str, node: bytes, cards: list[int]) -> int | None:
    """The physical id of the device that an open file stands for, if it stands for one."""
    if (mark := _MARK.fullmatch(target)) and (mark[1], mark[3]) == (driver.encode(), node):
        return int(mark[2])
    card = _CARD.fullmatch(target)
    # A container counts the cards that it was given from 0.
    return cards.index(int(card[1])) if card and int(card[1]) in cards else None


def _open_files(pid: int) -> list[bytes]:
    # psutil's open_files() leaves out devices and memory files.
    targets = []
    with contextlib.suppress(OSError), os.scandir(b"/proc/%d/fd" % pid) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                targets.append(os.readlink(entry.path))
    return targets


def _describe(process: psutil.Process) -> str:
    # Not its command line, which may hold a password.
    orphan = ", whose parent is init" if process.ppid() == 1 else ""
    return f"pid {process.pid} ({process.name()}{orphan})"
