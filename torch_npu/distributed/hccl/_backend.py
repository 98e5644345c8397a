"""Registers `hccl` with torch.distributed."""

import atexit
import copy
import sys
import traceback
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.distributed.hccl._recovery import reinit_process_group
from torch_npu.utils._error_code import ErrCode, dist_error


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.is_hccl_available = is_hccl_available  # type: ignore[attr-defined]
    dist.reinit_process_group = reinit_process_group  # type: ignore[attr-defined]
    _c10d._set_gloo_factory(_connect_gloo)
    _c10d._set_watchdog_service(_start_watchdog_service)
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


def _connect_gloo(*arguments: Any) -> object:
    from torch_npu.distributed.hccl import _network  # Most jobs need not pay for the import.

    return _network.connect_gloo(*arguments)


def _start_watchdog_service(socket: int, board: bytes) -> tuple[int, int]:
    from torch_npu.distributed.watchdog import _service

    return _service.start(socket, board)


def _finish_groups() -> None:
    error = getattr(sys, "last_value", None)
    if isinstance(error, KeyboardInterrupt):
        _c10d._set_process_ending("signal", "")
    elif error is not None:
        text = "".join(traceback.format_exception(error))
        _c10d._set_process_ending("exception", text.encode(errors="replace"))
    # A send may still be under way when a script ends. One that crashed should not wait for it.
    _c10d._finish_all_groups(drain=error is None)
