"""The store of Huawei's launcher, on PyTorch's own."""

import errno
import socket
import time
import warnings
from datetime import timedelta

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import TCPStore
from torch_npu.distributed._own_address import family_of, listening_address, public_host


class ParallelStore(TCPStore):
    """A `TCPStore` with the arguments of Huawei's class.

    A server listens only on the address of `host`. Every client connects straight to the server,
    so `agent_run` and `agent_pid`, which describe the tiers, change nothing.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 29500,
        world_size: int = -1,
        agent_run: bool = False,
        agent_pid: int = -1,
        is_server: bool = False,
        enable_tiered: bool = False,
        timeout: timedelta = timedelta(seconds=300),
        wait_workers: bool = True,
        multi_tenant: bool = False,
    ) -> None:
        if not 0 <= port < 65536:
            raise ValueError(
                f"port must be from 0 to 65535, but got {port}." + dist_error(ErrCode.VALUE)
            )
        if enable_tiered:
            warnings.warn(
                "ParallelStore has no tiers: every client connects to the server.", stacklevel=2
            )
        host, descriptor = public_host(host), None
        if is_server:
            try:
                listener = _listen(host, port, timeout)
                port, descriptor = listener.getsockname()[1], listener.detach()
            except OSError as error:
                # A tenant shares the server that this process has on that port.
                if not (multi_tenant and error.errno == errno.EADDRINUSE):
                    raise
        super().__init__(
            host,
            port,
            world_size if world_size > 0 else None,
            is_server,
            timeout,
            wait_for_workers=wait_workers,
            multi_tenant=multi_tenant,
            master_listen_fd=descriptor,
        )


def _listen(host: str, port: int, timeout: timedelta) -> socket.socket:
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        try:
            address = listening_address(host)
            return socket.create_server((address, port), family=family_of(address))
        except socket.gaierror:  # A pod may start before its name is known.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
