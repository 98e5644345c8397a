"""`npu_fusion_attention` and its two relatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu.ops._attention.arguments import OP, AttentionArgs, checked_arguments
from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid, refuse_given, unsupported
from torch_npu.ops._common.define import composite, npu

_UNLIMITED = 2**31 - 1


@composite()
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Attention. Returns it, softmax's maxima and sums, an empty tensor, dropout's seed, 0, 0."""
    refuse_given(OP, dropout_mask=dropout_mask, seed=seed, offset=offset)
    call = checked_arguments(**locals())
    drawn = _draw_seed(query) if keep_prob < 1 else None
    out, row_max, row_sum = npu._attention(*_seeded(call, drawn))
    # This is item(), which DTensor lacks in inference mode.
    number = 0 if drawn is None or drawn.is_meta else torch.ops.aten._local_scalar_dense(drawn)
    return out, row_max, row_sum, row_max.new_empty(0), number, 0, 0


@composite()
def npu_fusion_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_fusion_attention` with tensors for the lengths, the seed and the offset."""
    call = checked_arguments(**locals())
    drawn = _draw_seed(query) if keep_prob < 1 else None
    out, row_max, row_sum = npu._attention(*_seeded(call, drawn))
    offset = row_max.new_zeros(1, dtype=torch.int64)
    seed = offset.clone() if drawn is None else drawn.view(1)
    return out, row_max, row_sum, row_max.new_empty(0), seed, offset


@composite()
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of query, key, value, pse and sink, given `npu_fusion_attention`'s results."""
    call = checked_arguments(**locals(), scale=scale_value)
    refuse_given(OP, offset=offset, numels=numels)
    if softmax_in is not None and softmax_in.numel() > 0:
        raise unsupported(OP, "a softmax_in that is not empty")
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise invalid(OP, "the gradient needs softmax_max, softmax_sum and attention_in")
    check.shape(OP, "dy", dy, call.output_shape())
    check.shape(OP, "attention_in", attention_in, call.output_shape())
    check.shape(OP, "softmax_max", softmax_max, call.statistics_shape())
    check.shape(OP, "softmax_sum", softmax_sum, call.statistics_shape())
    call = _seeded(call, seed if keep_prob < 1 else None)
    dq, dk, dv, dpse, dsink = npu._attention_backward(
        *call, dy, attention_in, softmax_max, softmax_sum
    )
    return dq, dk, dv, dpse, dsink


def _draw_seed(query: Tensor) -> Tensor:
    # As an operator on a tensor like the query, so that DTensor and the compiler know of the draw.
    return torch.randint_like(query.new_empty((), dtype=torch.int64), 2**62)


def _seeded(call: AttentionArgs, seed: Tensor | int | None) -> AttentionArgs:
    """Gives each head of each batch entry a seed, so that a mask does not depend on sharding."""
    if seed is None:
        return call
    batch, heads = call.scores_shape()[:2]
    counter = call.query.new_ones(batch * heads, dtype=torch.int64).cumsum(0)
    return call._replace(seeds=counter.view(batch, heads) + seed)
