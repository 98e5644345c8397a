"""The operators of a mixture of experts, together."""

import pytest
import torch
from torch.nn.functional import silu

import torch_npu
from ops.fused.cases import assert_follows_reference, assert_refused, case, leaf


class ByHand(torch.autograd.Function):
    """Ascend's operator has no gradient, so frameworks make one of two more calls."""

    @staticmethod
    def product(x, weight, counts, **options):
        options |= {"bias": None, "group_list": counts, "group_list_type": 1}
        return torch_npu.npu_grouped_matmul([x], [weight], **options)[0]

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return ByHand.product(*inputs, split_item=2, group_type=0)

    @staticmethod
    def backward(ctx, grad):
        x, weight, counts = ctx.saved_tensors
        dx = ByHand.product(grad, weight.mT, counts, split_item=2, group_type=0)
        return dx, ByHand.product(x.T, grad, counts, split_item=3, group_type=2), None


@pytest.mark.parametrize("tokens", [7, 0])
def test_a_layer_as_frameworks_write_it_follows_a_dense_one(tokens):
    inputs = case("", leaf(tokens, 4), leaf(4, 5), leaf(6, 4, 6), leaf(6, 3, 4))
    inputs = x, router, up, down = inputs.to("npu", torch.float64).args
    probs, routes = (x @ router).softmax(-1).topk(2)  # The sixth expert gets no token.

    rows, order = torch_npu.npu_moe_token_permute(x, routes.int())
    counts = torch.histc(routes, bins=6, min=0, max=6)
    rows = ByHand.apply(torch_npu.npu_swiglu(ByHand.apply(rows, up, counts)), down, counts)
    fused = torch_npu.npu_moe_token_unpermute(rows, order, probs=probs)

    gate, linear = torch.einsum("th,tkhf->tkf", x, up[routes]).chunk(2, -1)
    dense = torch.einsum("tk,tkf,tkfh->th", probs, silu(gate) * linear, down[routes])
    outcomes = [
        (y, torch.autograd.grad(y.sum(), inputs, retain_graph=True)) for y in (fused, dense)
    ]
    torch.testing.assert_close(*outcomes)


def test_sorted_indices_give_each_choice_its_row():
    routes = torch.tensor([[2, 0], [1, 2], [0, 1]]).npu()
    _, order = torch_npu.npu_moe_token_permute(torch.ones(3, 1).npu(), routes, num_out_tokens=2)
    assert order.dtype == torch.int32 and order.tolist() == [4, 0, 2, 5, 1, 3]


def test_forms_whose_shapes_depend_on_the_group_list():
    weights, ends = [leaf(3, 2), leaf(3, 4)], torch.tensor([1, 5])
    assert_follows_reference(case("grouped_matmul", [leaf(5, 3)], weights, group_list=ends))
    x = [leaf(1, 3), leaf(4, 3)]
    assert_follows_reference(case("grouped_matmul", x, weights, group_list=ends))


def test_a_float32_bias_and_a_group_list_on_the_host():
    x, weight = torch.ones(3, 2).bfloat16().npu(), torch.ones(2, 2, 1).bfloat16().npu()
    bias = torch.tensor([[1.0], [2.0]], device="npu", requires_grad=True)
    for ends in torch.tensor([1, 3]), [1, 3]:
        (y,) = torch_npu.npu_grouped_matmul(
            [x], [weight], bias=[bias], group_list=ends, split_item=2
        )
        assert y.dtype == torch.bfloat16 and y.tolist() == [[3], [4], [4]]
        assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [[1], [2]]


def test_bad_arguments_are_refused_with_the_cause():
    x, stack, order = torch.ones(4, 3), torch.ones(2, 3, 5), torch.arange(4)

    def grouped(groups=(1, 4), rows=(x,), weights=(stack,), **options):
        options = {"split_item": 2, "group_list": groups and torch.tensor(groups)} | options
        return case("grouped_matmul", list(rows), list(weights), **options)

    refusals = [
        (grouped((3, 1)), "negative size", 3),
        (grouped((3, 2), group_list_type=1), "covers 5 rows, but there are 4", 3),
        (grouped(((0, 1), (2, 3)), group_list_type=2), "outside 0 to 1", 3),
        (grouped((1, 2, 4)), "weight has 2 groups, but group_list has 3", 1),
        (grouped(None), "without a group_list", 1),
        (grouped((1.0, 4.0)), "group_list must be torch.int64", 2),
        (grouped(group_list_type=2), "2 dimensions", 1),
        (grouped(group_type=-1), "takes no group_list", 1),
        (grouped(group_type=1), "group_type must be", 3),
        (grouped(split_item=4), "split_item must be", 3),
        (grouped(act_type=3), "act_type must be", 3),
        (grouped(scale=[x]), "the argument scale", 7),
        (grouped(tuning_config=[8]), "tuning_config", 7),
        (grouped(output_dtype=torch.int8), "output_dtype", 7),
        (grouped(bias=[x[0]]), "bias has 1", 1),
        (grouped(bias=[x]), "bias must have shape [2, 5]", 1),
        (grouped(rows=[x.T]), "cannot be multiplied", 1),
        (grouped(rows=[x.double()]), "must be torch.float64", 2),
        (grouped(rows=[x, x]), "groups of [1, 3] rows, but x has [4, 4]", 1),
        (grouped(rows=[]), "must not be empty", 1),
        (grouped(weights=[stack[0], x.T]), "weights of one width", 1),
        (grouped(rows=[x.T], weights=[x], group_type=2, bias=[x]), "the argument bias", 7),
        (grouped(rows=[x, x], group_type=2), "takes one x", 1),
        (case("moe_token_permute", x, order, padded_mode=True), "padded_mode", 7),
        (case("moe_token_permute", x, order[:3]), "indices must have shape [4]", 1),
        (case("moe_token_permute", x, x), "indices must be torch.int32", 2),
        (case("moe_token_unpermute", x, order, padded_mode=True), "padded_mode", 7),
        (case("moe_token_unpermute", x, order, x), "sorted_indices must have shape [12]", 1),
        (case("moe_token_unpermute", x, order, restore_shape=[2, 3]), "result's 4 tokens", 1),
        (case("moe_token_unpermute", x, order, restore_shape=[4, 999]), "result's 4 tokens", 1),
    ]
    assert_refused((call.map(torch.Tensor.npu), *rest) for call, *rest in refusals)
    for rows in x, x[:2]:
        with pytest.raises(IndexError, match="out of range"):
            torch_npu.npu_moe_token_unpermute(rows.npu(), order.npu() + 1)
