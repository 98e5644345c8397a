"""Which of PyTorch's process groups the recorder follows."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from torch_npu_watchdog.recorder import torch_private

if TYPE_CHECKING:
    from torch_npu_watchdog.recorder.groups import Group
    from torch_npu_watchdog.recorder.recorder import Recorder

_FOLLOWED = "gloo", "nccl", "hccl"

recorder: "Recorder | None" = None
# By PyTorch's group, then by device type. None for a backend that is not followed.
_groups: dict[Any, dict[str, "Group | None"]] = {}


def own_backend() -> Any:
    """What makes the groups of torch_npu's `hccl`, which report by themselves; or None."""
    creator = torch_private.backend_creator("HCCL")
    return creator if hasattr(creator, "job_secret") else None


def followed(backends: Mapping[str, str]) -> dict[str, str]:
    """Those of these backends, by device type, that the recorder follows."""
    names = set(_FOLLOWED) - ({"hccl"} if own_backend() else set())
    return {device: str(name) for device, name in backends.items() if name in names}


def add_groups(
    name: str, backends: Mapping[str, str], members: list[int], timeout: float
) -> dict[str, "Group | None"]:
    """Adds a group for each backend, since each keeps its own order of calls."""
    assert recorder is not None
    by_backend: dict[str, Group] = {}
    for backend in followed(backends).values():
        if backend not in by_backend:
            is_beside_another = backend == "gloo" and len(set(backends.values())) > 1
            shown = f"{name}:{backend}" if is_beside_another else name
            by_backend[backend] = recorder.add_group(shown, backend, members, timeout)
    return {device: by_backend.get(backend) for device, backend in backends.items()}


def bind(handle: Any, groups: dict[str, "Group | None"]) -> None:
    """Ties one of PyTorch's groups to the recorder's, by device type."""
    for device, group in groups.items():
        if group and group.handle is None:
            group.handle, group.device_type = handle, device
    _groups[handle] = groups


def find(handle: Any, tensor: torch.Tensor) -> "Group | None":
    """The open group that a call on this tensor belongs to, if it is followed."""
    groups = _groups.get(handle)
    if groups is None:
        # A split does not pass where other groups are made, and a rebuilt job has a new recorder.
        if (members := torch_private.members_of(handle)) is None:
            return None
        config = dist.BackendConfig(torch_private.backend_config_of(handle))
        groups = add_groups(handle.group_name, config.get_device_backend_map(), members, 0)
        bind(handle, groups)
    group = groups.get("cpu" if tensor.is_cpu else tensor.device.type)
    return group if group and group.state == "open" else None


def on_devices() -> set["Group"]:
    """The groups whose calls end on a stream."""
    groups = (group for each in list(_groups.values()) for group in each.values())
    return {group for group in groups if group and group.is_stream_ordered}


def forget_destroyed() -> None:
    """Lets go of the groups that PyTorch has destroyed."""
    for handle in [handle for handle in _groups if not torch_private.is_registered(handle)]:
        del _groups[handle]


def replace(successor: "Recorder | None") -> None:
    """Makes another recorder the process's, or none."""
    global recorder
    recorder = successor
    _groups.clear()


def _abandon() -> None:
    global recorder
    if recorder:
        recorder.abandon()
    recorder = None  # Its groups stay, since their destructors would wait for the parent's threads.


os.register_at_fork(after_in_child=_abandon)
