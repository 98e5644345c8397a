"""Rendezvous handlers as the nodes of a run, all in the test's process."""

from concurrent.futures import ThreadPoolExecutor

from torch.distributed.elastic.rendezvous import RendezvousParameters

from launcher.etcd.server import new_run_id
from torch_npu_launcher.etcd._handler import EtcdHandler


def handler(endpoint, run_id="job", nnodes=(1, 1), **options):
    parameters = RendezvousParameters("etcd-v3", endpoint, run_id, *nnodes, "127.0.0.1", **options)
    return EtcdHandler(parameters)


class Run:
    def __init__(self, etcd):
        self.etcd = etcd
        self.id = new_run_id()
        self.pool = ThreadPoolExecutor(32)
        self.nodes = []

    def node(self, least, most=None, endpoint=None, **options):
        options = {"join_timeout": 120, **options}
        nnodes = (least, most or least)
        self.nodes.append(handler(endpoint or self.etcd.endpoint, self.id, nnodes, **options))
        return self.nodes[-1]

    def ask(self, node):
        return self.pool.submit(node.next_rendezvous)

    def rendezvous(self, *nodes):
        return [asked.result(120) for asked in [self.ask(node) for node in nodes]]

    def living(self):
        return [key for key in self.etcd.keys(self.id) if "/state/nodes/" in key]
