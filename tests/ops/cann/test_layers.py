"""Where the vendor's kernels for layers keep other things than ATen's do."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from npu.memory.allocations import in_fresh_process
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = [pytest.mark.cann_only, pytest.mark.usefixtures("on_the_card")]


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True)


def dropout(x):
    return F.dropout(x, 0.25)


def result_and_gradient(layer, x):
    torch.manual_seed(1)
    out = layer(x)
    return out, *torch.autograd.grad(out.square().sum(), x)


@pytest.mark.parametrize("layer", [attend, dropout])
def test_the_numbers_are_the_same_whoever_watches(layer):
    x = torch.randn(2, 5, 2, 8).npu().transpose(1, 2).requires_grad_()
    expected = result_and_gradient(layer, x)
    with FlopCounterMode(display=False):
        assert_close(result_and_gradient(layer, x), expected)
    assert_close(
        result_and_gradient(lambda x: checkpoint(layer, x, use_reentrant=False), x), expected
    )
    with torch.autograd.graph.save_on_cpu():
        assert_close(result_and_gradient(layer, x), expected)
    for mode in torch.no_grad(), torch.inference_mode():
        torch.manual_seed(1)
        with mode:
            assert_close(layer(x), expected[0])


def test_dropout_keeps_a_bit_for_each_element():
    x = torch.ones(2**16, device="npu", requires_grad=True)
    before = torch.npu.memory_allocated()
    out = dropout(x)
    assert torch.npu.memory_allocated() - before - out.nbytes < x.numel() // 4


@pytest.mark.parametrize("layer", [attend, dropout])
def test_a_checkpoint_may_be_watched_in_one_direction(layer):
    x = torch.randn(2, 2, 5, 8).npu().requires_grad_()
    expected = result_and_gradient(layer, x)

    def watched(x):
        with FlopCounterMode(display=False):
            return checkpoint(layer, x, use_reentrant=False)

    assert_close(result_and_gradient(watched, x), expected)


def test_attention_trains_after_a_first_call_in_inference_mode():
    def body():
        x = torch.randn(1, 2, 4, 8).npu()
        with torch.inference_mode():
            attend(x)
        attend(x.requires_grad_()).sum().backward()

    in_fresh_process(body)


def test_attentions_gradient_is_the_same_when_it_is_watched():
    x, seen = torch.randn(1, 2, 4, 8).npu().requires_grad_(), torch.ones(4, 4).tril(-1).bool().npu()
    out = F.scaled_dot_product_attention(x, x, x, seen, dropout_p=0.25)
    expected = torch.autograd.grad(out, x, x, retain_graph=True)
    with FlopCounterMode(display=False):
        assert_close(torch.autograd.grad(out, x, x), expected)


def test_dropout_has_every_kind_of_derivative():
    x = torch.ones(64, device="npu", requires_grad=True)
    factors = dropout(x)
    (grad,) = torch.autograd.grad(factors.square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(grad.sum(), x, retain_graph=True)[0], 2 * factors**2)
    rows = torch.eye(64, device="npu")
    assert_close(torch.autograd.grad(factors, x, rows, is_grads_batched=True)[0], factors.diag())
    assert_close(*torch.func.jvp(dropout, (x.detach(),), (x.detach(),)))


@pytest.mark.parametrize("mode", [nullcontext(), FlopCounterMode(display=False)])
def test_attention_refuses_a_second_derivative(mode):
    x = torch.randn(1, 2, 4, 8, device="npu", requires_grad=True)
    with mode, pytest.raises(RuntimeError, match="derivative"):
        (grad,) = torch.autograd.grad(attend(x).sum(), x, create_graph=True)
        torch.autograd.grad(grad.sum() + x.sum(), x)


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend950PR"])
def test_batch_norm_saves_what_pytorch_defines_on_each_chip(chip):
    def body():
        x, grad, outcomes = torch.randn(4, 3, 5) * 3, torch.randn(4, 3, 5), []
        for device in "npu", "cpu":
            leaf = x.to(device, copy=True).requires_grad_()
            out, *saved = torch.native_batch_norm(leaf, None, None, None, None, True, 0.1, 1e-5)
            outcomes.append((out, saved, torch.autograd.grad(out, leaf, grad.to(device))))
        assert_close(*outcomes, check_device=False)

    in_fresh_process(body, CANN_DOUBLE_SOC=chip, TORCH_NPU_FALLBACK_CPU_DISABLE=1)


def test_convolutions_use_hf32_unless_forbidden(monkeypatch):
    x, one = torch.tensor([[[1 + 2**-16]]], device="npu"), torch.ones(1, 1, 1, device="npu")
    assert F.conv1d(x, one).item() == 1
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)
    assert F.conv1d(x, one).item() == 1 + 2**-16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_compiled_network_gets_the_layouts_that_it_expects(layout, monkeypatch):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.LogSigmoid())
    x = torch.randn(2, 4, 10, 10).to(memory_format=layout).requires_grad_()
    found = result_and_gradient(torch.compile(copy.deepcopy(model).npu()), x.npu())
    assert_close(found, result_and_gradient(model, x), check_device=False, rtol=1e-4, atol=1e-4)


def test_rotary_embedding_by_complex_numbers():
    def turn(x):
        angles = torch.arange(4.0, device=x.device)
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x) * turns) + 1

    x = torch.randn(3, 4, 2, requires_grad=True)
    found = result_and_gradient(turn, x.npu())
    assert_close(found, result_and_gradient(turn, x), check_device=False)


def test_a_result_whose_size_depends_on_data_keeps_only_its_own_memory():
    mask = torch.arange(100_000, device="npu") % 25_000 == 0
    for found in mask.nonzero(), mask.long().masked_select(mask), mask.unique():
        assert found.untyped_storage().nbytes() <= 32


def test_a_graph_refuses_a_size_that_depends_on_data():
    def body():
        x = torch.ones(3).npu()
        with pytest.raises(RuntimeError, match="captur"), torch.npu.graph(torch.npu.NPUGraph()):
            x.nonzero()
        assert x.nonzero().tolist() == [[0], [1], [2]]

    in_fresh_process(body)


def test_each_replay_of_a_graph_draws_as_eager_mode_would():
    def draw(x):
        return [dropout(x), x.multinomial(9), (x / 2).bernoulli(), torch.randint_like(x, 9)]

    def body():
        x = torch.ones(64).npu()
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            replayed = draw(x)
        for seed in 1, 2:
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert_close(replayed, draw(x))

    in_fresh_process(body)
