"""Builds the Gloo backend that carries the host driver's data between nodes."""

import os
import threading
from concurrent.futures import Future
from datetime import timedelta

import torch.distributed as dist

from torch_npu._C._distributed_c10d import _store_host
from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import Store
from torch_npu_watchdog.rank.address import choose_address, interfaces_up


def connect_gloo(
    store: Store, rank: int, size: int, timeout: timedelta, is_one_host: bool
) -> dist.ProcessGroupGloo:
    """Threads: Gloo's set-up ignores signals, so it gets one that ends by `timeout`."""
    toward = None if is_one_host else _store_host(store) or os.environ.get("MASTER_ADDR", "")
    try:
        address = choose_address(os.environ, interfaces_up(), toward)
    except ValueError as error:
        raise ValueError(f"{error}{dist_error(ErrCode.VALUE)}") from None
    connected: Future[dist.ProcessGroupGloo] = Future()

    def connect() -> None:
        try:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(address, lazy_init=False)]
            options._threads = 1
            options._timeout = timeout
            connected.set_result(dist.ProcessGroupGloo(store, rank, size, options))
        except Exception as error:
            connected.set_exception(error)

    thread = threading.Thread(target=connect, name="hccl-connect", daemon=True)
    thread.start()
    thread.join()
    if failure := connected.exception():
        raise dist.DistBackendError(
            f"Could not connect to the other nodes from {address}: {failure}\nSet "
            "HCCL_SOCKET_IFNAME or HCCL_IF_IP to a network that all nodes share."
            + dist_error(ErrCode.HCCL)
        ) from failure
    return connected.result()
