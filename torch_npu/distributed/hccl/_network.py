"""Builds the Gloo backend that carries the host driver's data between nodes."""

import ipaddress
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from torch_npu.utils._error_code import ErrCode, dist_error


def connect_gloo(
    store: Store, rank: int, size: int, timeout: timedelta, is_one_host: bool
) -> dist.ProcessGroupGloo:
    """Threads: Gloo's set-up ignores signals, so it gets one that ends by `timeout`."""
    toward = None if is_one_host else _store_host(store) or os.environ.get("MASTER_ADDR", "")
    address = choose_address(os.environ, _interfaces(), toward)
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
    if error := connected.exception():
        raise dist.DistBackendError(
            f"Could not connect to the other nodes from {address}: {error}\nSet HCCL_SOCKET_IFNAME "
            "or HCCL_IF_IP to a network that all nodes share." + dist_error(ErrCode.HCCL)
        ) from error
    return connected.result()


def choose_address(
    environment: Mapping[str, str], interfaces: Mapping[str, Sequence[str]], toward: str | None
) -> str:
    """The address to listen on. `toward` is the store's host, or None if all nodes are local."""

    def refuse(name: str, problem: str) -> ValueError:
        known = ", ".join(f"{each} ({addresses[0]})" for each, addresses in interfaces.items())
        return ValueError(
            f"{name}={environment[name]!r} {problem}. This node has {known}."
            + dist_error(ErrCode.VALUE)
        )

    if wanted := environment.get("HCCL_IF_IP", "").strip():
        try:
            address = ipaddress.ip_address(wanted)
        except ValueError:
            raise refuse("HCCL_IF_IP", "is not an IP address") from None
        if not address.is_loopback and not any(str(address) in own for own in interfaces.values()):
            raise refuse("HCCL_IF_IP", "is not an address of this node")
        return str(address)
    for name, prefix in (("HCCL_SOCKET_IFNAME", ""), ("GLOO_SOCKET_IFNAME", "=")):
        if rule := "".join(environment.get(name, "").split()):
            matches = _matching(prefix + rule, list(interfaces))
            if not matches:
                raise refuse(name, "matches no interface that is up")
            return interfaces[matches[0]][0]
    if toward is None:
        return "127.0.0.1"
    # The store's own host may know its name only as a loopback address.
    return _address_toward(toward) or interfaces[_matching("^", list(interfaces))[0]][0]


def _store_host(store: Store) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else ""


def _matching(rule: str, names: Sequence[str]) -> list[str]:
    """`eth,ib` matches by prefix, `=eth0` exactly, and a leading `^` matches all the others."""
    excludes = rule.startswith("^")
    rule = rule.removeprefix("^")
    is_exact = rule.startswith("=")
    patterns = [pattern for pattern in rule.removeprefix("=").lower().split(",") if pattern]
    found = [
        name
        for pattern in patterns
        for name in sorted(names)
        if name.lower() == pattern or (not is_exact and name.lower().startswith(pattern))
    ]
    if not excludes:
        return found
    others = sorted(set(names) - set(found))
    return sorted(others, key=lambda name: (name == "lo", name.startswith("docker")))


def _interfaces() -> dict[str, list[str]]:
    import psutil  # Only jobs that span nodes pay for the import.

    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = {
        name: [
            each.address
            for each in sorted(addresses, key=lambda each: each.family)
            if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address
        ]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses and name in up}


def _address_toward(host: str) -> str | None:
    """This node's address on the way to a host, unless that is loopback or there is no way."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Only picks a route; nothing is sent.
            address = str(probe.getsockname()[0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
