"""Streams and events while nothing is pending. Only communication keeps a stream busy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def test_streams_compare_by_value():
    assert torch.npu.current_stream() == torch.npu.default_stream()
    streams = [torch.npu.Stream(), torch.npu.Stream(), torch.npu.default_stream(1)]
    assert len({*streams, torch.npu.current_stream(), torch.npu.default_stream()}) == 4


def test_the_pool_never_hands_out_the_default_stream():
    streams = {torch.npu.Stream() for _ in range(100)}
    assert len(streams) == 32
    assert torch.npu.default_stream() not in streams


def test_a_context_restores_the_device_and_both_streams():
    outer, inner = torch.npu.Stream(0), torch.npu.Stream(1)
    with torch.npu.StreamContext(outer):
        assert not torch.npu.is_current_stream_capturing()
        with torch.npu.stream(inner), torch.npu.stream(None):
            assert torch.npu.current_device() == 1
            assert torch.npu.current_stream() == torch.accelerator.current_stream() == inner
        assert torch.npu.current_stream() == outer
        assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
    assert torch.npu.current_stream() == torch.npu.default_stream(0)


def test_each_thread_has_its_own_stream():
    with torch.npu.Stream(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.npu.current_stream).result() == torch.npu.default_stream()


def test_backward_runs_on_the_stream_of_forward():
    stream, seen = torch.npu.Stream(), []
    with torch.npu.stream(stream):
        result = torch.ones(2, device="npu", requires_grad=True) * 2
        result.register_hook(lambda _: seen.append(torch.npu.current_stream()))
        loss = result.sum()
    loss.backward()
    assert seen == [stream]


def test_an_event_that_was_never_recorded_is_reached():
    event = torch.npu.Event()
    event.wait()
    event.synchronize()
    assert event.query()


def test_any_device_may_wait_for_an_event():
    event = torch.npu.Stream(0).record_event()
    waiter = torch.npu.Stream(1)
    waiter.wait_event(event)
    waiter.wait_stream(torch.npu.current_stream())
    waiter.synchronize()
    assert isinstance(event, torch.npu.Event) and event.query() and waiter.query()


def test_an_event_is_recorded_on_one_device_only():
    event = torch.npu.Stream(0).record_event()
    with pytest.raises(RuntimeError, match="one event for each device"):
        event.record(torch.npu.Stream(1))


def test_elapsed_time_follows_the_order_of_the_records():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) == -end.elapsed_time(start) >= 0


def test_elapsed_time_needs_recorded_timing_events():
    timed = torch.npu.current_stream().record_event(torch.npu.Event(enable_timing=True))
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        timed.elapsed_time(torch.npu.current_stream().record_event())
    with pytest.raises((RuntimeError, ValueError), match="recorded"):
        timed.elapsed_time(torch.npu.Event(enable_timing=True))
    with pytest.raises(TypeError, match="Expected an event"):
        timed.elapsed_time(None)


def test_foreign_streams_are_refused():
    with pytest.raises(TypeError, match="Expected an NPU stream"):
        torch.npu.set_stream(torch.Stream("cpu"))
    kind = torch.npu.current_stream().device_type
    invented = torch.npu.Stream(stream_id=5000, device_index=0, device_type=kind)
    for use in (torch.npu.set_stream, torch.ones(1, device="npu").record_stream):
        with pytest.raises(RuntimeError, match="Expected an NPU stream"):
            use(invented)


def test_a_stream_is_found_again_by_its_handle():
    stream = torch.npu.SyncLaunchStream(1)
    assert torch.npu.ExternalStream(stream.npu_stream, 1) == stream
    for handle in (stream.npu_stream, 0, -1):
        with pytest.raises(ValueError, match="not the npu_stream of a stream of npu:0"):
            torch.npu.ExternalStream(handle)
    with pytest.raises(RuntimeError, match="ERR00007"):
        stream.priority  # noqa: B018


def test_recorded_times_differ_by_the_elapsed_time():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="not been recorded"):
        start.recorded_time()
    start.record()
    torch.ones(100_000, device="npu")
    end.record()
    end.synchronize()
    microseconds = end.recorded_time() - start.recorded_time()
    assert microseconds == pytest.approx(1000 * start.elapsed_time(end), abs=1)
