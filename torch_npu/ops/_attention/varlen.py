"""ATen's flash attention, which `torch.nn.attention.varlen` calls, on our attention kernels."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu.ops._attention.arguments import STATISTIC_COPIES, AttentionArgs, check_tensors
from torch_npu.ops._common import check
from torch_npu.ops._common.define import npu

_OP = "varlen_attn"
_UNLIMITED = 2**31 - 1
_CAUSAL, _BAND = 3, 4  # The sparse modes that align the last query with the last key.

_library = torch.library.Library("aten", "IMPL")


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,  # It only tunes CUDA's kernel.
    **others: object,
) -> AttentionArgs:
    check.refuse_given(_OP, **others)
    check.dtype(_OP, "query", query, torch.float16, torch.bfloat16, torch.float32)
    is_packed = cu_seq_q is not None or cu_seq_k is not None
    check.ndim(_OP, "query", query, 3 if is_packed else 4)
    before, after = (
        _UNLIMITED if size is None or size < 0 else min(size, _UNLIMITED)
        for size in (window_size_left, 0 if is_causal else window_size_right)
    )
    sees_all = before == after == _UNLIMITED
    call = AttentionArgs(
        query,
        key,
        value,
        pse=None,
        sink=None,
        mask=None if sees_all else query.new_empty(0, 0, dtype=torch.bool),
        seeds=None,
        ends_tensor=None,
        ends=None,
        layout="TND" if is_packed else "BSND",
        head_dim=query.shape[-1],
        scale=1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale,
        keep_prob=1.0,
        sparse_mode=0 if sees_all else _CAUSAL if (before, after) == (_UNLIMITED, 0) else _BAND,
        before=before,
        after=after,
        by_token=False,
    )
    check_tensors(_OP, call, query.shape[-2])
    return call._replace(ends=_ends(call, cu_seq_q, cu_seq_k)) if is_packed else call


def _ends(call: AttentionArgs, cu_seq_q: Tensor | None, cu_seq_k: Tensor | None) -> list[int]:
    """The vendor's kernel takes them from the host, and takes no empty sequence."""
    queries = _bounds("cu_seq_q", cu_seq_q, len(call.query))
    keys = _bounds("cu_seq_k", cu_seq_k, len(call.key))
    if len(queries) != len(keys):
        sizes = f"{len(queries)} and {len(keys)}"
        raise check.invalid(_OP, f"cu_seq_q and cu_seq_k must have one size, but have {sizes}")
    ends = list(dict.fromkeys(zip(queries, keys, strict=True)))[1:]
    return [end for side in zip(*ends, strict=True) for end in side]


def _bounds(name: str, given: Tensor | None, tokens: int) -> list[int]:
    if given is None:
        raise check.invalid(_OP, f"packed sequences need {name}")
    check.ndim(_OP, name, given, 1)
    check.dtype(_OP, name, given, torch.int32, torch.int64)
    bounds: list[int] = given.tolist()
    if bounds[:1] != [0] or bounds != sorted(bounds) or bounds[-1] > tokens:
        problem = f"{name} must rise from 0 to at most the {tokens} tokens, but is {bounds}"
        raise check.invalid(_OP, problem, ErrCode.VALUE)
    return bounds


def _lengths(call: AttentionArgs) -> list[int]:
    """Of the runs of queries whose statistics the kernels store one after another, each by head."""
    assert call.ends is not None
    bounds = [0, *call.ends[: len(call.ends) // 2], len(call.query)]
    return [end - start for start, end in itertools.pairwise(bounds)]


def _logsumexp(call: AttentionArgs, row_max: Tensor, row_sum: Tensor) -> Tensor:
    values = row_sum[..., 0].log().add_(row_max[..., 0])
    if call.ends is None:
        return values
    heads, lengths = call.query.shape[1], _lengths(call)
    runs = values.flatten().split([heads * length for length in lengths])
    return torch.cat([run.view(heads, n) for run, n in zip(runs, lengths, strict=True)], 1)


def _statistics(call: AttentionArgs, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
    """With the logarithm of the whole sum for a maximum, the weights add up to one."""
    shape = call.statistics_shape()[:-1]
    check.shape(_OP, "logsumexp", logsumexp, shape if call.ends is None else shape[::-1])
    values = logsumexp.masked_fill(logsumexp == -torch.inf, 0)
    if call.ends is not None:
        values = torch.cat([run.flatten() for run in values.split(_lengths(call), 1)]).view(shape)
    row_max = values[..., None].expand(*shape, STATISTIC_COPIES)
    return row_max, row_max.new_ones(row_max.shape)


def _laid_out_as(given: Tensor, result: Tensor) -> Tensor:
    """PyTorch's fake kernels promise the compiler the strides of `empty_like`."""
    if given.is_contiguous() or given.shape != result.shape:
        return result
    return torch.empty_like(given).copy_(result)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    options |= {"dropout_p": dropout_p, "return_debug_mask": return_debug_mask}
    call = _arguments(query, key, value, cu_seq_q, cu_seq_k, is_causal, **options)
    out, row_max, row_sum = npu._attention(*call)
    rng_state, unused = (query.new_zeros(size, dtype=torch.uint64) for size in ((2,), ()))
    logsumexp = _logsumexp(call, row_max, row_sum)
    return _laid_out_as(query, out), logsumexp, rng_state, unused, query.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, logsumexp, *_ = _forward(*arguments, **options)
    check.shape(_OP, "out", out, result.shape)
    check.dtype(_OP, "out", out, result.dtype)
    out.copy_(result)
    return logsumexp


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    options["dropout_p"] = dropout_p
    call = _arguments(query, key, value, cu_seq_q, cu_seq_k, is_causal, **options)
    check.shape(_OP, "grad_out", grad, call.output_shape())
    check.shape(_OP, "out", out, call.output_shape())
    grads = npu._attention_backward(*call, grad, out, *_statistics(call, logsumexp))
    return tuple(map(_laid_out_as, (query, key, value), grads))


_library.impl("_flash_attention_forward", _forward, "PrivateUse1")
_library.impl("_flash_attention_forward_no_dropout_inplace", _forward_into, "PrivateUse1")
_library.impl("_flash_attention_backward", _backward, "PrivateUse1")
