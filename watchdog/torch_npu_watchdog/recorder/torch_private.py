"""All of the package's uses of PyTorch's private names, for torch 2.6 and later.

`import torch` loads this, so a name is looked up only when its function is called.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

# What the recorder wraps: two functions of `distributed_c10d`, and two methods of `ProcessGroup`.
NEW_GROUP_HELPER = "_new_process_group_helper"
ADD_EPHEMERAL_TIMEOUT = "_add_ephemeral_timeout_for_all_pgs"
START_COALESCING, END_COALESCING = "_start_coalescing", "_end_coalescing"


def is_registered(group: Any) -> bool:
    """Whether a process group has been made, and neither destroyed nor aborted."""
    return group in dist.distributed_c10d._world.pg_map


def members_of(group: Any) -> list[int] | None:
    """A process group's global ranks in its own order, or None if it is not registered."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else sorted(ranks, key=ranks.__getitem__)


def backend_config_of(group: Any) -> Any:
    """A registered process group's backends, as in "cpu:gloo,cuda:nccl"."""
    return dist.distributed_c10d._world.pg_backend_config[group]


def backend_creator(name: str) -> Any:
    """What another package has registered to make the groups of a backend, or None."""
    plugin = dist.Backend._plugins.get(name)
    return plugin.creator_fn if plugin else None


def backend_options(group: Any, device_type: str) -> Any:
    """The options of a process group's backend. They follow its later changes."""
    return group._get_backend(torch.device(device_type)).options


def timeout_of(options: Any) -> float:
    """The timeout in a backend's options, in seconds."""
    return float(options._timeout.total_seconds())


def operator_names() -> list[str]:
    """Every operator that the dispatcher knows, as in "c10d::allreduce_"."""
    return list(torch._C._dispatch_get_all_op_names())


def argument_names(operator: Any) -> list[str]:
    """The names in an operator's schema, in order."""
    return [each.name for each in operator._schema.arguments]


def redispatcher(operator: Any) -> Any:
    """A function that takes dispatch keys and arguments, and runs the kernel for those keys."""
    return operator._handle.redispatch_boxed


def keys_below_backend_select() -> Any:
    """The dispatch keys of the devices' own kernels."""
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def has_kernel(operator: Any, key: str) -> bool:
    """Whether an operator has a kernel of its own for the dispatch key of that name."""
    return bool(operator.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)))


def storage_ids(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """A number for each dense tensor, which its views share."""
    dense = (tensor for tensor in tensors if tensor.layout is torch.strided)
    return tuple(tensor.untyped_storage()._cdata for tensor in dense)


def boxed_reduction_reader() -> Callable[[Any], int] | None:
    """What reads the `ReduceOp` that a kernel is given, or None if this release has no way."""
    if "op" not in torch.classes.c10d.ReduceOp()._method_names():
        return None
    return lambda boxed: boxed._get_method("op")()


def skip_in_dynamo(code: CodeType) -> None:
    """Has Dynamo run this code as it is, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # torch 2.6.
        frames.skip_code(code)
    else:
        action = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action, action))


def forbid_inlining(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from tracing into a function from a compiled caller."""
    vars(function)["_torchdynamo_disable"] = True
