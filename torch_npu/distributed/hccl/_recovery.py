"""Rebuilds process groups in place."""

import torch.distributed as dist

from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._errors import ErrCode, dist_error
from torch_npu._process_groups import hccl_backend


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Aborts a group's work and connects its members anew. The group object stays the same.

    All members must call it, and it blocks until they have. The default group takes every other
    `hccl` group with it. Returns the group; `rebuild_link=False` stands for all groups, and
    returns None.
    """
    world = dist.group.WORLD
    if world is None:
        raise ValueError(
            "There is no group to rebuild. Call init_process_group first."
            + dist_error(ErrCode.VALUE)
        )
    if group is None or not rebuild_link:
        group = world
    if group == dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        return group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"Expected a process group, but got {type(group)}." + dist_error(ErrCode.TYPE)
        )
    backends = _hccl_backends([group])
    if not backends and group is world:
        backends = _hccl_backends(list(dist.distributed_c10d._world.pg_map))
    if not backends:
        raise ValueError(
            f"Group {group.group_name!r} does not use hccl, so it cannot be rebuilt."
            + dist_error(ErrCode.VALUE)
        )
    for backend in backends[:0:-1]:  # They may be watched by an earlier one's watchdog.
        backend.abort_hccl_comm("it is being rebuilt")
    for backend in backends:
        backend._rebuild()
    return group if rebuild_link else None


def _hccl_backends(groups: list[dist.ProcessGroup]) -> list[ProcessGroupHCCL]:
    return [backend for backend in map(hccl_backend, groups) if backend is not None]
