"""`npu_fusion_attention` over several tiles, and as the frameworks call it."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import torch_npu
from ops.fused import references
from ops.fused.cases import (
    assert_follows_reference,
    assert_passes_opcheck,
    assert_refused,
    attention,
    case,
    fixed,
    leaf,
    triangle,
)

BANDS = [(70, 0), (20, 100), (90, -3), (-3, 7), (0, 0)]


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_layouts_and_grouped_heads(layout, key_heads):
    options = {"atten_mask": triangle(), "sparse_mode": 2, "value_dim": 3}
    assert_follows_reference(attention(layout, 2, 4, key_heads, 70, 70, **options))


@pytest.mark.parametrize("lengths", [(150, 150), (70, 200), (200, 70), (1, 130), (129, 1)])
def test_sparse_modes(lengths):
    def check(sparse_mode, atten_mask, band=None, **options):
        if band:
            options |= {"pre_tockens": band[0], "next_tockens": band[1]}
        options |= {"sparse_mode": sparse_mode, "atten_mask": atten_mask}
        assert_follows_reference(attention("BSND", 2, 2, 1, *lengths, **options))

    for leading in (), (1, 1), (2, 1), (2, 2):
        check(0, torch.rand(*leading, *lengths) < 0.5)
    check(1, (torch.rand(lengths) < 0.9).to(torch.uint8), (0, 0))
    for mode in 2, 3:
        check(mode, triangle(), (5, 5), sink=leaf(2))
        check(mode, triangle()[None, None], pse=leaf(2, 2, *lengths))
        check(mode, None, pse=leaf(1, 2, 1, lengths[1]))
    for band in BANDS:
        check(0, torch.rand(lengths) < 0.2, band)
        check(4, triangle(), band)


@pytest.mark.parametrize("mode", range(5))
def test_packed_sequences(mode):
    # With a sequence without queries, one without keys, unused entries and unused tokens.
    ends = {
        "actual_seq_qlen": [70, 70, 75, 80, 210, 0],
        "actual_seq_kvlen": [70, 72, 72, 170, 200, 0],
    }
    mask = triangle() if mode > 1 else torch.rand(130, 98) < 0.3
    options = {"sparse_mode": mode, "atten_mask": mask, "pre_tockens": 40, "next_tockens": 2}
    assert_follows_reference(attention("TND", 1, 4, 2, 215, 203, **ends, **options))


def test_a_sequence_may_be_longer_than_the_triangle():
    q, k, v = (torch.randn(1, 1, 2200, 8, device="npu") for _ in range(3))
    ours = torch_npu.npu_fusion_attention(
        q, k, v, 1, "bnsd", atten_mask=triangle().npu(), sparse_mode=3
    )
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
    torch.testing.assert_close(ours[0], expected, atol=1e-4, rtol=0)


def test_softmax_statistics():
    q, k = fixed(1, 2, 70, 4), fixed(1, 2, 70, 4)
    options = {"atten_mask": triangle(), "sparse_mode": 2, "scale": 0.5}

    def expected(rows):
        scores = references.attention_scores(q[:, :, rows], k[:, :, rows], **options)
        top = scores.amax(-1, keepdim=True)
        both = torch.stack([top, (scores - top).exp().sum(-1, keepdim=True)])
        return both.expand(-1, -1, -1, -1, 8)

    def found(layout, shaped, **more):
        call = case(
            "fusion_attention", shaped(q), shaped(k), shaped(k), 2, layout, **options, **more
        )
        results = call.to("npu", torch.bfloat16).run()
        assert results[3].numel() == 0 and results[4:] == [0, 0, 0]
        return torch.stack(results[1:3]).cpu()

    torch.testing.assert_close(found("BNSD", lambda x: x), expected(slice(None)))
    packed = "TND", lambda x: x[0].transpose(0, 1)
    ends = {"actual_seq_qlen": [3, 70], "actual_seq_kvlen": [3, 70]}
    parts = expected(slice(3))[:, 0], expected(slice(3, 70))[:, 0]
    by_token = torch.cat(parts, 2).transpose(1, 2)
    torch.testing.assert_close(found(*packed, **ends, softmax_layout="TND"), by_token)
    by_sequence = torch.cat([part.flatten(1) for part in parts], 1).view(by_token.shape)
    torch.testing.assert_close(found(*packed, **ends), by_sequence)


def kept_weights(keep_prob=0.75, size=200, attend=torch_npu.npu_fusion_attention):
    """Equal scores and an identity for values lay dropout's mask bare."""
    q = torch.zeros(2, 2, size, size, device="npu")
    v = torch.eye(size, device="npu").expand_as(q)
    return attend(q, q, v, 2, "BNSD", keep_prob=keep_prob)[0] * size


def test_dropout_is_unbiased_uncorrelated_and_seeded():
    torch.manual_seed(0)
    first, second = kept_weights(), kept_weights()
    torch.testing.assert_close(first, (first > 0) / 0.75)
    noise = (first - 1) * 3**0.5  # Mean 0 and variance 1, so each mean below is within 1 / 400.
    pairs = [noise * noise.roll(1, dim) for dim in range(4)]
    others = noise, noise * noise.mT * (1 - torch.eye(200).npu()), noise * (second - 1) * 3**0.5
    for products in *pairs, *others, pairs[2] * pairs[2].roll(1, 3):
        assert products.mean().abs() < 0.015
    for dim in 2, 3:
        assert 0.85 < noise.mean(dim).std() * 200**0.5 < 1.15
    torch.manual_seed(0)
    assert torch.equal(kept_weights(), first)


def test_dropout_has_the_same_mask_in_backward_and_when_recomputed():
    inputs = attention("BNSD", 2, 2, 2, 70, 70).to("npu", torch.float64).args[:3]
    q, k, v = inputs

    def attend(*tensors):
        return torch_npu.npu_fusion_attention(*tensors, 2, "BNSD", keep_prob=0.75)[0]

    def by_hand():
        return ((q @ k.mT).softmax(-1) * (kept_weights(size=70) > 0) / 0.75) @ v

    outcomes = []
    for run in (
        by_hand,
        lambda: attend(*inputs),
        lambda: checkpoint(attend, *inputs, use_reentrant=False),
    ):
        torch.manual_seed(1)
        out = run()
        outcomes.append((out, torch.autograd.grad(out.square().sum(), inputs)))
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2)


@pytest.mark.parametrize("op", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_compiled_dropout_draws_anew_at_each_call(op):
    operator = getattr(torch_npu, op)
    attend = torch.compile(lambda *a, **k: operator(*a, **k), backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    compiled = [kept_weights(size=8, attend=attend) for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close(compiled, [kept_weights(size=8) for _ in range(2)])


def test_dropout_runs_on_meta_tensors():
    call = attention("BSH", 2, 2, 1, 3, 5, value_dim=3, keep_prob=0.5).to("meta", torch.float32)
    assert call.run()[0].shape == (2, 3, 6)


def test_the_gradient_operator_gives_what_autograd_does():
    ends = {"actual_seq_qlen": [3, 70], "actual_seq_kvlen": [5, 70]}
    call = attention("TND", 1, 2, 1, 70, 70, keep_prob=0.5, sink=leaf(2), **ends)
    call = call.to("npu", torch.float32)
    out, top, total, _, seed, offset, numels = call.run()
    grad, options = torch.randn_like(out), dict(call.kwargs)
    options |= {
        "scale_value": options.pop("scale"),
        "seed": seed,
        "offset": offset,
        "numels": numels,
    }
    options |= {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    *found, _, dsink = torch_npu.npu_fusion_attention_grad(
        *call.args[:3], grad, 2, "TND", **options
    )
    torch.testing.assert_close((*found, dsink), torch.autograd.grad(out, call.leaves(), grad))


def test_v3_takes_lengths_as_tensors():
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [4, 7]}
    call = attention("TND", 1, 2, 2, 5, 7, **ends).to("npu", torch.float32)
    options = call.kwargs | {name: torch.tensor(each) for name, each in ends.items()}
    found = torch_npu.npu_fusion_attention_v3(*call.args, **options)
    torch.testing.assert_close(list(found[:4]), call.run()[:4])
    assert_passes_opcheck(case("fusion_attention_v3", *call.args, **options))


@pytest.mark.usefixtures("empty_device")
def test_memory_is_linear_in_the_length():
    mask = triangle().npu()

    def peak(length):
        q = torch.randn(1, 2, length, 16, device="npu", requires_grad=True)
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        options = {"atten_mask": mask, "sparse_mode": 3, "keep_prob": 0.9}
        torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", **options)[0].sum().backward()
        return torch.npu.max_memory_allocated() - before

    peak(1)  # Checks the mask.
    short, long = peak(1024), peak(4096)
    assert long < 4.2 * short and long < 2 * 4096 * 4096 * 4 / 4


def test_transformers_flash_attention():
    flash = pytest.importorskip("transformers.integrations.npu_flash_attention")
    q, k, v = (torch.randn(2, 9, heads, 8, device="npu") for heads in (4, 2, 2))
    ends = torch.tensor([0, 9, 18], dtype=torch.int32).npu()
    for causal in False, True:
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        expected = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
        padded = flash.npu_flash_attn_func(q, k, v, causal=causal)
        tokens = (each.flatten(0, 1) for each in (q, k, v))
        packed = flash.npu_flash_attn_varlen_func(*tokens, ends, ends, causal=causal)
        torch.testing.assert_close((padded, packed.view_as(q)), (expected.transpose(1, 2),) * 2)


def test_a_triangle_that_was_written_to_is_checked_again():
    call = attention("BSH", 1, 1, 1, 2, 2, atten_mask=triangle(), sparse_mode=2)
    call = call.to("npu", torch.float32)
    call.run()
    call.kwargs["atten_mask"].logical_not_()
    assert_refused([(call, "true means hidden", 3)])


def test_bad_arguments_are_refused_with_the_cause():
    x, flat, mask = torch.ones(2, 4, 3, 8), torch.ones(6, 4, 8), torch.zeros(3, 3, dtype=torch.bool)

    def dense(key=x, value=None, heads=4, layout="BNSD", **options):
        value = key if value is None else value
        return case("fusion_attention", x, key, value, heads, layout, **options)

    def packed(queries=(3, 6), keys=(3, 6), **options):
        options |= {"actual_seq_qlen": queries, "actual_seq_kvlen": keys}
        return case("fusion_attention", flat, flat, flat, 4, "TND", **options)

    refusals = [
        (dense(layout="NBSD"), "input_layout must be one of", 3),
        (dense(layout="BSH"), "must have 3 dimensions", 1),
        (dense(heads=3), "does not have 3 heads", 1),
        (dense(x[:, :3]), "a multiple of the key's 3", 1),
        (dense(x[..., :4]), "the query's size, 8", 1),
        (dense(x[:1]), "the query's batch size", 1),
        (dense(value=x[:, :, :2]), "the value must have", 1),
        (dense(x.double()), "key must be torch.float32", 2),
        (dense(padding_mask=mask), "padding_mask", 7),
        (dense(prefix=[1, 1]), "prefix", 7),
        (dense(dropout_mask=mask), "dropout_mask", 7),
        (dense(seed=1), "seed", 7),
        (dense(sparse_mode=7), "sparse_mode 7", 7),
        (dense(sparse_mode=9), "sparse_mode must be", 3),
        (dense(keep_prob=0.0), "keep_prob", 3),
        (dense(inner_precise=5), "inner_precise", 3),
        (dense(softmax_layout="TND"), "softmax_layout", 3),
        (dense(sink=torch.ones(2)), "sink must have shape [4]", 1),
        (dense(pse=torch.ones(2, 4, 2, 3)), "pse must broadcast", 1),
        (dense(atten_mask=mask.float()), "torch.bool or torch.uint8", 2),
        (dense(atten_mask=mask[:2]), "atten_mask must have shape [3, 3]", 1),
        (dense(atten_mask=mask.expand(3, 1, 3, 3)), "atten_mask must broadcast", 1),
        (dense(atten_mask=mask, sparse_mode=3), "[2048, 2048]", 1),
        (dense(actual_seq_qlen=[3, 6]), "need TND", 1),
        (packed(keys=None), "have 2 and 0 items", 1),
        (packed(queries=(4, 2)), "actual_seq_qlen must hold cumulative ends", 3),
        (packed(keys=(3, 7)), "within the 6 tokens", 3),
        (packed(atten_mask=mask[:2]), "too small for a sequence of 3", 1),
        (packed(pse=x), "pse with packed sequences", 7),
    ]
    assert_refused((call.map(torch.Tensor.npu), *rest) for call, *rest in refusals)
