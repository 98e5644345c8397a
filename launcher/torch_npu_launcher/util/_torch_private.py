"""The private names of PyTorch that the launcher imports. Any release of torch may drop one."""

# torch.distributed has these three too, but hides them from mypy.
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import (
    _create_file_store as create_file_store,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc as NodeDesc
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    _RendezvousState as RendezvousState,
)
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname as matches_machine_hostname,
)

__all__ = [
    "NodeDesc",
    "PrefixStore",
    "RendezvousState",
    "Store",
    "TCPStore",
    "create_file_store",
    "matches_machine_hostname",
]
