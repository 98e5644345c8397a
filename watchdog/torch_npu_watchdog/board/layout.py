"""The files of a board, which is a folder for one attempt of one job on one node.

    <root>/boards/<job>-node<n>/
        roster.json          Roster, from the node's first rank
        job.json             BoardInfo
        hccl-<rank>          A rank file, of our hccl groups
        recorder-<rank>      A rank file, of any other backend's
        <rank file>.trace    Trace, when the monitor has asked for it or the rank has failed
        process-<rank>       Locked by the rank's process, which listens at `.wake`. A write to
                             `.dump` has faulthandler put its stacks here, without the GIL.
        stacks-<rank>        Its stacks, when it was asked and could answer
        monitor              Locked by the monitor, which keeps its heartbeat in it
        wake                 A FIFO that makes the monitor look at once
        warning.json         The latest Incident that is not fatal
        verdict.json         The KeptVerdict

<root> is torch_npu-<uid> in /dev/shm, or in the temporary directory if that has no room. Only its
user can open it. Locks show who lives, so that rests on no pid. The monitor removes the folder.

A rank file has the header below, which csrc/distributed/watchdog/rank_file.h mirrors, then the
verdict's message, and two texts that hold a RankState in turn. A recorder's goes on with a ring of
Launches, and grows when its process gets SIGTERM.
"""

import fcntl
import mmap
import os
import struct
from typing import NamedTuple

MAGIC = b"NPBOARD2"
PUBLISHERS = "hccl", "recorder"


class Header(NamedTuple):
    magic: bytes
    heartbeat: int  # CLOCK_MONOTONIC nanoseconds when the text was gathered.
    serial: int  # Text `serial % 2` is whole. A reader retries if the serial has changed.
    even_length: int
    odd_length: int
    signalled: int  # By SIGTERM.
    has_raised: int  # The verdict, to the script.
    # The monitor writes the rest.
    seen_running: int  # As `heartbeat`, for a rank that lives and cannot report.
    released: int  # The rank, which is ending, has nothing to wait for.
    traces_wanted: int  # A count.
    verdict_length: int


_CODES = "8s", "Q", "Q", *"IIII", "Q", *"III"
HEADER = struct.Struct("<" + "".join(_CODES))
_FIELDS = {
    name: (struct.Struct("<" + _CODES[index]), struct.calcsize("<" + "".join(_CODES[:index])))
    for index, name in enumerate(Header._fields)
}

VERDICT_OFFSET, VERDICT_BYTES = 64, 64 << 10
TEXTS_OFFSET, TEXT_BYTES = VERDICT_OFFSET + VERDICT_BYTES, 256 << 10
LAUNCHES_OFFSET, LAUNCH_BYTES, LAUNCHES = TEXTS_OFFSET + 2 * TEXT_BYTES, 1024, 64
RECORDER_FILE_BYTES = LAUNCHES_OFFSET + LAUNCHES * LAUNCH_BYTES

# On CLOCK_MONOTONIC, in nanoseconds: its heartbeat, and when a rank set out to start it, which is 0
# once it runs. Then whether all monitors have been in touch.
MONITOR_FILE = struct.Struct("<QQ?")

# Why the monitor wakes a rank's process.
STACKS_WANTED, TRACE_WANTED, INCIDENT_POSTED, RELEASED = b"s", b"t", b"i", b"r"

_FLOCK = struct.Struct("hhqqi4x")
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def read_header(file: int) -> Header | None:
    """A rank file's header. None until the rank has published something."""
    data = os.pread(file, HEADER.size, 0)
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        return None
    header = Header._make(HEADER.unpack(data))
    return header if header.serial else None


def write_field(file: int, name: str, value: int | bytes) -> None:
    """Writes one field of a rank file's header through its descriptor."""
    code, offset = _FIELDS[name]
    os.pwrite(file, code.pack(value), offset)


def set_field(memory: mmap.mmap, name: str, value: int) -> None:
    """Writes one field of a rank file's header through its mapping."""
    code, offset = _FIELDS[name]
    memory[offset : offset + code.size] = code.pack(value)


def lock(file: int) -> None:
    """Locks a file, for as long as this descriptor is open."""
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)


def lock_holder(file: int) -> int | None:
    """Who holds a lock on a file.

    None if nobody holds one. For `lockf`'s kind of lock the kernel gives the holder's pid.
    """
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))
    return None if kind == fcntl.F_UNLCK else int(pid)
