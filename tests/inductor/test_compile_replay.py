"""`mode="reduce-overhead"`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from npu.memory.allocations import collect_garbage
from torch import nn
from torch.testing import assert_close

from inductor.compiling import fresh_compiler, start  # noqa: F401
from torch_npu.testing import run_ranks

pytestmark = [pytest.mark.both_drivers, pytest.mark.filterwarnings("error:.*cannot be captured")]


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed, in order."""
    graphs, replay = [], torch.npu.NPUGraph.replay
    monkeypatch.setattr(
        torch.npu.NPUGraph, "replay", lambda self: graphs.append(self) or replay(self)
    )
    return graphs


def reduced(function, **arguments):
    return torch.compile(function, mode="reduce-overhead", fullgraph=True, **arguments)


def small_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to("npu")


def test_inference_keeps_earlier_outputs_and_follows_the_parameters(replays):
    model = small_model()
    compiled, found, expected = reduced(model), [], []
    with torch.no_grad():
        for step in range(8):
            x = torch.randn(4, 8, device="npu")
            found.append(compiled(x))
            expected.append(model(x))
            model[0].weight.mul_(0.9)
            if step == 3:
                model[2].weight = nn.Parameter(torch.randn(8, 8, device="npu"))
    assert_close(found, expected)
    assert len(replays) == 6 and len(set(replays)) == 2


@pytest.mark.parametrize("batches", [1, 3])
def test_training_with_several_forwards_before_backward(replays, batches):
    model = small_model()
    reference, compiled = copy.deepcopy(model), reduced(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    outputs = {compiled: [], reference: []}
    for _ in range(5):
        replays.clear()
        inputs = [torch.randn(4, 8, device="npu") for _ in range(batches)]
        for (module, kept), optimizer in zip(outputs.items(), optimizers, strict=True):
            optimizer.zero_grad()
            kept += [module(x) for x in inputs]
            for output in kept[-batches:]:
                output.square().mean().backward()
            optimizer.step()
    assert_close(*outputs.values())
    assert_close(model.state_dict(), reference.state_dict())
    assert len(replays) == len(set(replays)) == 2 * batches


def test_inputs_are_mutated_once_and_random_numbers_are_new(replays):
    def step(count):
        count.add_(1)
        return F.dropout(torch.ones_like(count), 0.5)

    def run(compiled):
        count = torch.zeros(64, device="npu")
        torch.npu.manual_seed(1)
        masks = [compiled(count) for _ in range(4)]
        assert count.tolist() == [4] * 64
        return masks

    masks = run(torch.compile(step, options={"triton.cudagraphs": True}))
    assert len(replays) == 3 and len({tuple(each.tolist()) for each in masks}) == 4
    assert_close(masks, run(torch.compile(step)))


def test_each_shape_and_stream_has_its_capture(replays):
    def function(x, y):
        product = x @ y
        return product, product[1:], x.t()

    compiled, side = reduced(function, dynamic=True), torch.npu.Stream()
    for rows, stream in [(3, None), (5, None), (5, side)] * 3:
        with torch.npu.stream(stream):
            x, y = torch.randn(rows, 4, device="npu"), torch.randn(6, device="npu").expand(4, 6)
            found = compiled(x, y)
            assert_close(found, function(x, y))
        assert (
            found[1].data_ptr() == found[0][1:].data_ptr() and found[2].data_ptr() == x.data_ptr()
        )
    assert len(replays) == 6 and len(set(replays)) == 3


def test_the_callers_capture_takes_the_kernels():
    model, x = small_model(), torch.randn(4, 8, device="npu")
    compiled, graph = reduced(model), torch.npu.NPUGraph()
    with torch.no_grad():
        compiled(x)
        with torch.npu.graph(graph):
            found = compiled(x)
        x.normal_()
        graph.replay()
        assert_close(found, model(x))


def test_what_cannot_be_captured_warns_once_and_runs(replays):
    @torch.library.custom_op("compile_test::reads_back", mutates_args=())
    def reads_back(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    reads_back.register_fake(torch.empty_like)
    cases = {"the capture failed": lambda x: reads_back(x), "cpu and npu:0": lambda x: x.cpu()}
    for reason, function in cases.items():
        compiled = reduced(function)
        with pytest.warns(UserWarning, match=f"cannot be captured.*{reason}") as caught:
            for x in [torch.randn(4, device="npu") for _ in range(4)]:
                assert_close(compiled(x), function(x))
        assert sum("cannot be captured" in str(each.message) for each in caught) == 1
    assert not replays
    options = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}
    with pytest.raises(RuntimeError, match="cudagraph_or_error is set"):
        torch.compile(lambda x: x.cpu(), options=options)(x)


def test_a_gradient_that_backward_leaves_in_a_copied_activation(replays):
    def function(x, w, y):
        return (x @ w + y).sin()

    compiled = reduced(function)
    for _ in range(4):
        inputs = [torch.randn(8, 8, device="npu", requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            found = compiled(*inputs)
        grad = torch.randn_like(found)
        grads = [torch.autograd.grad(each, inputs, grad) for each in (found, function(*inputs))]
        assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert len(replays) == 6


def test_captures_go_with_their_model():
    def memory_after_training():
        model = small_model()
        compiled = reduced(model)
        for _ in range(4):
            compiled(torch.randn(4, 8, device="npu")).square().mean().backward()
        del model, compiled
        collect_garbage()
        return torch.npu.memory_allocated()

    memory_after_training()  # The compiler may keep what it has traced.
    assert memory_after_training() == memory_after_training()


@pytest.mark.long
def test_a_restarted_device_captures_again():
    def job(rank):
        start()
        compiled = reduced(lambda x: x @ x)
        for _ in range(2):
            for value in (1, 2, 3):
                x = torch.full((4, 4), float(value), device="npu")
                assert compiled(x).sum().item() == 64 * value**2
            torch.npu.stop_device(0)
            torch.npu.restart_device(0, rebuild_all_resources=True)

    run_ranks(job, 1, init=False)
