"""Sorting tokens by a map, against what Megatron computes with plain operators."""

import pytest
import torch

import torch_npu

pytestmark = pytest.mark.both_drivers
TOKENS, EXPERTS, CHOICES, CAPACITY = 7, 4, 2, 3


def routed():
    x, scores = torch.randn(TOKENS, 8), torch.rand(TOKENS, EXPERTS)
    routing_map = torch.zeros_like(scores).scatter_(1, scores.topk(CHOICES).indices, 1).bool()
    return x, scores * routing_map, routing_map


def plain_layer(x, probs, routing_map, is_padded, is_weighted):
    if is_padded:
        ranked = routing_map.T.int().argsort(dim=1, descending=True, stable=True)[:, :CAPACITY]
        experts, sources = torch.arange(EXPERTS).repeat_interleave(CAPACITY), ranked.flatten()
    else:
        experts, sources = routing_map.T.nonzero().T
    rows, weights = x[sources], probs[sources, experts]
    worked = rows.cumsum(0) * (weights[:, None] if is_weighted else 1)
    return rows, weights, torch.zeros_like(x).index_add(0, sources, worked)


def fused_layer(x, probs, routing_map, is_padded, is_weighted):
    routes = EXPERTS * CAPACITY if is_padded else TOKENS * CHOICES
    rows, weights, order = torch_npu.npu_moe_token_permute_with_routing_map(
        x, routing_map, probs=probs, num_out_tokens=routes, drop_and_pad=is_padded
    )
    options = {"probs": probs, "routing_map": routing_map} if is_weighted else {}
    result = torch_npu.npu_moe_token_unpermute_with_routing_map(
        rows.cumsum(0), order, x.shape, drop_and_pad=is_padded, **options
    )
    return rows, weights, result


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_results_and_gradients(is_padded, is_weighted, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    *inputs, routing_map = routed()
    outcomes = []
    for layer, device in (fused_layer, "npu"), (plain_layer, "cpu"):
        leaves = [each.to(device, copy=True).requires_grad_() for each in inputs]
        results = layer(*leaves, routing_map.to(device), is_padded, is_weighted)
        loss = sum(each.square().sum() for each in results)
        outcomes.append((results, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*outcomes, check_device=False, rtol=1e-4, atol=1e-4)


def test_bad_arguments_are_refused_with_the_cause():
    x, probs, routing_map = routed()
    permute = torch_npu.npu_moe_token_permute_with_routing_map
    unpermute = torch_npu.npu_moe_token_unpermute_with_routing_map
    order = torch.arange(TOKENS)
    for call, words in (
        (lambda: permute(x, routing_map), "the same number of experts for each token"),
        (lambda: permute(x, routing_map[1:]), r"routing_map must have shape \[7, 4\]"),
        (lambda: permute(x, probs), "routing_map must be torch.bool"),
        (lambda: permute(x, routing_map, num_out_tokens=29), "from 0 to 28"),
        (lambda: unpermute(x, order, [7, 9]), r"must be \(tokens, 8\)"),
        (lambda: unpermute(x, order, [7, 8], probs=probs), "probs needs a routing_map"),
    ):
        with pytest.raises(RuntimeError, match=words):
            call()
