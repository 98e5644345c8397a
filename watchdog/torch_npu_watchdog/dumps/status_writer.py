"""Writes the status file of Huawei's package: each group's latest operation."""

import os
import re
import time
from pathlib import Path

import msgspec

from torch_npu_watchdog import files
from torch_npu_watchdog.board.records import Membership, Queue, RankState, unpack_ranks


def file_name(state: RankState, size: int) -> str:
    """The name that Huawei's package would give a rank's file now."""
    master = re.sub("[^A-Za-z0-9.:]", "-", os.environ.get("MASTER_ADDR", "").strip()[:64])
    parts = state.rank, master or "unknown", state.device, size, state.pid, int(time.time() * 1000)
    return f"torch_hccl_status-{'_'.join(map(str, parts))}.log"


def write(path: Path, state: RankState, size: int, error: str) -> None:
    """Replaces a rank's file. `size` is the job's, and `error` the verdict, if there is one."""
    operations = []
    for group in filter(lambda group: group.queues, state.groups):
        queue, members = _telling_queue(group), unpack_ranks(group.members)
        if (call := queue.current).op and call.sequence and not queue.listens:
            operations.append(
                {
                    "seq": call.sequence,
                    "op_type": call.op.replace("_", "").upper(),
                    "pg_id": group.name,
                    "comm_ids": "all" if len(members) == size else " ".join(map(str, members)),
                    "status": "start" if call.sequence > queue.completed else "end",
                }
            )
    status = {
        "last_comm_op": operations,
        "is_master": state.rank == 0,
        "exception_message": error,
        "global_pg_end_time": int(time.time() * 1000) if state.ending else 0,
    }
    files.create_folders(path.parent)
    files.write_whole(path, msgspec.json.encode(status))


def _telling_queue(group: Membership) -> Queue:
    """That of the collectives, unless the rank waits only for a transfer."""
    for queue in group.queues:
        is_waited_for = not queue.listens and (queue.awaited or queue.peer < 0)
        if is_waited_for and queue.enqueued > queue.completed:
            return queue
    return group.queues[0]
