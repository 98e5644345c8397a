"""Sorts tokens by a map of which token goes to which expert, as Megatron does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._errors import ErrCode
from torch_npu.ops._common import check
from torch_npu.ops._common.check import invalid
from torch_npu.ops._common.define import composite, npu, widened

_PERMUTE = "npu_moe_token_permute_with_routing_map"
_UNPERMUTE = "npu_moe_token_unpermute_with_routing_map"


def _check_map(op: str, routing_map: Tensor, tokens: int, probs: Tensor | None) -> None:
    check.ndim(op, "routing_map", routing_map, 2)
    check.dtype(op, "routing_map", routing_map, torch.bool, torch.int8, torch.uint8)
    check.shape(op, "routing_map", routing_map, (tokens, routing_map.shape[1]))
    check.shape(op, "probs", probs, routing_map.shape)


def _first_marked(marks: Tensor, count: int) -> Tensor:
    """For each row, the columns of its first marks, and then of what is not marked."""
    # A card sorts integers on its slow AI CPU.
    return marks.bool().float().argsort(dim=1, descending=True, stable=True)[:, :count]


def _chosen_experts(op: str, routing_map: Tensor, routes: int) -> Tensor:
    choices = routes // max(routing_map.shape[0], 1)
    problem = f"{op} needs a routing_map with the same number of experts for each token."
    torch._assert_async((routing_map.bool().sum(1) == choices).all(), problem)
    return _first_marked(routing_map, choices)


@composite()
def npu_moe_token_permute_with_routing_map(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows sorted by expert, their `probs` (empty without those), and their order."""
    check.ndim(_PERMUTE, "tokens", tokens, 2)
    _check_map(_PERMUTE, routing_map, tokens.shape[0], probs)
    routes = tokens.shape[0] if num_out_tokens is None else num_out_tokens
    if not 0 <= routes <= routing_map.numel():
        problem = f"num_out_tokens must be from 0 to {routing_map.numel()}, but is {routes}"
        raise invalid(_PERMUTE, problem, ErrCode.VALUE)
    permuted_probs = tokens.new_empty(0)
    if drop_and_pad:
        sources = _first_marked(routing_map.T, routes // max(routing_map.shape[1], 1))
        if probs is not None:
            permuted_probs = probs.T.gather(1, sources).flatten()
        return tokens.index_select(0, sources.flatten()), permuted_probs, sources.flatten().int()
    experts = _chosen_experts(_PERMUTE, routing_map, routes)
    rows, order = npu.npu_moe_token_permute(tokens, experts)
    if probs is not None:
        chosen = probs.gather(1, experts).flatten()
        permuted_probs = torch.zeros_like(chosen).scatter(0, order.long(), chosen)
    return rows, permuted_probs, order


@composite()
def npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> Tensor:
    """Sums each token's rows, weighted by its `probs` if those are given."""
    check.ndim(_UNPERMUTE, "permuted_tokens", permuted_tokens, 2)
    routes, hidden = permuted_tokens.shape
    check.shape(_UNPERMUTE, "sorted_indices", sorted_indices, [routes])
    if len(restore_shape) != 2 or restore_shape[1] != hidden:
        problem = f"restore_shape must be (tokens, {hidden}), but is {list(restore_shape)}"
        raise invalid(_UNPERMUTE, problem)
    tokens = restore_shape[0]
    if probs is not None:
        if routing_map is None:
            raise invalid(_UNPERMUTE, "probs needs a routing_map")
        _check_map(_UNPERMUTE, routing_map, tokens, probs)
    if drop_and_pad:
        rows, sources = widened(permuted_tokens), sorted_indices.long()
        if probs is not None:
            rows = rows * probs.T.gather(1, sources.view(probs.shape[1], -1)).view(-1, 1)
        return rows.new_zeros(tokens, hidden).index_add(0, sources, rows).to(permuted_tokens.dtype)
    if probs is None or routing_map is None:
        weights = permuted_tokens.new_ones(tokens, routes // max(tokens, 1))
    else:
        weights = probs.gather(1, _chosen_experts(_UNPERMUTE, routing_map, routes))
    result: Tensor = npu.npu_moe_token_unpermute(permuted_tokens, sorted_indices, weights)
    return result
