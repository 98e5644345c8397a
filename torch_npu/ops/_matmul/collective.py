"""Matrix products joined to a collective: the steps of tensor and sequence parallelism."""

import torch
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid, refuse_given, unsupported
from torch_npu.ops._common.define import composite, npu


def _check_product(op: str, x: Tensor, x2: Tensor, bias: Tensor | None, *ndims: int) -> None:
    check.ndim(op, "the left factor", x, *ndims)
    check.ndim(op, "x2", x2, 2)
    check.factors(op, x, x2)
    check.floats(op, bias=bias)
    check.shape(op, "bias", bias, x2.shape[1:])


def _check_options(
    op: str, x: Tensor, world_size: int, output_dtype: torch.dtype | None, comm_mode: str | None
) -> None:
    if world_size < 1:
        raise invalid(op, f"world_size must be positive, but is {world_size}", ErrCode.VALUE)
    if output_dtype not in (None, x.dtype):
        raise unsupported(op, f"the output_dtype {output_dtype} for inputs of {x.dtype}")
    # It picks the part of a card that drives the transfer, and has no bearing on the result.
    check.choice(op, "comm_mode", comm_mode, (None, "ai_cpu", "aiv"))


@composite()
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
) -> Tensor:
    """The sum over the ranks of `x1 @ x2 + bias + x3`."""
    op = "npu_mm_all_reduce_base"
    refuse_given(
        op,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        dequant_scale=dequant_scale,
        pertoken_scale=pertoken_scale,
        comm_quant_scale_1=comm_quant_scale_1,
        comm_quant_scale_2=comm_quant_scale_2,
        antiquant_group_size=antiquant_group_size,
        comm_turn=comm_turn,
    )
    check.choice(op, "reduce_op", reduce_op, ("sum",))
    _check_product(op, x1, x2, bias, 2, 3)
    check.floats(op, x3=x3)
    check.shape(op, "x3", x3, (*x1.shape[:-1], x2.shape[1]))
    result: Tensor = npu._mm_all_reduce(x1, x2, bias, x3, hcom)
    return result


@composite()
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Gathers the ranks' rows. Returns `gathered @ x2 + bias`, and `gathered`."""
    op = "npu_all_gather_base_mm"
    refuse_given(
        op, x1_scale=x1_scale, x2_scale=x2_scale, gather_index=gather_index, comm_turn=comm_turn
    )
    _check_options(op, self, world_size, output_dtype, comm_mode)
    _check_product(op, self, x2, bias, 2)
    result, gathered = npu._all_gather_mm(self, x2, bias, hcom, world_size)
    return result, gathered if gather_output else gathered.new_empty(0)


@composite()
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """This rank's rows of the sum over the ranks of `self @ x2 + bias`."""
    op = "npu_mm_reduce_scatter_base"
    refuse_given(op, x1_scale=x1_scale, x2_scale=x2_scale, comm_turn=comm_turn)
    check.choice(op, "reduce_op", reduce_op, ("sum",))
    _check_options(op, self, world_size, output_dtype, comm_mode)
    _check_product(op, self, x2, bias, 2)
    if self.shape[0] % world_size != 0:
        raise invalid(op, f"{self.shape[0]} rows cannot be split evenly among {world_size} ranks")
    result: Tensor = npu._mm_reduce_scatter(self, x2, bias, hcom, world_size)
    return result
