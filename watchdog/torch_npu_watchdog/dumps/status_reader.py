"""Reads the status files of Huawei's package, and ours: each group's latest operation."""

import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from torch_npu_watchdog.board.names import operation_name
from torch_npu_watchdog.dumps.loading import Int, Rank, UnreadableError, convert
from torch_npu_watchdog.dumps.model import Call, Dump, Group, parse_members

NAME = re.compile(
    r"torch_hccl_status-(?P<rank>\d+)_(?P<master>.*)_-?\d+_(?P<size>\d+)_(?P<pid>\d{1,9})"
    r"_(?P<ms>\d+)\.log"
)
_STATES = {"start": "started", "end": "completed"}


class _Operation(Struct):
    seq: Int
    op_type: str
    pg_id: str | Int
    comm_ids: str
    status: Literal["start", "end"]


class _StatusFile(Struct):
    last_comm_op: list[_Operation] | None
    exception_message: str | None = None


def read(path: Path, content: dict[Any, Any]) -> Dump:
    """Check a loaded status file, and give it the form of a dump."""
    name = NAME.fullmatch(path.name)
    if not name:
        raise UnreadableError(
            "is a status file, which needs its original name:"
            " torch_hccl_status-<rank>_<address>_<device>_<ranks>_<pid>_<time>.log"
        )
    stored = convert(content, _StatusFile)
    rank, size = (convert(int(name[part]), Rank, "the file's name") for part in ("rank", "size"))
    dump = Dump(path, rank, [], size, int(name["pid"]), exception=stored.exception_message or "")
    for latest in stored.last_comm_op or ():
        call = Call(operation_name(latest.op_type), latest.seq, state=_STATES[latest.status])
        members = latest.comm_ids.strip()
        if members == "all":
            members = " ".join(map(str, range(size)))
        group = Group(str(latest.pg_id), parse_members(members, "comm_ids"))
        if call.op in ("send", "recv"):
            dump.waits_elsewhere |= call.state != "completed"
        else:
            group.collectives.append(call)
        dump.groups.append(group)
    return dump
