"""The store of Huawei's launcher, on PyTorch's own."""

import contextlib
import errno
import ipaddress
import socket
import warnings
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore

from torch_npu.utils._error_code import ErrCode, dist_error


def is_loopback(host: str) -> bool:
    """Whether it says so itself. A machine may know its own public name as 127.0.1.1."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class ParallelStore(TCPStore):
    """A `TCPStore` with the arguments of Huawei's class.

    A server on a loopback `host` listens only there. Every client connects straight to the server,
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
        descriptor = None
        if is_server and is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = socket.create_server((host, port), family=family)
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
