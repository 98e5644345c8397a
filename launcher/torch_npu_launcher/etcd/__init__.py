"""The `etcd-v3` rendezvous, and a `Store` on etcd."""

from torch_npu_launcher.etcd._store import EtcdStore

__all__ = ["EtcdStore"]
