"""Calls of the fused operators, shared by the tests of their values, tracing and sharding."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ops.fused import references


@dataclass
class Case:
    op: str
    args: tuple
    kwargs: dict

    def map(self, function):
        return Case(self.op, *tree_map_only(torch.Tensor, function, (self.args, self.kwargs)))

    def to(self, device, dtype):
        def convert(tensor):
            moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
            return moved.clone().requires_grad_(tensor.requires_grad)

        return self.map(convert)

    def leaves(self):
        found = tree_leaves((self.args, self.kwargs))
        return [each for each in found if isinstance(each, torch.Tensor) and each.requires_grad]

    def run(self):
        results = getattr(torch.ops.npu, self.op)(*self.args, **self.kwargs)
        return [results] if isinstance(results, torch.Tensor) else list(results)

    def reference(self):
        return getattr(references, self.op)(*self.args, **self.kwargs)


def case(op, *args, **kwargs):
    return Case(f"npu_{op}", args, kwargs)


def leaf(*shape):
    """Exact in half precision, so that every dtype is given the same numbers."""
    return (torch.randint(-64, 65, shape) / 32).requires_grad_()


def fixed(*shape):
    return leaf(*shape).detach()


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu_(1)


def attention(layout, batch, heads, key_heads, queries, keys, value_dim=4, op="", **options):
    def make(count, length, width):
        sizes = {"B": batch, "N": count, "S": length, "T": length, "D": width, "H": count * width}
        return leaf(*map(sizes.get, layout))

    tensors = make(heads, queries, 4), make(key_heads, keys, 4), make(key_heads, keys, value_dim)
    return case(f"fusion_attention{op}", *tensors, heads, layout, scale=0.5, **options)


def small_cases(n=3):
    """By name. Most dimensions that can be sharded have the size `n`."""
    torch.manual_seed(n)
    return {**_layer_cases(n), **_expert_cases(n), **_attention_cases(n)}


def _layer_cases(n):
    angles = n, 1, 4
    target = torch.arange(2 * n + n % 2) % 5
    ignoring = target.masked_fill(torch.arange(len(target)) < 2, -100)
    weight = fixed(5).abs() + 0.5

    def loss(target, *args, **options):
        return case("cross_entropy_loss", leaf(len(target), 5), target, *args, **options)

    return {
        "rms_norm": case("rms_norm", leaf(n, n, 8), leaf(8), epsilon=0.25),
        "rms_norm 2d gamma": case("rms_norm", leaf(n, 2, 8), leaf(2, 8)),
        "rms_norm one row": case("rms_norm", leaf(8), leaf(8)),
        "add_rms_norm": case("add_rms_norm", leaf(n, n, 8), leaf(n, n, 8), leaf(8)),
        "rotary": case("rotary_mul", leaf(n, n, n, 4), fixed(1, *angles), fixed(1, *angles)),
        "rotary learnt": case(
            "rotary_mul", leaf(n, n, n, 4), leaf(*angles), leaf(n, *angles), "interleave"
        ),
        "rotary matrix": case(
            "rotary_mul", leaf(n, n, 4), leaf(n, 4), fixed(n, 4), rotate=fixed(4, 4)
        ),
        "swiglu": case("swiglu", leaf(n, n, 6)),
        "swiglu dim 0": case("swiglu", leaf(6, n), dim=0),
        "fast_gelu": case("fast_gelu", leaf(n, n)),
        "dtype_cast": case("dtype_cast", leaf(n, n), torch.float64),
        "cross_entropy": loss(ignoring),
        "cross_entropy none": loss(ignoring, reduction="none", label_smoothing=0.25),
        "cross_entropy sum": loss(target, weight, reduction="sum", ignore_index=1),
        "cross_entropy smooth": loss(ignoring, weight, label_smoothing=0.125),
    }


def _expert_cases(n):
    routes = torch.tensor([[2, 0], [1, 2], [0, 1], [2, 1]])
    rows = torch.tensor([5, 0, 2, 6, 1, 3, 7, 4], dtype=torch.int32)
    ends, counts = torch.tensor([2, 2, 7]), torch.tensor([2, 0, 4])
    pairs = torch.tensor([[2, 3], [0, 4], [1, 0]])

    def matrices():
        return [leaf(n, n) for _ in range(3)]

    def by_rows(weight, groups, split_item=2, **options):
        options |= {"group_list": groups, "split_item": split_item, "group_type": 0}
        return case("grouped_matmul", [leaf(7, n)], weight, **options)

    def by_contraction(groups, **options):
        options |= {"group_list": groups, "group_type": 2}
        return case("grouped_matmul", [leaf(n, 7)], [leaf(7, n)], **options)

    biases = [leaf(n) for _ in range(3)]
    return {
        "permute": case("moe_token_permute", leaf(4, n), routes),
        "permute top 1": case("moe_token_permute", leaf(4, n), routes[:, 0].int()),
        "permute dropping": case("moe_token_permute", leaf(4, n), routes, 5),
        "permute dropping last": case("moe_token_permute", leaf(4, n), routes, -2),
        "unpermute": case("moe_token_unpermute", leaf(8, n), rows, probs=leaf(4, 2)),
        "unpermute plain": case("moe_token_unpermute", leaf(8, n), rows),
        "unpermute dropped": case(
            "moe_token_unpermute", leaf(5, n), rows, leaf(4, 2), restore_shape=[4, n]
        ),
        "grouped": by_rows([leaf(3, n, n)], ends),
        "grouped counts": by_rows([leaf(3, n, n)], counts, bias=[leaf(3, n)], group_list_type=1),
        "grouped pairs": by_rows(matrices(), pairs, 3, bias=biases, group_list_type=2, act_type=5),
        "grouped ints": by_rows(matrices(), [2, 2, 6], 3, bias=[leaf(3, n)], act_type=4),
        "grouped ints apart": by_rows(matrices(), [2, 3, 7], 0, act_type=2),
        "grouped lists": case(
            "grouped_matmul", [leaf(n, 2, 4), leaf(2, n, 6)], [leaf(4, n), leaf(6, 2)], act_type=1
        ),
        "grouped lists joined": case(
            "grouped_matmul", matrices(), matrices(), group_list=[n, 2 * n, 3 * n], split_item=2
        ),
        "contraction": by_contraction(counts, split_item=3, group_list_type=1),
        "contraction apart": by_contraction(ends),
        "contraction ints": by_contraction([2, 3, 7], split_item=2),
    }


def _attention_cases(n):
    mask = torch.rand(n, 1, 3, 5) < 0.3
    packed = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [4, 7]}
    return {
        "attention": attention("BNSD", n, n, n, 3, 5, pse=leaf(1, n, 3, 5), atten_mask=mask),
        "attention sink": attention("BSND", n, 4, 2, 3, 5, sink=leaf(4), pse=leaf(n, 4, 1, 5)),
        "attention causal": attention("BSH", n, 4, 2, 3, 5, atten_mask=triangle(), sparse_mode=3),
        "attention one key head": attention("SBH", n, 4, 1, 3, 5, value_dim=2),
        "attention odd key heads": attention("BSND", n, 6, 3, 3, 5),
        "attention packed": attention("TND", 1, n, n, 5, 7, **packed),
        "attention by token": attention("TND", 1, n, n, 5, 7, softmax_layout="TND", **packed),
        "attention v3": attention("BNSD", n, n, n, 3, 5, op="_v3"),
    }


_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_follows_reference(case, dtype=torch.float32):
    """Compares results and gradients on the device with the reference's in double precision."""
    ours, theirs = case.to("npu", dtype), case.to("cpu", torch.float64)
    results, expected = ours.run(), theirs.reference()
    with_gradient = [at for at, each in enumerate(results) if getattr(each, "requires_grad", False)]
    assert with_gradient == list(expected)
    got, wanted = [results[at] for at in expected], list(expected.values())
    assert all(each.dtype == dtype for each in got) or case.op == "npu_dtype_cast"
    weights = [fixed(*each.shape) for each in wanted]
    for outputs, inputs in (got, ours.leaves()), (wanted, theirs.leaves()):
        grads = [weight.to(output) for weight, output in zip(weights, outputs, strict=True)]
        outputs.extend(torch.autograd.grad(outputs, inputs, grads, materialize_grads=True))
    for actual, desired in zip(got, wanted, strict=True):
        bound = _TOLERANCES[dtype] * max(1, desired.abs().max().item() if desired.numel() else 0)
        torch.testing.assert_close(actual.cpu().double(), desired, rtol=0, atol=bound)


def assert_refused(refusals):
    """Each is a call, a part of its error's text, and that error's code."""
    for call, text, code in refusals:
        with pytest.raises(RuntimeError) as caught:
            call.run()
        assert text in str(caught.value) and f"ERR01{code:03} OPS" in str(caught.value)


def assert_passes_opcheck(case, devices=("cpu", "npu")):
    overload = "List" if isinstance(case.kwargs.get("group_list"), list) else "default"
    op = getattr(getattr(torch.ops.npu, case.op), overload)
    # PyTorch can check autograd's registration only on its own devices. Ours is the same on all.
    checks = {
        "cpu": ["test_autograd_registration"],
        "npu": ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"],
    }
    for device in devices:
        call = case.to(device, torch.float32)
        torch.library.opcheck(op, call.args, call.kwargs, test_utils=checks[device])
