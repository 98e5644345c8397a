"""make_graphed_callables, beside the same modules run eagerly."""

import copy

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.both_drivers


def batch(*sizes, requires_grad=False):
    return torch.randn(*sizes).to("npu").requires_grad_(requires_grad)


def test_chained_modules_train_and_accumulate_as_eager_ones():
    torch.manual_seed(0)
    eager = nn.Sequential(
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.GELU()),
        nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2)),
    ).to("npu")
    graphed = copy.deepcopy(eager)
    samples = (batch(3, 4),), (batch(3, 8, requires_grad=True),)
    assert torch.npu.make_graphed_callables(tuple(graphed), samples) == tuple(graphed)
    calls, batches, outcomes = [], batch(6, 3, 4), []
    graphed[0][0].register_forward_hook(lambda *_: calls.append(1))
    for model in eager, graphed:
        torch.npu.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number, each in enumerate(batches):
            model(each).square().sum().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        assert not calls
        outcomes.append((model.state_dict(), model.eval()(batch(5, 4).fill_(1))))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_function_with_nested_arguments_and_mixed_results():
    def function(pair, unused):
        return {"product": pair[0] * pair[1], "sign": pair[0] > 0, "nothing": None}

    def arguments():
        return [batch(3, requires_grad=True), batch(3)], batch(1, requires_grad=True)

    with pytest.raises(RuntimeError, match="not have been used"):
        torch.npu.make_graphed_callables(function, arguments())
    graphed = torch.npu.make_graphed_callables(function, arguments(), allow_unused_input=True)
    pair, unused = arguments()
    results = graphed(pair, unused)
    torch.testing.assert_close(results, function(pair, unused))
    results["product"].sum().backward()
    assert torch.equal(pair[0].grad, pair[1]) and unused.grad is None


def test_what_would_give_wrong_numbers_is_refused():
    graphed = torch.npu.make_graphed_callables(nn.Linear(4, 2).to("npu"), (batch(3, 4),))
    for arguments, text in (
        ((batch(1, 4),), r"size \[3, 4\] on npu:0, but got .* \[1, 4\]"),
        ((batch(3, 4).half(),), "float16"),
        ((batch(3, 4, requires_grad=True),), "requires grad"),
        ((batch(3, 4), batch(3, 4)), "like its samples"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            graphed(*arguments)
    earlier, _ = graphed(batch(3, 4)).sum(), graphed(batch(3, 4))
    with pytest.raises(RuntimeError, match="latest call only"):
        earlier.backward()

    hooked = nn.ReLU()
    hooked.register_forward_hook(print)
    for arguments, text in (
        ((torch.neg, batch(2)), "must be a tuple"),
        ((torch.add, (batch(2), 1)), "only NPU tensors"),
        (((torch.neg, torch.abs), ((batch(2),),)), "as many tuples"),
        ((hooked, (batch(2),)), "no hooks"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            torch.npu.make_graphed_callables(*arguments)
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="cache_enabled=False"):
        torch.npu.make_graphed_callables(torch.neg, (batch(2),))
