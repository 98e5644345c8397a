"""Reads the status files of Huawei's package, and ours: each group's latest operation."""

import re
from pathlib import Path
from typing import Any

from torch_npu_watchdog.board.names import operation_name
from torch_npu_watchdog.dumps.loading import (
    UnreadableError,
    checked,
    checked_rank,
    field,
)
from torch_npu_watchdog.dumps.model import Call, Dump, Group, parse_members

NAME = re.compile(
    r"torch_hccl_status-(?P<rank>\d+)_(?P<master>.*)_-?\d+_(?P<size>\d+)_(?P<pid>\d{1,9})"
    r"_(?P<ms>\d+)\.log"
)
_STATES = {"start": "started", "end": "completed"}


def read(path: Path, content: dict[Any, Any]) -> Dump:
    name = NAME.fullmatch(path.name)
    if not name:
        raise UnreadableError(
            "is a status file, which needs its original name:"
            " torch_hccl_status-<rank>_<address>_<device>_<ranks>_<pid>_<time>.log"
        )
    dump = Dump(
        path,
        checked_rank(name["rank"], "the file's name"),
        [],
        world_size=checked_rank(name["size"], "the file's name"),
        pid=int(name["pid"]),
        exception=field(content, "exception_message", str, ""),
    )
    for record in field(content, "last_comm_op", list, []):
        latest = checked(record, dict, "last_comm_op")
        state = _STATES.get(field(latest, "status", str))
        if state is None:
            raise UnreadableError("is damaged: `status` should be start or end")
        call = Call(operation_name(field(latest, "op_type", str)), field(latest, "seq", int))
        call.state = state
        members = field(latest, "comm_ids", str).strip()
        if members == "all":
            members = " ".join(map(str, range(dump.world_size)))
        pg_id = latest.get("pg_id")
        group_name = pg_id if isinstance(pg_id, str) else str(field(latest, "pg_id", int))
        group = Group(group_name, parse_members(members, "comm_ids"))
        if call.op in ("send", "recv"):
            dump.waits_elsewhere |= state != "completed"
        else:
            group.collectives.append(call)
        dump.groups.append(group)
    return dump
