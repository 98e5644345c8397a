"""Reads a call's reduction. Older releases of PyTorch show a kernel only an opaque object."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_npu_watchdog.recorder import torch_private

_this_thread = threading.local()


@functools.cache
def reader() -> Callable[[Any], int | None]:
    """The function that gives the number of a kernel's `ReduceOp`."""
    if read := torch_private.boxed_reduction_reader():
        return read
    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name]:
        setattr(dist.ProcessGroup, name, _noting_reduction(getattr(dist.ProcessGroup, name)))
    # A call from C++ is taken for a sum, which DDP's are.
    return lambda _: getattr(_this_thread, "reduction", 0)


def _noting_reduction(method: Callable[..., Any]) -> Callable[..., Any]:
    def noting(*arguments: Any, **options: Any) -> Any:
        for given in (*arguments, *options.values()):
            reduction = getattr(given, "reduceOp", given)
            if type(reduction) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
                _this_thread.reduction = int(getattr(reduction, "op", reduction))
        try:
            return method(*arguments, **options)
        finally:
            _this_thread.reduction = 0

    return noting
