"""Status boards written by hand, for states that a real job does not hold still in."""

import fcntl
import json
import os
import struct
import time
import uuid

from torch_npu_watchdog.board.layout import MAGIC, TEXT_BYTES, TEXTS_OFFSET


def private_folder(tmpdir, name):
    root = tmpdir / f"torch_npu-{os.geteuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    (root / name).mkdir(mode=0o700, exist_ok=True)
    return root / name


def group(name="0", enqueued=1, completed=1, op="all_reduce", site="train.py:7", age=0, **more):
    call = {"op": op, "sequence": min(completed + 1, enqueued), "site": site, "age": age}
    totals = {"op": op, "count": completed, "bytes": 4 * completed, "buckets": [0, completed]}
    queue = {"enqueued": enqueued, "completed": completed, "calls": [call], **more}
    return {"id": f"id of {name}", "name": name, "queues": [queue], "totals": [totals]}


class Board:
    """A board under the temporary directory `tmpdir`. This process holds its ranks' locks."""

    def __init__(self, tmpdir, ranks, run_id=None):
        self.job = uuid.uuid4().hex
        self.run_id = run_id or self.job
        self.folder = private_folder(tmpdir, "boards") / f"{self.job}-node0"
        self.folder.mkdir()
        self.post("job", size=ranks, ranks=list(range(ranks)))
        self._files = {}

    def publish(self, rank, silent=2, serial=1, text=None, **state):
        """By default the heartbeat is too old to be waited for, and the rank is still up."""
        if rank not in self._files:
            file = self._files[rank] = os.open(self.folder / f"hccl-{rank}", os.O_RDWR | os.O_CREAT)
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        text = text or json.dumps({"rank": rank, **state}).encode()
        lengths = (0, len(text)) if serial % 2 else (len(text), 0)
        heartbeat = time.monotonic_ns() - int(silent * 1e9)
        header = struct.pack("<8sQQII", MAGIC, heartbeat, serial, *lengths)
        os.pwrite(self._files[rank], text, TEXTS_OFFSET + serial % 2 * TEXT_BYTES)
        os.pwrite(self._files[rank], header, 0)

    def post(self, name, folder=None, **content):
        path = (folder or self.folder) / f"{name}.json"
        path.write_text(json.dumps({"job": self.job, "run_id": self.run_id, **content}))
        return path

    def leave(self, *ranks):
        for rank in ranks or list(self._files):
            os.close(self._files.pop(rank))
