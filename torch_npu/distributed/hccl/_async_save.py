"""Lets `torch.distributed.checkpoint.async_save` run on a group that has only hccl.

It plans and commits on a thread of its own, whose collectives would fall between those of training
in a different order on each rank. So it is given a Gloo group of the same ranks. That group carries
pickles, so it is connected as the host driver's is: on the job's network, and with its secret.

`torch_npu._on_demand` imports this right after PyTorch's module.
"""

import functools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._process_groups import hccl_backend
from torch_npu._torch_private import _DistributedBackendOptions
from torch_npu_watchdog.rank import identity

_BACKEND = "hccl_checkpoint"

_saver: Any = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
_original = _saver.async_save
_gloo_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


@functools.wraps(_original)
def _async_save(*arguments: Any, process_group: Any = None, **options: Any) -> Any:
    group: Any = process_group or dist.group.WORLD
    if hccl_backend(group) and torch.device("cpu") not in group._device_types:
        # With no_dist the other ranks may not call, but PyTorch checks the group all the same.
        process_group = _gloo_group(group, alone=bool(options.get("no_dist")))
    return _original(*arguments, process_group=process_group, **options)


def _gloo_group(group: Any, alone: bool) -> Any:
    backend, known = hccl_backend(group), _gloo_groups.setdefault(group, {})
    assert backend is not None
    if alone not in known:
        ranks = [dist.get_rank()] if alone else dist.get_process_group_ranks(group)
        networks = [identity.machine()] * len(ranks)
        if not alone:
            dist.all_gather_object(networks, networks[0], group)
        if _BACKEND not in dist.Backend.backend_list:
            dist.Backend.register_backend(_BACKEND, _connect, extended_api=True, devices=["cpu"])
        known[alone] = dist.new_group(
            ranks,
            timeout=backend.options._timeout,
            backend=_BACKEND,
            pg_options={"is_one_host": len(set(networks)) == 1},
            use_local_synchronization=True,
            sort_ranks=False,
        )
    return known[alone]


def _connect(group: _DistributedBackendOptions, options: dict[str, bool]) -> object:
    rank, ranks, timeout = group.group_rank, group.global_ranks_in_group, group.timeout
    store = _c10d._fresh_store(group.store, group.group_id, rank, ranks, timeout)
    gloo = _c10d._connect_gloo(store, rank, len(ranks), timeout, options["is_one_host"])
    gloo.set_timeout(timeout)  # Connecting has a shorter one.
    return gloo


_saver.async_save = _async_save
# The package takes the name from that module, and has already if it was imported before us.
_package: Any = sys.modules["torch.distributed.checkpoint"]
if hasattr(_package, "async_save"):
    _package.async_save = _async_save
