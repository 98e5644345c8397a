"""Recovery inside a process: stop the device, locate the damage, restart it."""

import collections
import sys

import torch

from torch_npu._C import _recovery
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu import memory
from torch_npu.npu._runtime import Device, index_of, init

_NO_ERROR, _OUTSIDE_THE_POOL, _IN_CACHED_MEMORY, _IN_LIVE_MEMORY = range(4)

# By device. What was captured before a restart may hold damaged memory and dead groups.
restarts: collections.Counter[int] = collections.Counter()


def stop_device(device_id: Device) -> int:
    """Aborts the device's work and pauses the watchdog. Any thread may call it.

    Until `restart_device`, all work raises FORCE STOP. Returns 0, or warns and returns 1 if the
    driver could not abort.
    """
    index = _started_index(device_id)
    try:
        _recovery.stop(index)
    except RuntimeError as error:
        warn(f"The work of npu:{index} could not be aborted. {error}")
        return 1
    return 0


def check_uce_in_memory(device_id: Device) -> int:
    """Where the uncorrectable memory errors since the last restart lie.

    0: there is none. 1: outside the allocator's memory, so the process must be restarted.
    2: in memory that no tensor holds, so redo the step. 3: in a tensor, or in an unknown place, so
    reload the state.
    """
    index = _started_index(device_id)
    ranges, error = _recovery.damage(index)
    if "HBM MULTI BIT ECC ERROR" in error or ("UCE ERROR" in error and not ranges):
        return _IN_LIVE_MEMORY
    blocks = [
        block
        for segment in memory.memory_snapshot()
        if segment["device"] == index
        for block in segment["blocks"]
    ]
    place = _NO_ERROR
    for start, size in ranges:
        covered = 0
        for block in blocks:
            end = min(start + size, block["address"] + block["size"])
            overlap = end - max(start, block["address"])
            if overlap > 0:
                covered += overlap
                is_live = block["state"] == "active_allocated"
                place = max(place, _IN_LIVE_MEMORY if is_live else _IN_CACHED_MEMORY)
        if covered < size:
            return _OUTSIDE_THE_POOL
    return place


def _get_uce_addr() -> list[dict[str, int]]:
    """The damaged ranges of the current device, since its last restart."""
    ranges, _ = _recovery.damage(_started_index(None))
    return [{"ptr": start, "size": size} for start, size in ranges]


def restart_device(
    device_id: Device,
    rebuild_all_resources: bool = False,
    disable_tensor_unsafe_check: bool = False,
) -> None:
    """Repairs a stopped or failed device. Its groups then need `reinit_process_group`.

    `rebuild_all_resources` also empties the cache and, unless that is disabled, marks every
    existing tensor of the device as unsafe: reading one raises until it has been overwritten.
    """
    index = _started_index(device_id)
    ranges, _ = _recovery.damage(index)
    _recovery.restart(index)
    restarts[index] += 1
    if ranges or rebuild_all_resources:
        memory.empty_cache()
    if rebuild_all_resources and not disable_tensor_unsafe_check:
        mark_all_npu_tensor_unsafe(index)


def mark_all_npu_tensor_unsafe(device: Device) -> None:
    """Makes reading any of the device's existing tensors raise, until it is overwritten."""
    index = _started_index(device)
    _recovery.mark_all_unsafe(index)
    _rewrite_fsdp2_padding(torch.device("npu", index))


def _rewrite_fsdp2_padding(device: torch.device) -> None:
    """FSDP2 gathers the zeros behind an uneven shard, which no reload of the parameter reaches."""
    if "torch.distributed.fsdp" not in sys.modules:
        return
    from torch_npu._torch_private.fsdp import FSDPState, _module_state_mapping

    states = {reference() for reference in _module_state_mapping.values()}
    groups = [
        group
        for state in states
        if isinstance(state, FSDPState)
        for group in state._fsdp_param_groups
    ]
    for parameter in (each for group in groups for each in group.fsdp_params):
        padded = parameter._sharded_param_data
        padding = padded.detach()[parameter.sharded_size.numel() :]
        if padding.device == device and padding.numel() > 0:
            padding.zero_()


def check_npu_tensor_is_safe(tensor_obj: torch.Tensor) -> bool:
    """False for a tensor that was marked as unsafe, and has not been overwritten since."""
    return _recovery.is_safe(_local(tensor_obj))


def update_npu_tensor_to_safe(tensor_obj: torch.Tensor) -> None:
    """Vouches for the tensor, and for all others that share its storage."""
    _recovery.mark_safe(_local(tensor_obj))


def _started_index(device: Device) -> int:
    init()
    return index_of(device)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a tensor, but got {type(tensor)}." + pta_error(ErrCode.TYPE))
    if hasattr(tensor, "to_local"):  # A DTensor has no memory of its own.
        with torch.no_grad():
            local: torch.Tensor = tensor.to_local()
        return local
    return tensor
