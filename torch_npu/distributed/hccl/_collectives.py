"""Collectives in which each rank has its own number of rows."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._errors import ErrCode, dist_error
from torch_npu._process_groups import hccl_backend
from torch_npu._torch_private import AllgatherOptions, ReduceScatterOptions


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Joins the inputs along dimension 0. Rank i gives `output_split_sizes[i]` rows."""
    backend = _backend_of(group, "all_gather_into_tensor_uneven")
    if backend is None:
        return None
    options = AllgatherOptions()
    options.asyncOp = async_op
    return backend.all_gather_into_tensor_uneven(output, input, _rows(output_split_sizes), options)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: dist.ReduceOp | dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduces the inputs, and gives rank i the next `input_split_sizes[i]` rows of the result."""
    backend = _backend_of(group, "reduce_scatter_tensor_uneven")
    if backend is None:
        return None
    options = ReduceScatterOptions()
    options.reduceOp = op  # type: ignore[assignment]
    options.asyncOp = async_op
    return backend.reduce_scatter_tensor_uneven(output, input, _rows(input_split_sizes), options)


def _make_hccl_premul_sum(factor: float | torch.Tensor) -> dist.ReduceOp:
    """The reduction that multiplies each rank's input by that rank's factor, then sums."""
    return dist._make_nccl_premul_sum(factor)  # type: ignore[attr-defined]


def _rows(sizes: Sequence[int] | None) -> list[int]:
    return [] if sizes is None else list(sizes)


def _backend_of(group: dist.ProcessGroup | None, call: str) -> ProcessGroupHCCL | None:
    if dist.get_rank(group) < 0:
        warnings.warn(f"{call} does nothing on a rank outside the group.", stacklevel=3)
        return None
    backend = hccl_backend(group or dist.group.WORLD)
    if backend is None:
        raise RuntimeError(f"{call} needs an hccl group." + dist_error(ErrCode.NOT_SUPPORT))
    return backend
