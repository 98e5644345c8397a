"""The store at MASTER_ADDR and MASTER_PORT, which the first node serves for one round."""

import socket
from datetime import timedelta

from torch.distributed import DistError

from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher.util._console import LaunchError, first_line
from torch_npu_launcher.util._waiting import result_of

_CONNECT_SECONDS = 30


def serve(host: str | None) -> ParallelStore:
    """On a free port. The store's `host` is where the workers find it."""
    name, timeout = host or socket.getfqdn(), timedelta(seconds=_CONNECT_SECONDS)
    try:
        return result_of(lambda: ParallelStore(name, 0, is_server=True, timeout=timeout))
    except (OSError, DistError) as error:
        raise LaunchError(
            f"this node cannot reach itself as {name}: {first_line(error)} Check --local-addr."
        ) from None
