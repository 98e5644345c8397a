"""PyTorch's `flex_attention`."""

import pytest
import torch
from inductor.compiling import fresh_compiler, operators_in  # noqa: F401
from programs import run_python
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing import assert_close

pytestmark = [
    pytest.mark.both_drivers,
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("error:There is a performance drop"),  # vmap's loop over scores.
]
LENGTH = 150  # Two tiles, and a last block that is cut short.


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def inputs(queries=LENGTH, keys=LENGTH, key_batch=2, dtype=torch.float32):
    """Stored by position, as a model's are."""
    shapes = (2, queries, 4, 8), (key_batch, keys, 2, 8), (key_batch, keys, 2, 12)
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def causal(b, h, q, k):
    return q >= k


def unchanged(score, b, h, q, k):
    return score


def reference(q, k, v, score_mod, mask_mod):
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices).masked_fill(~mask_mod(*indices), -torch.inf)
    sees_any = scores.amax(-1, keepdim=True) > -torch.inf
    lse = scores.where(sees_any, 0).logsumexp(-1).where(sees_any[..., 0], -torch.inf)
    return torch._safe_softmax(scores, -1) @ v, lse, scores.amax(-1)


def attend(q, k, v, score_mod, block_mask):
    aux = AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_aux=aux)
    return out, *aux


def check(function, tensors, block_mask, mask_mod, mod_with=lambda: unchanged, tolerance=5e-5):
    """`mod_with` makes the score_mod from the tensors after the first three."""
    ours = [each.npu().requires_grad_() for each in tensors]
    exact = [each.double().requires_grad_() for each in tensors]
    found = function(*ours[:3], mod_with(*ours[3:]), block_mask)
    expected = reference(*exact[:3], mod_with(*exact[3:]), mask_mod)
    grads = [torch.randn(each.shape).to(each.dtype) for each in found[:2]]
    found += torch.autograd.grad(found[:2], ours, [each.npu() for each in grads])
    expected += torch.autograd.grad(expected[:2], exact, [each.double() for each in grads])
    assert [each.dtype for each in found[3:]] == [each.dtype for each in tensors]
    for result, wanted in zip(found, expected, strict=True):
        size = float(wanted.detach().nan_to_num(neginf=0).abs().max().clamp(min=1))
        assert_close(result.cpu().double(), wanted, atol=tolerance * size, rtol=0)


def mask_of(mask_mod, batch=None, heads=None, queries=LENGTH, keys=LENGTH, block=32):
    return create_block_mask(mask_mod, batch, heads, queries, keys, "npu", block)


def test_without_a_mask_and_with_keys_of_another_length():
    check(attend, inputs(keys=20), None, lambda b, h, q, k: q >= 0)


@pytest.mark.parametrize("block", [16, 128, (256, 48)], ids=str)
def test_a_mask_by_batch_entry_and_head_in_which_some_queries_see_nothing(block):
    documents = torch.randint(5, (2, LENGTH)).sort().values

    def mask_with(ids):
        return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q - k > h) & (q < 120)

    check(
        attend,
        inputs(),
        mask_of(mask_with(documents.npu()), 2, 4, block=block),
        mask_with(documents),
    )


def test_one_key_for_the_whole_batch():
    check(attend, inputs(key_batch=1), mask_of(causal, 2), causal)


def test_unlisted_blocks_are_hidden_and_full_ones_ignore_the_mask_mod():
    def lists(counts, indices):
        return (
            torch.tensor([[each]], dtype=torch.int32, device="npu") for each in (counts, indices)
        )

    partial, full = lists([1, 1], [[0, 1], [0, 1]]), lists([1, 0], [[1, 0], [1, 0]])
    mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=8, mask_mod=causal)
    check(attend, inputs(16, 16), mask, lambda b, h, q, k: torch.where(k < 8, q >= k, q < 8))


def learned(slopes, table, temperature):
    def score_mod(score, b, h, q, k):
        capped = 5 * torch.tanh(score * temperature / 5)
        return capped + slopes[h] * (k - q).to(score.dtype) / 64 + table[h, (q - k) % 7] * slopes[0]

    return score_mod


def learned_tensors(dtype=torch.float32):
    return [each.to(dtype) for each in (torch.rand(4), torch.randn(4, 7), torch.tensor(0.7))]


@pytest.mark.parametrize(
    ("dtype", "captured", "tolerance"),
    [
        (torch.float32, torch.float32, 5e-5),
        (torch.bfloat16, torch.float32, 2e-2),
        (torch.float32, torch.bfloat16, 2e-2),
    ],
    ids=str,
)
def test_captured_tensors_get_gradients(dtype, captured, tolerance):
    tensors = inputs(dtype=dtype) + learned_tensors(captured)
    check(attend, tensors, mask_of(causal), causal, learned, tolerance)


def test_the_gradient_of_a_tensor_that_is_used_whole_is_refused():
    weights = torch.ones(3, device="npu", requires_grad=True)
    tensors = [each.npu() for each in inputs(4, 4)]
    out, *_ = attend(*tensors, lambda score, *_: score * weights.sum(), None)
    with pytest.raises(RuntimeError, match="score_mod uses without indexing is not supported"):
        out.sum().backward()


def test_compiled_with_captured_tensors_and_a_second_length():
    compiled = torch.compile(attend, fullgraph=True)
    for length in LENGTH, 70:

        def window(b, h, q, k):
            return (q >= k) & (q - k < length // 2)  # noqa: B023

        mask = mask_of(window, queries=length, keys=length)
        check(compiled, inputs(length, length) + learned_tensors(), mask, window, learned)


def test_a_mask_made_in_the_graph_under_autocast():
    def layer(q, k, v):
        with torch.autocast("npu", torch.bfloat16):
            return flex_attention(q, k, v, block_mask=mask_of(causal), enable_gqa=True)

    tensors = [each.requires_grad_() for each in inputs()]
    wanted = reference(*tensors, unchanged, causal)[0]
    expected = wanted, *torch.autograd.grad(wanted.sum(), tensors)
    for function in layer, torch.compile(layer, fullgraph=True):
        out = function(*(each.npu() for each in tensors))
        assert out.dtype == torch.bfloat16
        found = out.float().cpu(), *torch.autograd.grad(out.sum(), tensors)
        assert_close(found, expected, atol=0.1, rtol=0.05)


def test_a_captured_graph_follows_a_mask_that_changes():
    def window(b, h, q, k):
        return (q - k).abs() < reach

    reach = torch.tensor(3, device="npu")
    tensors, mask = [each.npu() for each in inputs()], mask_of(window)
    attend(*tensors, None, mask)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out, *_ = attend(*tensors, None, mask)
    reach.fill_(100)
    for kept, new in zip(mask.as_tuple()[2:6], mask_of(window).as_tuple()[2:6], strict=True):
        kept.copy_(new)
    graph.replay()
    assert_close(out, attend(*tensors, None, mask)[0])


@pytest.mark.host_only
def test_memory_is_linear_in_the_length_and_hidden_blocks_cost_nothing():
    def peak(length, mask_mod):
        x = torch.randn(1, 1, length, 8, device="npu", requires_grad=True)
        mask = mask_of(mask_mod, queries=length, keys=length, block=128)
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        flex_attention(x, x, x, block_mask=mask).sum().backward()
        return torch.npu.max_memory_allocated() - before

    long = peak(2048, causal)
    assert long < 2.5 * peak(1024, causal)
    assert peak(2048, lambda b, h, q, k: (q - k).abs() < 9) < long / 2


def test_other_devices_keep_pytorchs_checks():
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(x, x, x)


@pytest.mark.host_only
@pytest.mark.parametrize("first", ["torch._dynamo", "torch_npu.ops"])
def test_it_is_registered_whatever_was_imported_first(first):
    program = f"""
        import {first}, torch
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.ones(1, 1, 2, 4, device="npu")
        print(flex_attention(x, x, x).sum().item())
    """
    assert run_python(program).stdout == "8.0\n"


@pytest.mark.parametrize("shape", [(4,), ()], ids=["indexed", "scalar"])
def test_nan_at_masked_scores_stays_out_of_a_captured_gradient(shape):
    def gradient(distance):
        slopes = torch.ones(shape, device="npu", requires_grad=True)

        def score_mod(score, b, h, q, k):
            return score - (slopes[h] if shape else slopes) * torch.log(1.0 + distance(q - k))

        out = attend(*tensors, score_mod, mask_of(causal))[0]
        return torch.autograd.grad(out.square().sum(), slopes)

    tensors = [each.npu() for each in inputs()]
    assert_close(gradient(lambda each: each), gradient(torch.abs))
