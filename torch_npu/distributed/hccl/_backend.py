"""Registers `hccl` with torch.distributed."""

import atexit
import copy
import sys

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from torch_npu._C._distributed_c10d import ProcessGroupHCCL, _finish_all_groups, _set_gloo_factory
from torch_npu.distributed.hccl._network import connect_gloo
from torch_npu.utils._error_code import ErrCode, dist_error


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.is_hccl_available = is_hccl_available  # type: ignore[attr-defined]
    _set_gloo_factory(connect_gloo)
    atexit.register(_finish_groups)


def _create(group: _DistributedBackendOptions, given: object) -> ProcessGroupHCCL:
    if given is None:
        options = ProcessGroupHCCL.Options()
    elif isinstance(given, ProcessGroupHCCL.Options):
        options = copy.copy(given)
    else:
        raise TypeError(
            f"pg_options for hccl must be ProcessGroupHCCL.Options, but got {type(given)}."
            + dist_error(ErrCode.TYPE)
        )
    options._timeout = group.timeout
    options.group_id = group.group_id
    options.global_ranks_in_group = group.global_ranks_in_group
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)


def _finish_groups() -> None:
    # A send may still be under way when a script ends. One that crashed should not wait for it.
    _finish_all_groups(drain=getattr(sys, "last_value", None) is None)
