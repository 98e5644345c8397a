"""Which of this machine's addresses the other nodes should call."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any


def for_monitor(toward: str) -> str:
    """The monitor's address, on the network of the job's own traffic. `toward` is another node."""
    environment = {"HCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", ""), **os.environ}
    try:
        return choose_address(environment, interfaces_up(), toward)
    except ValueError:  # It is for the backend to complain of its own variable.
        return choose_address({}, interfaces_up(), toward)


def root_store(store: Any) -> Any:
    """The store under any prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def store_host(store: Any) -> str:
    """The name or address of the store's server, or an empty one."""
    return getattr(root_store(store), "host", "") or os.environ.get("MASTER_ADDR", "")


def choose_address(
    environment: Mapping[str, str], interfaces: Mapping[str, Sequence[str]], toward: str | None
) -> str:
    """The address to listen on. `toward` is the store's host, or None if all nodes are local."""

    def refuse(name: str, problem: str) -> ValueError:
        known = ", ".join(f"{each} ({addresses[0]})" for each, addresses in interfaces.items())
        return ValueError(f"{name}={environment[name]!r} {problem}. This node has {known}.")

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
            matches = matching(prefix + rule, list(interfaces))
            if not matches:
                raise refuse(name, "matches no interface that is up")
            return interfaces[matches[0]][0]
    if toward is None:
        return "127.0.0.1"
    # The store's own host may know its name only as a loopback address.
    return address_toward(toward) or interfaces[matching("^", list(interfaces))[0]][0]


def matching(rule: str, names: Sequence[str]) -> list[str]:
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


def interfaces_up() -> dict[str, list[str]]:
    """The addresses of each interface that is up, with IPv4 first."""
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


def address_toward(host: str) -> str | None:
    """This node's address on the way to a host, unless that is loopback or there is no way."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Only picks a route; nothing is sent.
            address = str(probe.getsockname()[0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
