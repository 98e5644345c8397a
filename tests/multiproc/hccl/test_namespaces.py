"""Two torchrun agents on hosts of their own: network namespaces, joined by two cables."""

import json
import os
import shutil
import subprocess
import sys
import uuid

import pytest
from programs import CHECKOUT, Program

from multiproc.verdicts import gist

pytestmark = pytest.mark.slow

# Both agents start local ranks 0 and 1, so the job works only if they count as two nodes.
JOB = """
import json, os, psutil, torch, torch.distributed as dist
from multiproc.reference import Calls, assert_equal
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
for name in Calls.NAMES:
    _, output, expected = getattr(Calls(200_000, salt=1), name)()
    assert_equal(output, expected)
ours = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
everyone = [None] * 4
dist.all_gather_object(everyone, sorted(ours))
if dist.get_rank() == 0:
    print(json.dumps(everyone))
dist.destroy_process_group()
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30)


@pytest.fixture(scope="module")
def hosts():
    if not (shutil.which("ip") and os.geteuid() == 0) and not os.environ.get("CI"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"npu-test-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
        for network, cable in enumerate(["eth0", "fast0"]):
            ip(f"-n {names[0]} link add {cable} type veth peer name {cable} netns {names[1]}")
            for number, name in enumerate(names, start=1):
                ip(f"-n {name} address add 10.77.{network}.{number}/24 dev {cable}")
                ip(f"-n {name} link set {cable} up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=30)


@pytest.mark.parametrize(
    ("settings", "network"),
    [
        ({}, 0),
        ({"HCCL_SOCKET_IFNAME": "fast"}, 1),
        ({"HCCL_SOCKET_IFNAME": "eth0", "HCCL_IF_IP": "10.77.1.{number}"}, 1),
    ],
)
def test_two_agents_use_the_chosen_network(hosts, tmp_path, settings, network):
    (job := tmp_path / "job.py").write_text(JOB)

    def agent(node):
        command = f"-m torch.distributed.run --nnodes=2 --node-rank={node} --nproc-per-node=2"
        env = {name: value.format(number=node + 1) for name, value in settings.items()}
        return Program(
            ["ip", "netns", "exec", hosts[node], sys.executable, *command.split(),
             "--master-addr=10.77.0.1", job],
            {"PYTHONPATH": CHECKOUT / "tests", "GLOO_SOCKET_IFNAME": None, **env},
        )  # fmt: skip

    with agent(0) as first, agent(1) as second:
        outcomes = [first.wait(), second.wait()]
    assert [each.status for each in outcomes] == [0, 0], "\n".join(map(str, outcomes))
    addresses = json.loads(outcomes[0].stdout.splitlines()[-1])
    assert addresses == [[f"10.77.{network}.{number}"] for number in (1, 1, 2, 2)]


PARTITIONED_JOB = """
import os, torch, torch.distributed as dist
from multiproc.verdicts import monitor_pid, set_timeout
torch.npu.set_device(0)
dist.init_process_group("hccl")
monitor_pid()
dist.barrier()
set_timeout(4)
print("training", flush=True)
try:
    while True:
        dist.all_reduce(torch.ones(1 << 20, device="npu"))
except dist.DistBackendError as error:
    print(error)
"""


@pytest.mark.parametrize("cables", [["fast0"], ["fast0", "eth0"]], ids=["job's", "store's too"])
def test_each_side_of_a_partition_names_the_other(hosts, tmp_path, cables):
    (job := tmp_path / "job.py").write_text(PARTITIONED_JOB)

    def rank(node):
        env = {"RANK": node, "WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}
        env |= {"PYTHONPATH": CHECKOUT / "tests", "HCCL_SOCKET_IFNAME": "fast"}
        return Program(["ip", "netns", "exec", hosts[node], sys.executable, job], env)

    with rank(0) as first, rank(1) as second:
        for each in first, second:
            each.wait_for_output("training")
        try:
            for cable in cables:
                ip(f"-n {hosts[0]} link set {cable} down")
            outcomes = [first.wait(60), second.wait(60)]
        finally:
            for cable in cables:
                ip(f"-n {hosts[0]} link set {cable} up")
    found = [gist(each.stdout.removeprefix("training\n")) for each in outcomes]
    assert found == [("unreachable", [1]), ("unreachable", [0])], "\n".join(map(str, outcomes))
