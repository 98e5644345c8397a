"""`shrink_group` for hccl: the remaining ranks leave the group and make a new one."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_npu._process_groups import hccl_backend
from torch_npu._torch_private import PrefixStore


def shrink_group(
    original: Callable[..., Any],
    ranks_to_exclude: list[int],
    group: dist.ProcessGroup | None = None,
    shrink_flags: int = c10d.SHRINK_DEFAULT,
    pg_options: Any = None,
) -> Any:
    """PyTorch's would register the result as a Gloo group, and leave it the old global ranks."""
    old = dist.group.WORLD if group is None else group
    if old is None or (backend := hccl_backend(old)) is None:
        return original(ranks_to_exclude, group, shrink_flags, pg_options)
    c10d._validate_shrink_inputs(ranks_to_exclude, shrink_flags)
    target = c10d._prepare_shrink_target_group(old)
    excluded = c10d._validate_and_process_excluded_ranks(ranks_to_exclude, target)
    members = dist.get_process_group_ranks(old)
    remaining = [rank for place, rank in enumerate(members) if place not in excluded]
    like_the_old: dict[str, Any] = {
        "backend": dist.get_backend(old),
        "timeout": backend.options._timeout,
        "pg_options": pg_options or backend.options,
        "device_id": old.bound_device_id,
    }
    is_default, own, store = old is dist.group.WORLD, dist.get_rank(), c10d._get_default_store()
    name = hashlib.sha256(f"{old.group_name} without {sorted(excluded)}".encode()).hexdigest()[:40]
    if shrink_flags == c10d.SHRINK_ABORT:
        c10d._abort_process_group(old)
    else:
        dist.destroy_process_group(old)
    place = remaining.index(own)
    if not is_default:
        # `new_group` would name it by how many groups this rank has, in which the members differ.
        like_the_old.update(backend_options=like_the_old.pop("pg_options"), group_name=name)
        new, _ = c10d._new_process_group_helper(
            len(remaining), place, remaining, store=store, **like_the_old
        )
        c10d._world.pg_group_ranks[new] = {rank: at for at, rank in enumerate(remaining)}
        return new
    # Ranks that disagree about who is left do not meet.
    store = PrefixStore(f"without {sorted(excluded)}", store)
    dist.init_process_group(store=store, rank=place, world_size=len(remaining), **like_the_old)
    return dist.group.WORLD
