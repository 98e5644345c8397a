"""Layers for which PyTorch picks another route on a device than on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 24, 24)),
    "transposed conv": (lambda: nn.ConvTranspose1d(4, 2, 3, stride=2), (2, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(4), (8, 4)),
    "lstm": (lambda: nn.LSTM(4, 5, num_layers=2, bidirectional=True), (3, 2, 4)),
    "lstm without bias": (lambda: nn.LSTMCell(4, 5, bias=False), (2, 4)),
    "gru": (lambda: nn.GRU(4, 5, num_layers=2), (3, 2, 4)),
    "gru without bias": (lambda: nn.GRUCell(4, 5, bias=False), (2, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
}


def assert_same(ours, theirs):
    assert all(each.is_npu for each in tree_leaves(ours))
    torch.testing.assert_close(ours, theirs, check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("create", "size"), LAYERS.values(), ids=LAYERS)
def test_a_layer_follows_the_cpu(create, size):
    def run(layer, batch):
        outputs = tree_leaves(layer(batch))
        sum(each.sin().sum() for each in outputs).backward()
        with torch.inference_mode():
            outputs += tree_leaves(layer.eval()(batch))
        return outputs, [each.grad for each in layer.parameters()], list(layer.buffers())

    torch.manual_seed(0)
    layer, batch = create(), torch.randn(size)
    assert_same(run(copy.deepcopy(layer).npu(), batch.npu()), run(layer, batch))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_an_optimizer_follows_the_cpu(kind):
    def train(device):
        weight = torch.linspace(1, 2, 5, device=device, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1, **{kind: True})
        for _ in range(3):
            weight.square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 1)
            optimizer.step()
        return weight

    assert_same(train("npu"), train("cpu"))


def test_attention_takes_the_fused_kernel():
    query = torch.randn(1, 2, 6, 8)
    ours, theirs = (
        F.scaled_dot_product_attention(each, each, each, is_causal=True)
        for each in (query.npu().requires_grad_(), query)
    )
    assert "FlashAttention" in ours.grad_fn.name()
    assert_same(ours, theirs)


def test_an_encoder_evaluates_padded_batches():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    batch, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    expected = encoder(batch, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = encoder.npu()(batch.npu(), src_key_padding_mask=padding.npu())
    assert_same(actual[~padding], expected[~padding])
