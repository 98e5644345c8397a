"""Which one of this machine's addresses a store listens on."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path

from torch_npu_watchdog.rank.address import address_toward, interfaces_up, matching


def is_loopback(host: str) -> bool:
    """Whether it says so itself. A machine may know its own public name as 127.0.1.1."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return bool(re.fullmatch(r"(ip6-)?(localhost|loopback)\d?(\.localdomain\d?)?", host.lower()))


def public_host(host: str) -> str:
    """`host`, or this machine's main address if it is a public name that means loopback here."""
    with contextlib.suppress(socket.gaierror):
        if not is_loopback(host) and all(map(is_loopback, _resolve(host))):
            return _main_address() or host
    return host


def listening_address(host: str) -> str:
    """Where connections to `host` arrive. Raises `socket.gaierror` if the name is unknown."""
    main = _main_address()
    addresses = sorted(
        _resolve(host), key=lambda each: (is_loopback(each), each != main, ":" in each)
    )
    own = next(filter(_can_bind, addresses), None)
    # If none is this machine's, a NAT or a Kubernetes service forwards it.
    return own or address_toward(host) or main or addresses[0]


def family_of(address: str) -> socket.AddressFamily:
    """The socket family of a numeric address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _resolve(host: str) -> list[str]:
    return [str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]


def _can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _main_address() -> str | None:
    """That of the default route's interface, or else of the one that `hccl` would choose."""
    interfaces = interfaces_up()
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    names = [route[0] for route in routes if int(route[7], 16) == 0]  # No mask.
    names += matching("^lo", list(interfaces))
    return next((interfaces[name][0] for name in names if name in interfaces), None)
