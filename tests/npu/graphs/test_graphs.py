"""Capture and replay in one process. Those with collectives are in multiproc/npu."""

import contextlib
import copy
import ctypes
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ops.fused.cases import small_cases
from programs import CHECKOUT, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu
from npu.memory.allocations import MIB, allocate

pytestmark = pytest.mark.both_drivers


def captured(work, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = work()
    return graph, result


def numbers(*values):
    return torch.tensor(values, dtype=torch.float32).to("npu")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_capture_changes_no_data_and_a_replay_reads_the_recorded_addresses():
    source, total = numbers(1, 2, 3, 4), numbers(0, 0, 0, 0)

    def work():
        assert torch.npu.is_current_stream_capturing()
        assert torch.accelerator.current_stream().is_capturing()
        total[1:].add_(1)
        total.add_(source)  # Overlaps what has been written before.
        total[::2].mul_(2)
        return total * 10

    graph, result = captured(work)
    assert not torch.npu.is_current_stream_capturing()
    assert total.tolist() == [0, 0, 0, 0]
    address = result.data_ptr()
    graph.replay()
    assert result.tolist() == [20, 30, 80, 50]
    for value in range(3):  # The host driver copies results at first, and then places them.
        source.fill_(value)
        total.zero_()
        graph.replay()
        assert result.tolist() == [20 * value, 10 * value + 10, 20 * value + 20, 10 * value + 10]
    assert result.data_ptr() == address


def test_numbers_on_the_host_are_read_at_the_capture():
    source, factor = numbers(1, 2), torch.tensor(3.0)
    graph, result = captured(lambda: source * factor)
    factor.fill_(5)
    graph.replay()
    assert result.tolist() == [3, 6]


def test_a_training_step_replays_as_it_runs_eagerly():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(16, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.GELU(), nn.Linear(8, 16)
    ).to("npu")
    batches = torch.randint(16, (5, 12)).to("npu")
    tokens, outcomes = batches[0].clone(), []
    for is_graphed in False, True:
        trained = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(trained.parameters(), 0.1, capturable=True)

        def step(trained=trained, optimizer=optimizer):
            optimizer.zero_grad()
            loss = F.cross_entropy(trained(tokens), tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            return loss

        torch.npu.manual_seed(1)
        tokens.copy_(batches[0])
        first = step()  # Creates the optimizer's state. Its nodes stay, with the default stream.
        losses = [first.item()]
        graph, loss = captured(step) if is_graphed else (None, None)
        for batch in batches[1:]:
            tokens.copy_(batch)
            graph.replay() if is_graphed else (loss := step())
            losses.append(loss.item())
        outcomes.append((losses, trained.state_dict(), torch.npu.get_rng_state()))
    assert_same(*outcomes)


def test_an_optimizer_that_counts_on_the_host_is_refused():
    weight = nn.Parameter(numbers(1))
    weight.grad = numbers(1)
    optimizer = torch.optim.Adam([weight])
    with pytest.raises(RuntimeError, match=r"Adam .* capturable=True"):
        captured(optimizer.step)
    with pytest.raises(RuntimeError, match=r"Adagrad .* lr_decay=0"):
        captured(torch.optim.Adagrad([weight], lr_decay=0.1).step)
    optimizer.step()
    assert weight.item() < 1


def test_a_graphed_callable_accumulates_gradients_through_a_view():
    weight = nn.Parameter(numbers(1, 2, 3, 4))
    sample = torch.ones(2, 2, device="npu", requires_grad=True)
    double = torch.npu.make_graphed_callables(lambda x: x * 2, (sample,))
    for scale in 1, 10:
        (double(weight.view(2, 2)) * scale).sum().backward()
    assert weight.grad.tolist() == [22] * 4


@pytest.mark.host_only
def test_batch_norm_statistics_move_only_at_a_replay():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).to("npu")
    twin, images = copy.deepcopy(model), torch.randn(4, 2, 32, 32, device="npu")
    graph, result = captured(lambda: model(images))
    for _ in range(3):
        assert_same(model.state_dict(), twin.state_dict())
        graph.replay()
        assert_same(result, twin(images))


def test_replays_draw_what_eager_calls_would():
    own = torch.Generator("npu")

    def draw():
        plain = torch.rand(8, device="npu")
        given = torch.randn(8, device="npu", generator=own)
        return plain, given, F.dropout(plain + given, 0.5)

    def seed():
        torch.npu.manual_seed(3)
        own.manual_seed(4)

    states = torch.npu.get_rng_state(), own.get_state()
    graph, results = captured(draw)
    assert_same((torch.npu.get_rng_state(), own.get_state()), states)
    seed()
    expected = [draw() for _ in range(4)]
    assert not torch.equal(expected[0][0], expected[1][0])
    seed()
    for turn, each in enumerate(expected):
        if turn == 2:
            assert_same(draw(), each)
        else:
            graph.replay()
            assert_same(results, each)


def test_recomputation_in_a_graph_gets_the_mask_of_its_forward_pass():
    source = torch.ones(64, device="npu", requires_grad=True)

    def work():
        output = checkpoint(lambda x: F.dropout(x, 0.5) * x, source, use_reentrant=False)
        return output.detach(), torch.autograd.grad(output.sum(), source)[0]

    graph, (output, gradient) = captured(work)
    seen = set()
    for _ in range(3):
        graph.replay()
        assert_same(gradient, 2 * output)
        seen.add(tuple(output.tolist()))
    assert len(seen) == 3


REFUSED = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "bool": lambda x: bool(x.sum() > 0),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "upload": lambda x: x.copy_(torch.ones(2), non_blocking=True),
    "other_device": lambda x: x.to("npu:1"),
    "device": lambda x: torch.npu.synchronize(),
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
    "stream_query": lambda x: torch.npu.current_stream().query(),
    "event": lambda x: torch.npu.current_stream().record_event().synchronize(),
    "event_query": lambda x: torch.npu.current_stream().record_event().query(),
    "seed": lambda x: torch.npu.manual_seed(0),
    "old_state": lambda x: torch.npu.set_rng_state(torch.zeros(16, dtype=torch.uint8)),
    "resize": lambda x: x.resize_(1000),
    "nested": lambda x: captured(lambda: x + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_captured_raises_and_leaves_no_trace(name):
    data, graph, state = numbers(1, 2), torch.npu.NPUGraph(), torch.npu.get_rng_state()
    with pytest.raises(RuntimeError, match=r"(?s)being captured.*ERR03009"), torch.npu.graph(graph):
        data.add_(torch.rand_like(data))
        REFUSED[name](data)
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert data.tolist() == [1, 2]
    assert_same(torch.npu.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="needs a successful capture"):
        graph.replay()
    with torch.npu.graph(graph):
        data.add_(1)
    graph.replay()
    assert data.tolist() == [2, 3]


def test_a_refusal_that_is_caught_still_costs_the_graph():
    data = numbers(1)
    with pytest.raises(RuntimeError, match="invalidated"), torch.npu.graph(torch.npu.NPUGraph()):
        data.add_(1)
        with contextlib.suppress(RuntimeError):
            data.item()
    assert data.item() == 1


@pytest.mark.cann_only
def test_a_kernel_launched_from_cpp_goes_into_the_capture():
    class Stream(ctypes.Structure):  # c10::Stream
        _fields_ = (("type", ctypes.c_int8), ("index", ctypes.c_int8), ("id", ctypes.c_int64))

    library = ctypes.PyDLL(Path(torch_npu._C.__file__).parent / "lib/libtorch_npu.so")
    acl_stream = library["_ZN9torch_npu10acl_streamEN3c106StreamE"]
    acl_stream.restype = ctypes.c_void_p
    stream, x = torch.npu.Stream(), numbers(1)
    given = Stream(stream.device_type, stream.device_index, stream.stream_id)
    with torch.npu.graph(torch.npu.NPUGraph(), stream=stream):
        x.add_(1)
        recording = stream.npu_stream
        assert acl_stream(given) == recording
    assert acl_stream(given) == stream.npu_stream != recording


@pytest.mark.cann_only
def test_what_needs_the_host_on_a_card_is_refused():
    data = torch.rand(1, 2, 16, 16, device="npu", dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="Falling back to the CPU for aten::lgamma"):
        captured(data.lgamma)
    with pytest.raises(RuntimeError, match="Dropout in the vendor's attention"):
        captured(lambda: F.scaled_dot_product_attention(data, data, data, dropout_p=0.5))


@pytest.mark.parametrize(("mode", "is_barred"), [("global", True), ("thread_local", False)])
def test_another_thread_works_on_during_a_capture(mode, is_barred):
    data, other, graph = numbers(1), numbers(1), torch.npu.NPUGraph()
    outcome = pytest.raises(RuntimeError, match="invalidated")
    with (
        ThreadPoolExecutor(1) as pool,
        outcome if is_barred else contextlib.nullcontext(),
        torch.npu.graph(graph, capture_error_mode=mode),
    ):
        data.add_(1)
        assert pool.submit(lambda: other.add_(1).item()).result() == 2
        assert (pool.submit(torch.npu.synchronize).exception() is not None) == is_barred
    assert (data.item(), other.item()) == (1, 2)


def test_calls_out_of_turn_and_bad_arguments_are_refused(tmp_path):
    data, graph = numbers(1), torch.npu.NPUGraph()
    for call, text in (
        (graph.capture_begin, "non-default stream"),
        (graph.capture_end, "needs a capture_begin"),
        (graph.pool, "has none"),
        (lambda: graph.capture_begin(capture_error_mode="Global"), "one of global"),
        (lambda: graph.capture_begin(pool=3), "Expected a pool"),
        (lambda: captured(data.neg, pool=(0, 2**40)), "not a memory pool"),
        (lambda: captured(data.neg, pool=torch.npu.MemPool(use_on_oom=True)), "use_on_oom"),
        (lambda: torch.npu.graph(torch.npu.NPUGraph), "Expected an NPUGraph"),
        (lambda: torch.npu.graph(graph, auto_dispatch_capture=True), "not supported"),
        (lambda: graph.update([{}]), "not supported"),
        (lambda: torch.npu.graph_task_group_begin(None), "not supported"),
        (lambda: torch.npu.graph_task_update_end(None), "not supported"),
    ):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=text):
            call()
    with torch.npu.Stream():
        graph.capture_begin()
        data.add_(1)
        with pytest.raises(RuntimeError, match="has not ended"):
            graph.replay()
        with pytest.raises(RuntimeError, match="cannot be nested"):
            torch.npu.NPUGraph().capture_begin()
        graph.capture_end()
        with pytest.raises(RuntimeError, match="already holds a capture"):
            graph.capture_begin()
    with pytest.raises(RuntimeError, match="Replaying a graph"):
        captured(graph.replay)
    with pytest.raises(RuntimeError, match="No such file"):
        graph.debug_dump(tmp_path / "missing" / "graph.dot")
    with pytest.warns(UserWarning, match="graph is empty"):
        captured(lambda: None)


def test_a_graph_that_is_dropped_in_its_capture_frees_the_stream():
    data = numbers(1)
    with torch.npu.Stream():
        graph = torch.npu.NPUGraph()
        graph.capture_begin()
        data.add_(1)
        del graph
        assert data.item() == 1


def test_side_streams_join_through_events(tmp_path):
    # Streams come from a pool, so a new one may be the one that earlier captures took by default.
    source, (origin, side, bystander) = numbers(1, 2), (torch.npu.Stream() for _ in range(3))

    def work():
        main, doubled = torch.npu.current_stream(), source * 2
        side.wait_stream(main)
        assert side.is_capturing() and not bystander.is_capturing()
        with torch.npu.stream(side):
            shifted = doubled + 100
        negated, address = -doubled, doubled.data_ptr()
        doubled.record_stream(side)
        del doubled
        assert torch.empty_like(source).data_ptr() != address
        main.wait_stream(side)
        return shifted * negated

    graph, result = captured(work, stream=origin)
    assert not side.is_capturing()
    for stream, value in (None, 1), (side, 2), (bystander, 3):
        with torch.npu.stream(stream):
            source.fill_(value)
            graph.replay()
            assert result.tolist() == [(2 * value + 100) * -2 * value] * 2
    graph.debug_dump(tmp_path / "graph.dot")
    text = (tmp_path / "graph.dot").read_text()
    assert all(edge in text for edge in ("1 -> 2;", "1 -> 3;", "2 -> 4;", "3 -> 4;")), text


def test_copies_with_pinned_memory_are_replayed():
    given, taken = torch.ones(2).pin_memory(), torch.zeros(2).pin_memory()
    data = numbers(0, 0)
    graph, _ = captured(
        lambda: taken.copy_(data.copy_(given, non_blocking=True) * 2, non_blocking=True)
    )
    assert data.tolist() == taken.tolist() == [0, 0]
    given.fill_(4)
    graph.replay()
    torch.npu.synchronize()
    assert taken.tolist() == [8, 8]


def test_an_event_of_a_capture_has_no_time():
    data, events = numbers(1), [torch.npu.Event(enable_timing=True) for _ in range(2)]
    graph, _ = captured(lambda: (events[0].record(), data.add_(1), events[1].record()))
    with pytest.raises(NotImplementedError, match="recorded in a capture"):
        events[0].elapsed_time(events[1])
    events[0].record(), graph.replay(), events[1].record(), events[1].synchronize()
    assert events[0].elapsed_time(events[1]) > 0


def test_an_external_event_is_awaited_and_reset_by_each_replay():
    data, event = numbers(0), torch.npu.ExternalEvent()
    graph, _ = captured(lambda: (event.wait(), event.reset(), data.add_(1)))
    for count in 1, 2:
        with pytest.raises(NotImplementedError, match="has not been recorded"):
            graph.replay()
        event.record()
        graph.replay()
        assert data.item() == count


def test_the_generic_graph_of_torch_accelerator():
    data, graph = numbers(1), torch.accelerator.Graph(pool=(pool := torch.npu.graph_pool_handle()))
    with torch.Stream(), graph:
        data.mul_(2)
    graph.replay(), graph.replay()
    assert data.item() == 4 and graph.pool() == pool


def test_the_generic_graph_refuses_an_optimizer_that_counts_on_the_host():
    weight, graph = numbers(1).requires_grad_(), torch.accelerator.Graph()
    weight.grad = numbers(1)
    with torch.Stream(), graph:
        weight.detach().neg()
        with pytest.raises(RuntimeError, match="capturable=True"):
            torch.optim.Adam([weight]).step()
    assert not torch._C._override_stale_capture_stream()


@pytest.mark.usefixtures("empty_device")
def test_a_pool_is_kept_apart_shared_and_given_back():
    def work():
        scratch = allocate(4 * MIB).fill_(7)
        return scratch.data_ptr(), scratch[:4].clone()

    pool = torch.npu.graph_pool_handle()
    first, (address, result) = captured(work, pool=pool)
    reserved = torch.npu.memory_reserved()
    second, (shared, _) = captured(work, pool=first.pool())
    assert second.pool() == pool and shared == address
    torch.npu.empty_cache()
    first.replay(), first.replay()
    assert torch.npu.memory_reserved() == reserved
    assert {each["segment_pool_id"] for each in torch.npu.memory_snapshot(pool)} == {pool}
    outsider = allocate(4 * MIB).fill_(1)
    assert captured(work)[1][0] != address
    first.reset()
    second.replay()
    assert outsider[:4].tolist() == [1] * 4 and result.tolist() == [7] * 4

    # The id outlives its graphs, here with tensors of the old pool still alive.
    second.reset()
    first, _ = captured(work, pool=pool)
    torch.npu.empty_cache()
    assert max(each["total_size"] for each in torch.npu.memory_snapshot(pool)) >= 4 * MIB
    del first, second, result, outsider, _
    gc.collect(0)
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


@pytest.mark.host_only
def test_an_error_in_a_replay_leaves_the_graph_usable():
    table, index = numbers(5, 6), torch.zeros(1, dtype=torch.long, device="npu")
    graph, result = captured(lambda: table.index_select(0, index))
    index.fill_(2)
    with pytest.raises(IndexError):
        graph.replay()
    index.fill_(1)
    graph.replay()
    assert result.item() == 6


@pytest.mark.host_only
def test_results_land_whatever_a_kernel_allocates():
    """A kernel may allocate differently each time, or give a result whose size has changed."""
    turns = iter([0, 0, 0, 1, 1, 0, 2])

    @torch.library.custom_op("graph_tests::moody", mutates_args=(), device_types="cpu")
    def moody(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        turn = next(turns)
        if turn == 0:
            return x + 1, x + 2
        second = x + 2
        return (x + 1)[: 3 - turn], second

    source = numbers(0, 0)
    graph, results = captured(lambda: moody(source))
    for value in range(5):
        source.fill_(value)
        graph.replay()
        assert [each.tolist() for each in results] == [[value + 1] * 2, [value + 2] * 2]
    with pytest.raises(RuntimeError, match="moody has another size"):
        graph.replay()


def test_inference_mode_and_autocast_belong_to_the_capture():
    weight, source = torch.randn(4, 4, device="npu"), torch.randn(4, 4, device="npu")
    with torch.inference_mode(), torch.autocast("npu", torch.bfloat16):
        graph, result = captured(lambda: (source @ weight).relu_())
    plain, product = captured(lambda: source @ weight)
    source.neg_()
    graph.replay()
    with torch.inference_mode(), torch.autocast("npu", torch.bfloat16):
        plain.replay()
        assert_same(result, (source @ weight).relu())
    assert_same(product, source @ weight)


@pytest.mark.usefixtures("empty_device")
def test_running_out_of_memory_in_a_capture_can_be_survived():
    data = numbers(1)
    with pytest.raises(torch.OutOfMemoryError):
        captured(lambda: (data.add_(1), allocate(1 << 50)))
    graph, _ = captured(lambda: (data.add_(1), torch.npu.empty_cache(), data.mul_(3)))
    graph.replay()
    assert data.item() == 6


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_kernel_may_size_an_empty_out_but_not_move_what_has_contents():
    source, empty, small = numbers(1, 2), numbers(), numbers(1)
    graph, _ = captured(lambda: torch.neg(source, out=empty))
    source.add_(1)
    graph.replay()
    assert empty.tolist() == [-2, -3]
    with pytest.raises(RuntimeError, match="Growing an argument"):
        captured(lambda: small[0].addr_(source, source))


@pytest.mark.host_only
def test_the_fused_operators_replay_or_are_refused():
    refused = set()
    for case in small_cases().values():
        call = case.to("npu", torch.float32)

        def work(call=call):
            output = call.run()[0]
            gradients = torch.autograd.grad(output.sum(), call.leaves(), materialize_grads=True)
            return output.detach(), gradients

        work()  # Attention checks a causal mask at its first use.
        try:
            graph, results = captured(work)
        except RuntimeError as error:
            assert "being captured" in str(error)
            refused.add(call.op)
            continue
        for leaf in call.leaves():
            leaf.detach().mul_(0.5)
        torch.npu.manual_seed(0)
        graph.replay()
        torch.npu.manual_seed(0)
        assert_same(results, work())
    assert refused == {"npu_grouped_matmul"}  # With a tensor as its group_list.


@pytest.mark.long
@pytest.mark.host_only
@pytest.mark.timeout(1800)
def test_every_operator_replays_as_it_runs_or_is_refused():
    command = [sys.executable, "-Wignore", CHECKOUT / "tests/npu/graphs/graph_sweep.py", 10]
    results = json.loads(run(command, {"PYTHONPATH": CHECKOUT / "tests"}, timeout=1500).stdout)
    assert results["failures"] == {} and results["replayed"] > 600
