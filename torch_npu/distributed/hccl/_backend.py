"""Registers `hccl` with torch.distributed."""

import copy
from typing import Any

import torch.distributed as dist

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import _DistributedBackendOptions
from torch_npu.distributed import _sync_batch_norm
from torch_npu.distributed.hccl import _wrappers
from torch_npu.distributed.hccl._recovery import reinit_process_group
from torch_npu.distributed.watchdog import _publisher


def is_hccl_available() -> bool:
    """Whether `hccl` is registered as a backend of `torch.distributed`."""
    return "hccl" in dist.Backend.backend_list


def register() -> None:
    """Adds the backend, and all that its groups need from Python."""
    # By this the watchdog tells our backend from Huawei's.
    _create.job_secret = _c10d._job_secret  # type: ignore[attr-defined]
    _create.call_kernel = _c10d._call_kernel  # type: ignore[attr-defined]
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.is_hccl_available = is_hccl_available  # type: ignore[attr-defined]
    dist.reinit_process_group = reinit_process_group  # type: ignore[attr-defined]
    _wrappers.install()
    _sync_batch_norm.install()
    _c10d._set_gloo_factory(_connect_gloo)
    _publisher.register()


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


def _connect_gloo(*arguments: Any) -> object:
    from torch_npu.distributed.hccl import _network  # Most jobs need not pay for the import.

    return _network.connect_gloo(*arguments)
