"""Drops etcd's old revisions, which it keeps for ever unless it is told otherwise."""

import contextlib
import time

from torch_npu_launcher.etcd._client import Client, EtcdError
from torch_npu_launcher.etcd._messages import outside, read

_OURS = "/torch_npu/"


def compact_unless_shared(client: Client, revision: int) -> None:
    """A compaction hits all keys, and another program may need the old values of its own.

    So any key that is not ours prevents it, and so does a login that may not look for one.
    """
    deadline = time.monotonic() + client.settings.request_timeout
    with contextlib.suppress(EtcdError):  # Also if another job has got further already.
        others = [read(keys, keys_only=True, limit=1) for keys in outside(_OURS)]
        if not client.transact(deadline, others).entries:
            client.call("kv/compaction", {"revision": str(revision)}, deadline)
