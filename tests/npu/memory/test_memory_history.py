"""The allocator's history, and the snapshots that PyTorch's viewer reads."""

import inspect
import pickle
import pickletools
import time

import pytest
import torch
from torch.cuda import _memory_viz

from npu.memory.allocations import MIB, allocate, in_fresh_process, own_segments, set_settings

record = torch.npu.memory._record_memory_history


@pytest.fixture(autouse=True)
def no_history_afterwards(empty_device):
    yield
    record(None)


def own_trace():
    return torch.npu.memory._snapshot()["device_traces"][7]


def actions():
    return [entry["action"] for entry in own_trace()]


def callers(entry):
    return [frame["name"] for frame in entry["frames"]]


def test_a_trace_tells_an_allocations_life_with_its_stacks():
    def release(tensors):
        tensors.clear()

    record(stacks="python")
    start = time.time()
    tensors, line = [allocate(1000)], inspect.currentframe().f_lineno
    address = tensors[0].data_ptr()
    tensors[0].record_stream(torch.npu.Stream())
    release(tensors)
    assert own_segments()[0]["blocks"][0]["state"] == "active_pending_free"
    torch.npu.empty_cache()
    trace = own_trace()
    assert [(entry["action"], entry["addr"], entry["size"]) for entry in trace[:-1]] == [
        ("segment_alloc", address, 2 * MIB),
        ("alloc", address, 1000),
        ("free_requested", address, 1000),
        ("free_completed", address, 1000),
        ("segment_free", address, 2 * MIB),
    ]
    here = {"filename": __file__, "name": inspect.currentframe().f_code.co_name, "line": line}
    assert trace[1]["frames"][1] == here and callers(trace[2])[0] == "release"
    assert start - 0.001 <= trace[0]["time_us"] / 1e6 <= time.time()


def test_a_kernel_leaves_its_output_in_the_trace_and_not_its_temporaries():
    tensor = torch.ones(1000, device="npu")
    record(stacks="python")
    result = tensor.median()
    (entry,) = own_trace()[:-1]
    assert (entry["action"], entry["addr"]) == ("alloc", result.data_ptr())
    assert entry["frames"][0]["filename"] == __file__


@pytest.mark.parametrize(
    ("arguments", "has_trace", "block_has_stack", "trace_has_stack"),
    [
        ({"enabled": "state"}, False, True, False),
        ({"context": None}, True, False, False),
        ({"context": "state"}, True, True, False),
        ({"context": "alloc"}, True, True, True),
        ({"enabled": None}, False, False, False),
    ],
)
def test_what_is_recorded(arguments, has_trace, block_has_stack, trace_has_stack):
    record(stacks="python", **arguments)
    kept = allocate(1)
    block = own_segments()[0]["blocks"][0]
    assert block["address"] == kept.data_ptr() and bool(block["frames"]) == block_has_stack
    assert bool(own_trace()) == has_trace
    assert any(entry["frames"] for entry in own_trace()) == trace_has_stack


def test_the_trace_can_be_bounded_filtered_and_cleared():
    record(context=None, max_entries=3, skip_actions=["free_requested", "free_completed"])
    for size in range(1, 9):
        allocate(size)
    assert [entry["size"] for entry in own_trace()[:-1]] == [7, 8]
    record(context=None, clear_history=True)
    assert actions() == ["snapshot"]
    record(True, trace_alloc_max_entries=2, trace_alloc_record_context=True)
    allocate(1)
    assert actions() == ["free_completed", "snapshot"] and callers(own_trace()[0])
    record(False)
    assert actions() == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"enabled": "on"},
        {"context": 1},
        {"stacks": "cpp"},
        {"max_entries": 0},
        {"skip_actions": ["x"]},
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=f"(?s){next(iter(arguments))}.*ERR00003"):
        record(**arguments)


def replayed_backwards(snapshot):
    """Undoes the trace as the viewer does, which needs every block in a segment at every step."""
    piece = 2 * MIB
    pages = lambda start, size: set(range(start, start + size, piece))  # noqa: E731
    segments = [each for each in snapshot["segments"] if each["device"] == 7]
    mapped = set().union(*(pages(each["address"], each["total_size"]) for each in segments))
    blocks = {b["address"] for s in segments for b in s["blocks"] if b["state"] != "inactive"}
    for entry in reversed(snapshot["device_traces"][7]):
        match entry["action"]:
            case "alloc":
                blocks.remove(entry["addr"])
            case "free_completed":
                assert entry["addr"] not in blocks
                blocks.add(entry["addr"])
            case "segment_alloc" | "segment_map":
                assert pages(entry["addr"], entry["size"]) <= mapped
                mapped -= pages(entry["addr"], entry["size"])
            case "segment_free" | "segment_unmap":
                mapped |= pages(entry["addr"], entry["size"])
        assert {address - address % piece for address in blocks} <= mapped
    return mapped, blocks


@pytest.mark.parametrize("expandable", [False, True])
def test_pytorchs_tools_read_the_snapshot_of_a_training_run(expandable, tmp_path):
    set_settings(f"expandable_segments:{expandable}")
    record(stacks="python")
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU()).npu()
    for rows in (100, 6000, 900):
        model(torch.ones(rows, 64, device="npu")).sum().backward()
        torch.npu.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        allocate(1 << 50)
    path = tmp_path / "snapshot.pickle"
    torch.npu.memory._dump_snapshot(path)

    snapshot = pickle.loads(path.read_bytes())
    assert replayed_backwards(snapshot) == (set(), set())
    assert snapshot["allocator_settings"]["expandable_segments"] == expandable
    # The viewer unpickles in JavaScript, and knows only plain data of protocol 4.
    opcodes = {code.name for code, _, _ in pickletools.genops(path.read_bytes())}
    assert path.read_bytes()[:2] == b"\x80\x04" and not opcodes & {"STACK_GLOBAL", "SHORT_BINBYTES"}
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError # 1.0PiB requested" in _memory_viz.trace(snapshot)
    assert "test_memory_history.py" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "Active Memory Timeline" in _memory_viz.trace_plot(snapshot)


@pytest.mark.long
def test_native_frames_name_the_backward_node():
    weight = torch.ones(4, device="npu", requires_grad=True)
    record()
    (weight * weight).sum().backward()
    assert any("MulBackward" in name for entry in own_trace() for name in callers(entry))


@pytest.mark.parametrize("mode", ["0", "1", "2"])
def test_running_out_writes_a_snapshot_if_asked(mode, tmp_path):
    def program():
        kept = allocate(40 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            kept + 1

    folder = tmp_path / "new folder"
    env = {"OOM_SNAPSHOT_ENABLE": mode, "OOM_SNAPSHOT_PATH": str(folder)}
    in_fresh_process(program, TORCH_NPU_HOST_MEMORY="64MiB", **env)
    if mode == "0":
        assert not folder.exists()
        return
    (path,) = folder.glob("oom_snapshot_*_*.pickle")
    snapshot = pickle.loads(path.read_bytes())
    assert callers(snapshot["segments"][0]["blocks"][0])[:2] == ["allocate", "program"]
    failures = [each["size"] for each in snapshot["device_traces"][0] if each["action"] == "oom"]
    assert failures == ([40 * MIB] if mode == "1" else [])
    assert path.stat().st_mode & 0o077 == 0


def test_a_snapshot_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    def program():
        with pytest.raises(torch.OutOfMemoryError):
            allocate(1 << 50)

    (tmp_path / "file").touch()
    in_fresh_process(program, OOM_SNAPSHOT_ENABLE="2", OOM_SNAPSHOT_PATH=str(tmp_path / "file"))
