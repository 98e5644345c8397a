"""`npu_grouped_matmul`, in all the forms that its lists can take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid, refuse_given, unsupported
from torch_npu.ops._common.define import composite, npu
from torch_npu.ops._matmul.grouped_kernels import COUNTS, CUMULATIVE, OP, PAIRS, each_group, spans

_NO_GROUPS, _BY_ROWS, _BY_CONTRACTION = -1, 0, 2
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda y: y,
    1: functional.relu,
    2: functools.partial(functional.gelu, approximate="tanh"),
    4: lambda y: npu.npu_fast_gelu(y),
    5: functional.silu,
}
_SCHEMA = """(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,
    Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,
    Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,
    Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,
    int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,
    int[]? tuning_config=None, ScalarType? output_dtype=None) -> Tensor[]"""


@composite(_SCHEMA.format("int[]"), overload="List")
@composite(_SCHEMA.format("Tensor"))
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    **for_quantisation: Any,
) -> list[Tensor]:
    """`x[i] @ weight[i] + bias[i]` for each group i."""
    refuse_given(OP, **for_quantisation)
    if isinstance(group_list, list) and not group_list:
        group_list = None
    if group_type is None:
        group_type = _NO_GROUPS if group_list is None else _BY_ROWS
    kind, bias = group_list_type or CUMULATIVE, bias or []
    check.choice(OP, "group_type", group_type, (_NO_GROUPS, _BY_ROWS, _BY_CONTRACTION))
    check.choice(OP, "split_item", split_item or 0, (0, 1, 2, 3))
    check.choice(OP, "act_type", act_type or 0, tuple(_ACTIVATIONS))
    _check_group_list(group_list, kind, group_type)
    if not x or not weight:
        raise invalid(OP, "x and weight must not be empty lists")
    if output_dtype not in (None, x[0].dtype):
        raise unsupported(OP, f"the output_dtype {output_dtype} for inputs of {x[0].dtype}")

    joins = split_item in (2, 3)
    if group_type == _BY_CONTRACTION:
        refuse_given(f"{OP} with group_type 2", bias=bias)
        results = _split_contraction(x, weight, group_list, kind, joins)
    else:
        results = _split_rows(x, weight, bias, group_list, kind, joins)
    return [_ACTIVATIONS[act_type or 0](result) for result in results]


def _check_group_list(group_list: Tensor | list[int] | None, kind: int, group_type: int) -> None:
    kinds = (CUMULATIVE, COUNTS) if isinstance(group_list, list) else (CUMULATIVE, COUNTS, PAIRS)
    check.choice(OP, "group_list_type", kind, kinds)
    if group_list is not None and group_type == _NO_GROUPS:
        raise invalid(OP, "group_type -1 takes no group_list")
    if isinstance(group_list, Tensor):
        check.dtype(OP, "group_list", group_list, torch.int64, torch.int32)
        check.ndim(OP, "group_list", group_list, 2 if kind == PAIRS else 1)
        if kind == PAIRS:
            check.shape(OP, "group_list", group_list, (group_list.shape[0], 2))


def _check_count(name: str, count: int, groups: int) -> None:
    if count != groups:
        raise invalid(OP, f"weight has {groups} groups, but {name} has {count}")


def _check_weights(weights: Sequence[Tensor], biases: Sequence[Tensor], joins: bool) -> int:
    """Returns the number of groups."""
    for weight in weights:
        check.ndim(OP, "weight", weight, *((2, 3) if len(weights) == 1 else (2,)))
    is_stack = weights[0].dim() == 3
    groups = weights[0].shape[0] if is_stack else len(weights)
    widths = [weight.shape[-1] for weight in weights]
    if joins and any(width != widths[0] for width in widths):
        raise invalid(OP, f"one result needs weights of one width, but they have {widths}")
    if len(biases) == 1 and biases[0].dim() == 2:
        check.shape(OP, "bias", biases[0], (groups, widths[0]))
    elif biases:
        _check_count("bias", len(biases), groups)
        for index, bias in enumerate(biases):
            check.shape(OP, "bias", bias, [widths[0 if is_stack else index]])
    for bias in biases:
        check.floats(OP, bias=bias)
    return groups


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    check.ndim(OP, "x", x, 2, 3, 4, 5, 6)
    check.factors(OP, x, weight)
    return x @ weight if bias is None else (x @ weight + bias).to(x.dtype)


def _split_rows(
    x: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    group_list: Tensor | list[int] | None,
    kind: int,
    joins: bool,
) -> list[Tensor]:
    groups = _check_weights(weights, biases, joins)
    if group_list is None:
        _check_count("x, without a group_list,", len(x), groups)
        parts = list(enumerate(x))
    else:
        _check_count("group_list", len(group_list), groups)
        for each in x:
            check.ndim(OP, "x", each, 2)
        if len(x) == 1 and joins and isinstance(group_list, Tensor):
            for weight in weights:
                check.factors(OP, x[0], weight)
            return [npu._grouped_rows(x[0], weights, biases, group_list, kind)]
        parts = _parts(x, group_list, kind)

    weights, biases = each_group(weights, 2), each_group(biases, 1)
    results = [_product(rows, weights[i], biases[i] if biases else None) for i, rows in parts]
    if not joins:
        return results
    joined = torch.cat(results)
    spare = x[0].shape[0] - joined.shape[0] if len(x) == 1 else 0
    return [functional.pad(joined, (0, 0, 0, spare)) if spare else joined]


def _parts(
    x: Sequence[Tensor], group_list: Tensor | list[int], kind: int
) -> list[tuple[int, Tensor]]:
    """Each group's index and rows."""
    sizes = [each.shape[0] for each in x]
    values = group_list if isinstance(group_list, list) else group_list.tolist()
    found = spans(values, kind, sum(sizes))
    if len(x) == 1:
        return [(index, x[0][rows]) for index, rows in found]
    listed = [rows.stop - rows.start for _, rows in found]
    if listed != sizes:
        raise invalid(OP, f"group_list gives groups of {listed} rows, but x has {sizes}")
    return [(index, rows) for (index, _), rows in zip(found, x, strict=True)]


def _split_contraction(
    x: Sequence[Tensor],
    weights: Sequence[Tensor],
    group_list: Tensor | list[int] | None,
    kind: int,
    joins: bool,
) -> list[Tensor]:
    if len(x) != 1 or len(weights) != 1 or group_list is None:
        raise invalid(OP, "group_type 2 takes one x, one weight and a group_list")
    left, right = x[0], weights[0]
    check.ndim(OP, "x", left, 2)
    check.ndim(OP, "weight", right, 2)
    check.factors(OP, left, right)
    if isinstance(group_list, Tensor):
        stack = npu._grouped_contraction(left, right, group_list, kind)
        return [stack] if joins else list(stack.unbind())
    results = [left[:, part] @ right[part] for _, part in spans(group_list, kind, right.shape[0])]
    return [torch.stack(results)] if joins else results
