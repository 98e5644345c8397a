"""Which address carries data between nodes."""

import pytest

from torch_npu_watchdog.rank.address import choose_address

INTERFACES = {
    "lo": ["127.0.0.1", "::1"],
    "docker0": ["172.17.0.1"],
    "eth10": ["192.0.2.10"],
    "eth1": ["192.0.2.1", "2001:db8::1"],
    "ib0": ["198.51.100.1"],
}


@pytest.mark.parametrize(
    ("environment", "address"),
    [
        ({}, "127.0.0.1"),
        ({"MASTER_ADDR": "localhost", "HCCL_IF_IP": " ", "HCCL_SOCKET_IFNAME": ""}, "127.0.0.1"),
        ({"HCCL_SOCKET_IFNAME": "eth"}, "192.0.2.1"),
        ({"HCCL_SOCKET_IFNAME": " bond, IB ,eth\r"}, "198.51.100.1"),
        ({"HCCL_SOCKET_IFNAME": "=eth10"}, "192.0.2.10"),
        ({"HCCL_SOCKET_IFNAME": "^eth"}, "198.51.100.1"),
        ({"HCCL_SOCKET_IFNAME": "^=eth1"}, "192.0.2.10"),
        ({"HCCL_SOCKET_IFNAME": "^eth,ib"}, "172.17.0.1"),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, "198.51.100.1"),
        ({"GLOO_SOCKET_IFNAME": "ib0", "HCCL_SOCKET_IFNAME": "lo"}, "127.0.0.1"),
        ({"HCCL_SOCKET_IFNAME": "ib", "HCCL_IF_IP": " 192.0.2.10\r"}, "192.0.2.10"),
        ({"HCCL_IF_IP": "2001:DB8:0::1"}, "2001:db8::1"),
    ],
)
def test_choice(environment, address):
    assert choose_address(environment, INTERFACES, None) == address


@pytest.mark.parametrize("store_host", ["127.0.1.1", "localhost"])
def test_a_job_on_several_hosts_does_not_default_to_loopback(store_host):
    assert choose_address({}, INTERFACES, store_host) == "192.0.2.1"


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("HCCL_SOCKET_IFNAME", "bond0", "matches no interface"),
        ("HCCL_SOCKET_IFNAME", "=eth", "matches no interface"),
        ("HCCL_SOCKET_IFNAME", ",", "matches no interface"),
        ("HCCL_IF_IP", "eth1", "is not an IP address"),
        ("HCCL_IF_IP", "192.0.2.99", "is not an address of this node"),
        ("HCCL_IF_IP", "0.0.0.0", "is not an address of this node"),
    ],
)
def test_refusal_names_the_variable_and_the_options(name, value, problem):
    with pytest.raises(ValueError, match=rf"{name}='{value}' {problem}.*ib0 \(198\.51\.100\.1\)"):
        choose_address({name: value}, INTERFACES, None)
