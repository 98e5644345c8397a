"""Programs of one process, each with a call that orders it. Without that call it has a race."""

import gc
import io
import random

import pytest
import torch
from multiproc.harness import run_ranks

import torch_npu

pytestmark = pytest.mark.both_drivers

RACES = {}


def race(problem, remedy):
    def register(program):
        RACES[program.__name__] = program, problem, remedy
        return program

    return register


two_streams = race("used on two streams", "wait_stream(")
reuse = race("memory can be reused", "record_stream(")
pinned = race("pinned memory is used", "synchronize(")


def settled(*sizes):
    tensor = torch.rand(*sizes or (64,)).npu()
    torch.npu.synchronize()
    return tensor


def main():
    return torch.npu.default_stream()


@two_streams
def read_after_write(side, ordered):
    data = settled().add_(1)
    ordered and side.wait_stream(main())
    with side:
        data.sum()


@two_streams
def write_after_read(side, ordered):
    data = settled()
    with side:
        data.sum()
    ordered and main().wait_stream(side)
    data.zero_()


@two_streams
def write_after_write(side, ordered):
    data = settled()
    with side:
        data.fill_(1)
    ordered and side.synchronize()
    data.fill_(2)


@two_streams
def result_of_another_stream(side, ordered):
    data = settled()
    with side:
        result = data * 2
    ordered and main().wait_event(side.record_event())
    result.neg()


@two_streams
def event_recorded_too_early(side, ordered):
    data = settled()
    event = main().record_event()
    data.add_(1)
    ordered and event.record()
    side.wait_event(event)
    with side:
        data.sum()


@two_streams
def wait_in_the_wrong_direction(side, ordered):
    data = settled().add_(1)
    side.wait_stream(main()) if ordered else main().wait_stream(side)
    with side:
        data.sum()


@two_streams
def broken_chain_of_three(side, ordered):
    data, middle = settled().add_(1), torch.npu.Stream()
    ordered and middle.wait_stream(main())
    side.wait_stream(middle)
    with side:
        data.sum()


@two_streams
def one_of_two_readers_awaited(side, ordered):
    data, other = settled(), torch.npu.Stream()
    for stream in (other, side):
        with stream:
            data.sum()
    main().wait_stream(side)
    ordered and main().wait_stream(other)
    data.zero_()


@two_streams
def slices_that_share_an_element(side, ordered):
    data = settled()
    data[:32].fill_(1)
    with side:
        data[32 if ordered else 31 :].fill_(2)


@two_streams
def columns_that_meet(side, ordered):
    data = settled(8, 8)
    data[:, :4].mul_(2)
    with side:
        data[:, 4 if ordered else 3 :].mul_(2)


@two_streams
def interleaved_elements(side, ordered):
    data = settled(4_000_000)
    data[::2].zero_()
    with side:
        data[1 if ordered else 2 :: 2].zero_()


@two_streams
def view_of_another_dtype(side, ordered):
    data = settled()
    data[0].fill_(1)
    with side:
        data.view(torch.uint8)[4 if ordered else 3].clone()


@two_streams
def out_argument(side, ordered):
    data, out = settled(), settled()
    with side:
        torch.add(data, 1, out=out)
    ordered and torch.npu.synchronize()
    out.sum()


@two_streams
def member_of_a_list(side, ordered):
    tensors = [settled() for _ in range(3)]
    torch._foreach_mul_(tensors, 2)
    ordered and side.wait_stream(main())
    with side:
        tensors[2].sum()


@two_streams
def copy_on_the_device(side, ordered):
    data, other = settled(), settled()
    with side:
        other.copy_(data)
    ordered and side.record_event().synchronize()
    data.zero_()


@two_streams
def copy_to_another_device(side, ordered):
    data = settled()
    with side:
        data.add_(1)
    ordered and main().wait_stream(side)
    data.to("npu:1")


@two_streams
def item_waits_for_its_own_stream_alone(side, ordered):
    data, number = settled(), settled(1)
    with side:
        data.add_(1)
        ordered and number.item()
    number.item()
    data.sum()


@two_streams
def blocking_download(side, ordered):
    data = settled()
    with side:
        data.add_(1)
        while ordered and not side.query():
            pass
    data.cpu()


@two_streams
def prefetched_batch(side, ordered):
    batch = torch.rand(64).pin_memory()
    with side:
        data = batch.to("npu", non_blocking=True)
    event = side.record_event()
    while ordered and not event.query():
        pass
    data.sum()


@two_streams
def batch_norm_statistics(side, ordered):
    data, norm = settled(4, 8), torch.nn.BatchNorm1d(8).npu().train(not ordered)
    norm(data)
    with side:
        norm.running_mean.sum()


@two_streams
def gradient_beside_a_fused_step(side, ordered):
    weight = settled().requires_grad_()
    weight.grad = settled()
    with side:
        (weight.grad if ordered else weight.detach()).sum()
    torch.optim.SGD([weight], fused=True).step()


@two_streams
def fused_operator_orders_nothing(side, ordered):
    rows, weights = settled(4, 16), settled(2, 16, 16)
    ends = torch.tensor([1, 4]).npu()
    data = settled().add_(1)
    torch_npu.npu_grouped_matmul([rows], [weights], group_list=ends, split_item=3, group_type=0)
    ordered and side.wait_stream(main())
    with side:
        data.sum()


@two_streams
def gradient_read_early(side, ordered):
    weight = settled().requires_grad_()
    weight.square().sum().backward()
    ordered and side.wait_stream(main())
    with side:
        weight.grad.sum()


@two_streams
def saved_tensor_changed_under_backward(side, ordered):
    weight, data = settled().requires_grad_(), settled()
    loss = (weight * data).sum()
    side.wait_stream(main())
    with side:
        data.data.zero_()
    ordered and main().wait_stream(side)
    loss.backward()


@two_streams
def input_of_a_graph(side, ordered):
    data, graph = settled(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = data * 2
    with side:
        data.add_(1)
    ordered and main().wait_stream(side)
    graph.replay()
    result.sum()


@two_streams
def output_of_a_graph(side, ordered):
    data, graph = settled(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = data * 2
    graph.replay()
    ordered and side.wait_stream(main())
    with side:
        result.sum()


@two_streams
def storage_that_grows(side, ordered):
    data = settled()
    with side:
        data.add_(1)
    ordered and main().wait_stream(side)
    data.resize_(4096)


# The tensors below are large, so that the allocator has no other block to give.
LARGE = 1 << 22


@reuse
def freed_while_another_stream_reads(side, ordered):
    data = settled(LARGE)
    with side:
        data.sum()
    ordered and data.record_stream(side)
    del data
    torch.zeros(LARGE, device="npu")


@reuse
def freed_by_the_consumer(side, ordered):
    with side:
        data = torch.ones(LARGE, device="npu")
    main().wait_stream(side)
    data.sum()
    ordered and data.record_stream(main())
    del data
    with side:
        torch.ones(LARGE, device="npu")


@reuse
def part_of_the_block_reused(side, ordered):
    data = settled(LARGE)
    with side:
        data.sum()
    del data
    first = torch.empty(LARGE // 2, device="npu")
    ordered and main().wait_stream(side)
    torch.zeros(LARGE // 4, device="npu")
    del first


@reuse
def recorded_on_the_wrong_stream(side, ordered):
    data = settled(LARGE)
    with side:
        data.sum()
    data.record_stream(side if ordered else torch.npu.Stream())
    del data
    torch.npu.default_stream().synchronize()
    torch.zeros(LARGE, device="npu")


@race("new memory is used outside", "wait_stream(")
def empty_tensor_filled_elsewhere(side, ordered):
    torch.ones(LARGE, device="npu").sum()
    data = torch.empty(LARGE, device="npu")
    ordered and side.wait_stream(main())
    with side:
        data.zero_()


@pinned
def download_read_early(side, ordered):
    result = settled().to("cpu", non_blocking=True)
    ordered and main().synchronize()
    result.sum()


@pinned
def download_read_by_item(side, ordered):
    result = settled().to("cpu", non_blocking=True)
    ordered and main().record_event().synchronize()
    result[3].item()


@pinned
def download_read_by_tolist(side, ordered):
    result = settled().to("cpu", non_blocking=True)
    ordered and torch.npu.synchronize()
    result.tolist()


@pinned
def download_given_to_numpy(side, ordered):
    with torch.inference_mode():
        result = settled().to("cpu", non_blocking=True)
        ordered and torch.npu.synchronize()
        result.numpy()


@pinned
def download_saved(side, ordered):
    result = settled().to("cpu", non_blocking=True)
    ordered and torch.npu.synchronize()
    torch.save({"result": result}, io.BytesIO())


@pinned
def download_awaited_only_by_a_stream(side, ordered):
    data = settled()
    with side:
        result = data.to("cpu", non_blocking=True)
    main().wait_stream(side)
    ordered and main().synchronize()
    result.clone()


@pinned
def upload_overwritten_early(side, ordered):
    staging = torch.rand(64).pin_memory()
    staging.to("npu", non_blocking=True)
    staging.sum()
    ordered and main().synchronize()
    staging.copy_(torch.rand(64))


@pinned
def other_half_of_a_staging_buffer(side, ordered):
    staging = torch.rand(64).pin_memory()
    staging[:32].to("npu", non_blocking=True)
    staging[32 if ordered else 16 :].zero_()


@pinned
def upload_overwritten_by_numpy(side, ordered):
    staging = torch.rand(64).pin_memory()
    array = staging.numpy()
    for step in range(2):
        array[:] = step
        staging.to("npu", non_blocking=True)
        ordered and main().synchronize()


@pinned
def last_upload_overwritten_by_numpy(side, ordered):
    staging = torch.rand(64).pin_memory()
    array = staging.numpy()
    data = staging.to("npu", non_blocking=True)
    ordered and main().synchronize()
    array[5] = -1
    data.cpu()


@two_streams
def pinned_buffer_between_two_streams(side, ordered):
    data, staging = settled(), torch.empty(64).pin_memory()
    staging.copy_(data, non_blocking=True)
    ordered and side.wait_stream(main())
    with side:
        staging.to("npu", non_blocking=True)


def error_of(program, *arguments):
    try:
        program(*arguments)
    except RuntimeError as error:
        return str(error)
    finally:
        torch.npu.synchronize()
        torch.npu.empty_cache()
    return None


def sanitized(function, value=1):
    return run_ranks(lambda me: function(), 1, init=False, env={"TORCH_NPU_SANITIZER": value})[0]


@pytest.fixture(scope="module")
def errors():
    def run_all():
        return {
            name: [error_of(program, torch.npu.Stream(), ordered) for ordered in (False, True)]
            for name, (program, *_) in RACES.items()
        }

    return sanitized(run_all)


@pytest.mark.parametrize("name", RACES)
def test_race_is_found_and_its_remedy_ends_it(errors, name):
    _, problem, remedy = RACES[name]
    unordered, ordered = errors[name]
    assert ordered is None
    assert unordered.startswith("Data race: ")
    assert problem in unordered and remedy in unordered
    assert unordered.count(f", in {name}\n") == 2 or name == "gradient_read_early", unordered


def test_error_has_both_lines_and_both_streams(errors):
    first = read_after_write.__code__.co_firstlineno
    later, earlier = errors["read_after_write"][0].split("Earlier, ")
    assert "aten::sum reads `self` of size [64] on stream 1 of npu:0" in later
    assert f'"{__file__}", line {first + 5}, in read_after_write' in later
    assert earlier.startswith("aten::add_ writes `self` of size [64] on the default stream")
    assert f'"{__file__}", line {first + 2}, in read_after_write' in earlier


def test_backward_kernel_is_named_by_its_forward_line(errors):
    line = saved_tensor_changed_under_backward.__code__.co_firstlineno + 3
    assert (
        f"line {line}, in saved_tensor_changed_under_backward\n"
        "  In the backward pass, in MulBackward0"
    ) in errors["saved_tensor_changed_under_backward"][0]


@pytest.mark.parametrize("value", ["0", " Off ", ""])
def test_nothing_is_raised_when_it_is_off(value):
    assert sanitized(lambda: error_of(read_after_write, torch.npu.Stream(), False), value) is None


def test_upload_that_converts_is_ordered_after_its_download():
    def body():
        data = settled(8, 8)
        offloaded = data.to("cpu", non_blocking=True)
        halves = offloaded.to("npu", torch.half, non_blocking=True)
        turned = torch.empty_like(data).t().copy_(offloaded, non_blocking=True)
        assert torch.equal(halves, data.half()) and torch.equal(turned, data)

    sanitized(body)


def test_memory_freed_early_does_not_taint_another_pool():
    def body():
        data, graph, side = settled(), torch.npu.NPUGraph(), torch.npu.Stream()
        with torch.npu.graph(graph, stream=side):
            result = data * 2
        graph.replay()
        del result
        with side:
            return torch.ones(64, device="npu").sum().item()

    assert sanitized(body) == 64


def test_raised_kernel_has_not_run():
    def body():
        data = torch.zeros(4, device="npu")
        with torch.npu.Stream(), pytest.raises(RuntimeError, match="race"):
            data.add_(1)
        return data.tolist()

    assert sanitized(body) == [0] * 4


def test_old_access_outlasts_many_later_ones():
    def body():
        data = settled(1000)
        data[0].zero_()
        for index in list(range(1, 200)) * 3:
            data[index].zero_()
        with torch.npu.Stream():
            data[200].zero_()
            with pytest.raises(RuntimeError, match="race"):
                data[0].zero_()

    sanitized(body)


@pytest.mark.host_only
def test_two_views_race_exactly_if_they_share_an_element():
    def body():
        generator, side, outcomes = random.Random(0), torch.npu.Stream(), set()
        data, indices = settled(6, 7, 8), torch.arange(6 * 7 * 8).view(6, 7, 8)

        def part():
            starts = [generator.randrange(size - 2) for size in data.shape]
            return tuple(
                slice(start, start + generator.randint(1, 8), generator.randint(1, 3))
                for start in starts
            )

        for _ in range(500):
            first, second = part(), part()

            def program(first=first, second=second):
                data[first].zero_()
                with side:
                    data[second].transpose(0, 2).zero_()

            shares = torch.isin(indices[first].flatten(), indices[second].flatten()).any().item()
            assert (error_of(program) is not None) == shares, (first, second)
            outcomes.add(shares)
        return outcomes

    assert sanitized(body) == {False, True}


def test_failed_warm_up_of_a_graph_leaves_no_work_behind():
    def body():
        data, unused = settled().requires_grad_(), settled().requires_grad_()
        with pytest.raises(RuntimeError, match="not have been used"):
            torch.npu.make_graphed_callables(lambda a, b: a * a, (data, unused))
        gc.collect()
        settled()

    sanitized(body)
