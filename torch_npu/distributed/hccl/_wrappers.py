"""Wraps the few functions of PyTorch that would give hccl a wrong result, and that have no hook.

Each wrapper calls the original, and makes up for one thing.
"""

import contextlib
import functools
import hashlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from torch_npu._errors import ErrCode, dist_error
from torch_npu._process_groups import hccl_backend
from torch_npu.distributed.hccl._shrinking import shrink_group

Function = Callable[..., Any]

# How often this rank has named a group of the same parent and ranks. All members count alike.
_times_named: Counter[tuple[str, tuple[int, ...]]] = Counter()
_split_parent: ContextVar[str] = ContextVar("split_parent", default="")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.open_blocks: dict[dist.ProcessGroup, list[Any]] = {}


_this_thread = _ThisThread()


def install() -> None:
    """Puts the wrappers in the originals' places."""
    wrappers: dict[str, Function] = {
        "_coalescing_manager": _coalesce,
        "_set_pg_timeout": _set_timeout,
        "_add_ephemeral_timeout_for_all_pgs": _extend_timeouts,
        "_new_process_group_helper": _new_group,
        "_process_group_name": _name_group,
        "split_group": _split_group,
        "shrink_group": shrink_group,
    }
    for name, wrapper in wrappers.items():
        original = getattr(c10d, name)
        wrapped = _wrap(original, wrapper)
        for module in c10d, dist, device_mesh:
            if getattr(module, name, None) is original:
                setattr(module, name, wrapped)
    # Later releases of PyTorch give it this public name, which torchtitan calls.
    vars(dist).setdefault("set_timeout", c10d._set_pg_timeout)
    # PyTorch has one table for all threads, so one's block would swallow another's calls.
    c10d._World.pg_coalesce_state = property(_open_blocks)  # type: ignore[assignment, method-assign]
    ddp: Any = DistributedDataParallel
    ddp._check_comm_hook = _wrap(ddp._check_comm_hook, _check_comm_hook)


def _wrap(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return wrapped


def _open_blocks(world: object) -> dict[dist.ProcessGroup, list[Any]]:
    return _this_thread.open_blocks


@contextlib.contextmanager
def _coalesce(
    original: Function, group: dist.ProcessGroup | None = None, *arguments: Any, **options: Any
) -> Iterator[Any]:
    """PyTorch leaves a block open after an exception, and later calls then go into it."""
    group = group or c10d._get_default_group()
    try:
        with original(group, *arguments, **options) as manager:
            yield manager
            _check_reductions(c10d._world.pg_coalesce_state.get(group, ()))
    except BaseException:
        c10d._world.pg_coalesce_state.pop(group, None)
        if backend := hccl_backend(group):
            backend._cancel_coalescing()
        raise


def _check_reductions(calls: Sequence[Any]) -> None:
    """PyTorch would use the first call's reduction for all of them."""
    if len({_reduction_of(call.redop) for call in calls if call.redop is not None}) > 1:
        raise RuntimeError(
            "The calls of a coalescing block must have one reduction, and none of these has run. "
            "Use a block for each." + dist_error(ErrCode.PARAM)
        )


def _reduction_of(op: Any) -> tuple[Any, float | None]:
    """With the factor of a PREMUL_SUM, which `==` overlooks."""
    state: Any = op.__getstate__() if type(op) is dist.ReduceOp else (op, None)
    kind, factor = state
    return kind, None if factor is None else float(factor)


def _set_timeout(
    original: Function, timeout: timedelta, group: dist.ProcessGroup | None = None
) -> None:
    """PyTorch knows only Gloo and NCCL here."""
    group = c10d._get_default_group() if group is None else group
    backend = hccl_backend(group)
    if backend:
        backend._set_default_timeout(timeout)
    if not backend or len(group._device_types) > 1:
        original(timeout, group)


def _extend_timeouts(original: Function, timeout: timedelta) -> None:
    """Inductor calls this after a cache hit, since the other ranks may have to compile."""
    original(timeout)
    for backend in filter(None, map(hccl_backend, c10d._world.pg_map)):
        backend._add_ephemeral_timeout(timeout)


def _new_group(original: Function, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(*arguments, **options)
    given = call.arguments
    if not given["global_ranks_in_group"]:
        _times_named.clear()  # A new default group, whose ranks may be new processes.
    # A group inherits the default group's device, and PyTorch then demands a backend for it.
    device = given.get("device_id")
    if device is not None and device.type == "npu":
        devices = c10d.BackendConfig(given["backend"]).get_device_backend_map()
        given["device_id"] = device if "npu" in devices else None
    group, store = original(*call.args, **call.kwargs)
    if hccl_backend(group):
        # PyTorch sets this only if the backend is given as "hccl" alone.
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group, store


def _name_group(original: Function, ranks: Sequence[int], use_hashed_name: bool) -> Any:
    """PyTorch hashes how many groups this rank is in, on which the members need not agree."""
    if not use_hashed_name:
        return original(ranks, use_hashed_name)
    key = (_split_parent.get(), tuple(map(int, ranks)))
    _times_named[key] += 1
    return hashlib.sha1(repr((key, _times_named[key])).encode(), usedforsecurity=False).hexdigest()


def _split_group(
    original: Function, parent_pg: dist.ProcessGroup | None = None, *arguments: Any, **options: Any
) -> Any:
    """The ranks that a split is named by are the parent's, and not global ones."""
    parent = parent_pg or dist.group.WORLD
    before = _split_parent.set(getattr(parent, "group_name", ""))
    try:
        return original(parent_pg, *arguments, **options)
    finally:
        _split_parent.reset(before)


def _check_comm_hook(original: Function, model: DistributedDataParallel, hook: Function) -> None:
    """DDP refuses its bf16 hooks by name, unless PyTorch was built for NCCL or XCCL."""
    if model.device_type == "npu" and callable(hook):
        hook = functools.wraps(hook)(functools.partial(hook))
        hook.__name__ = "hook"
    original(model, hook)
