"""Where launchers listen, on two hosts that share two networks."""

import json
import sys

import pytest
from multiproc.hccl.test_namespaces import hosts, ip  # noqa: F401
from programs import Program, debian_program, run

from launcher.jobs import HCCL, TORCH_NPU_RUN, assert_exits

pytestmark = pytest.mark.slow

OURS, OTHER = "10.77.1.1", "10.77.0.1"  # The job's is not the first interface.
ETCD_PORTS = ("2379", "2380")


@pytest.fixture
def on(hosts, tmp_path):  # noqa: F811
    """A command's start. As on Debian, a host knows its own name as 127.0.1.1."""
    ip(f"-n {hosts[0]} route replace default dev fast0")
    ip(f"-n {hosts[1]} route replace default dev fast0")

    def on(node):
        names = {f"node{at}": "127.0.1.1" if at == node else f"10.77.1.{at + 1}" for at in range(2)}
        names |= {"localhost": "127.0.0.1", "slow0": OTHER, "forwarded": "10.77.0.2"}
        path = tmp_path / f"hosts-{node}"
        path.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        setup = f'hostname node{node} && mount --bind "$0" /etc/hosts && exec "$@"'
        private = ["unshare", "--mount", "--uts", "sh", "-c", setup, path]
        return ["ip", "netns", "exec", hosts[node], *private]

    return on


def listeners(host):
    rows = run(["ip", "netns", "exec", host, "ss", "-Hltn"]).stdout.splitlines()
    places = [row.split()[3].rpartition(":") for row in rows]
    return {address for address, _, port in places if port not in ETCD_PORTS}


def test_a_store_listens_on_the_one_address_that_its_host_stands_for(on):
    code = """if True:
        import json, psutil
        from torch_npu.distributed._own_address import listening_address
        from torch_npu.distributed import ParallelStore
        found = {"forwarded": [listening_address("forwarded")]}
        for host in ("10.77.1.1", "slow0", "node0", "localhost"):
            server = ParallelStore(host, 0, is_server=True)
            ParallelStore(host, server.port).set("key", host)
            assert server.get("key").decode() == host
            sockets = psutil.Process().net_connections()
            own = [each for each in sockets if each.laddr.port == server.port]
            found[host] = [each.laddr.ip for each in own if each.status == "LISTEN"]
        print(json.dumps(found))
    """
    assert json.loads(run([*on(0), sys.executable, "-c", code]).stdout) == {
        "forwarded": [OTHER],
        OURS: [OURS],
        "slow0": [OTHER],
        "node0": [OURS],
        "localhost": ["127.0.0.1"],
    }


@pytest.mark.long
@pytest.mark.parametrize("backend", ["static", "c10d", "etcd-v3", "etcd-v3 under torchrun"])
def test_a_job_listens_only_on_its_own_network(job, hosts, on, backend):  # noqa: F811
    options = [f"--rdzv-backend={backend.split()[0]}", "--nnodes=2", "--rdzv-id=job"]
    launcher = [TORCH_NPU_RUN]
    if backend.endswith("torchrun"):
        launcher = [sys.executable, "-m", "torch.distributed.run"]
    if backend.startswith("etcd"):
        url = f"http://{OURS}:2379"
        flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        job.enter_context(Program([*on(0), debian_program("etcd"), *flags]))
        options += [f"--rdzv-endpoint={url}", "--rdzv-conf=connect_timeout=120"]
    else:
        options += ["--master-addr=node0" if backend == "static" else "--rdzv-endpoint=node0"]
    env = {"TORCH_NPU_GENERATION": 0, "GLOO_SOCKET_IFNAME": None, "HCCL_SOCKET_IFNAME": "fast"}
    nodes = [
        job.start(
            "ab"[at], *options, f"--node-rank={at}", HCCL, before=on(at), launcher=launcher, **env
        )
        for at in range(2)
    ]
    assert [note["sum"] for note in job.working(2)] == [3, 3]
    assert [listeners(host) for host in hosts] == [{OURS}, {"10.77.1.2"}], job
    job.touch("finish")
    assert_exits(0, *nodes)
