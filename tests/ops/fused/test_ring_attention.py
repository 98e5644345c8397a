"""Attention over one block of keys at a time, merged by softmax's statistics, as a ring does."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_npu

pytestmark = pytest.mark.both_drivers
HEADS, LENGTHS, ENDS = 4, [3, 70, 5], [3, 73, 78]


def whole_attention(query, earlier, own):
    """Each sequence's queries see all its earlier keys, and its own up to the diagonal."""
    parts = []
    for q, *blocks in zip(*(each.split(LENGTHS) for each in (query, earlier, own)), strict=True):
        seen = torch.ones(len(q), 2 * len(q), dtype=torch.bool).tril(len(q))
        heads_first = (each.transpose(0, 1) for each in (q, *torch.cat(blocks).unbind(1)))
        out = scaled_dot_product_attention(*heads_first, seen, scale=0.5, enable_gqa=True)
        parts.append(out.transpose(0, 1))
    return torch.cat(parts)


def test_blocks_merge_into_the_whole_attention_and_its_gradients():
    query, grad = torch.randn(2, ENDS[-1], HEADS, 8)
    inputs = [each.requires_grad_() for each in (query, *torch.randn(2, ENDS[-1], 2, 2, 8))]
    expected = whole_attention(*inputs)

    query, earlier, own = (each.detach().npu() for each in inputs)
    packed = {"head_num": HEADS, "input_layout": "TND", "softmax_layout": "TND"}
    packed |= {"actual_seq_qlen": ENDS, "actual_seq_kvlen": ENDS}
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu_(1).npu()
    blocks = (earlier, packed), (own, packed | {"atten_mask": triangle, "sparse_mode": 3})
    results = [
        torch_npu.npu_fusion_attention(query, *block.unbind(1), scale=0.5, **options)[:3]
        for block, options in blocks
    ]
    outs, tops, totals = map(torch.stack, zip(*results, strict=True))
    logsumexps = tops + totals.log()
    out = (outs * logsumexps[..., :1].softmax(0)).sum(0)
    torch.testing.assert_close(out.cpu(), expected)

    # With the logarithm of the whole sum for a maximum, the weights of all blocks add up to one.
    whole = logsumexps.logsumexp(0)
    merged = {"softmax_max": whole, "softmax_sum": torch.ones_like(whole), "attention_in": out}
    first, second = (
        torch_npu.npu_fusion_attention_grad(
            query, *block.unbind(1), grad.npu(), scale_value=0.5, **merged, **options
        )
        for block, options in blocks
    )
    found = first[0] + second[0], torch.stack(first[1:3], 1), torch.stack(second[1:3], 1)
    torch.testing.assert_close(
        [each.cpu() for each in found], list(torch.autograd.grad(expected, inputs, grad))
    )
