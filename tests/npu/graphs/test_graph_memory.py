"""A graph and the memory that is not its own: freed, unsafe, or in use outside the capture."""

import pytest
import torch
import torch.distributed as dist
from multiproc.harness import run_ranks

from npu.graphs.test_graphs import captured, numbers
from torch_npu.npu import _recovery

pytestmark = pytest.mark.both_drivers

USES = {
    "read": lambda tensor: tensor[1:] * 2,
    "updated": lambda tensor: tensor.add_(1),
    "copied": lambda tensor: tensor.clone(),
    "filled": lambda tensor: tensor.uniform_(),
    "in a list": lambda tensor: torch._foreach_add([tensor], 1),
    "uploaded": lambda tensor: tensor.copy_(torch.ones(3).pin_memory(), non_blocking=True),
}


@pytest.mark.parametrize("use", USES)
def test_a_replay_refuses_a_tensor_that_has_been_freed(use):
    held = [numbers(1, 2, 3)]
    graph = captured(lambda: USES[use](held[0]))[0]
    graph.replay()
    held.clear()
    others = [numbers(7, 7, 7) for _ in range(8)]  # One takes its place.
    with pytest.raises(RuntimeError, match=r"Float tensor of size \[.\] .* has been freed"):
        graph.replay()
    assert torch.stack(others).tolist() == [[7] * 3] * 8


def test_a_replay_refuses_a_tensor_that_has_other_memory():
    for move in (
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.resize_(1000),
        lambda tensor: setattr(tensor, "data", numbers(3)),
    ):
        weight = numbers(1)
        graph, _ = captured(weight.neg)
        move(weight)
        with pytest.raises(RuntimeError, match="given other memory"):
            graph.replay()


def test_a_state_that_the_capture_replaces_is_refused_and_a_view_keeps_an_input():
    state = [numbers(1)]
    graph, _ = captured(lambda: state.append(state.pop() + 1))
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()

    whole = numbers(1, 2)
    graph, result = captured(whole.neg)
    part = whole[1:]
    del whole
    part.fill_(5)
    graph.replay()
    assert result.tolist() == [-1, -5]


def test_a_replay_refuses_a_freed_tensor_of_a_collective():
    def body(me):
        held = [numbers(1)]
        graph, _ = captured(lambda: dist.all_reduce(held[0]))
        graph.replay()
        assert held.pop().item() == 2
        with pytest.raises(RuntimeError, match="has been freed"):
            graph.replay()

    run_ranks(body, 2)


@pytest.mark.host_only
def test_work_outside_a_capture_cannot_use_what_the_capture_will_restore():
    data, outside = numbers(1, 2), torch.npu.default_stream()

    def work():
        data[:1].add_(10)
        with torch.npu.stream(outside):
            for use in (data.sum, data.cpu, data.zero_):
                with pytest.raises(RuntimeError, match="outside a capture cannot use"):
                    use()
            data[1:].mul_(2)

    graph, _ = captured(work)
    assert data.tolist() == [1, 4]
    graph.replay()
    assert data.tolist() == [11, 4]


def test_a_replay_checks_and_clears_the_marks_of_unsafe_tensors():
    def body(me):
        source, buffer, late = numbers(1, 2), numbers(0, 0), numbers(0)
        graph, result = captured(lambda: buffer.copy_(source) * 2)
        _recovery.mark_all_npu_tensor_unsafe(0)
        with pytest.raises(RuntimeError, match="unsafe data in an input of a graph's replay"):
            graph.replay()
        later_graph, _ = captured(late.zero_)
        assert not any(map(_recovery.check_npu_tensor_is_safe, (buffer, result, late)))
        source.fill_(3)
        graph.replay(), later_graph.replay()
        return buffer.tolist(), result.tolist(), late.tolist()

    assert run_ranks(body, 1, init=False) == [([3, 3], [6, 6], [0])]
