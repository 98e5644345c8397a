"""`torch.profiler` and `torch_npu.profiler` in one process."""

import csv
import gc
import gzip
import itertools
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from npu.memory.allocations import collect_garbage
from programs import SAMPLES, run_python
from torch.profiler import ProfilerActivity, record_function

import torch_npu
from profiler.traces import end_of, events_of, report_on
from torch_npu import profiler
from torch_npu.npu import mstx

pytestmark = [
    pytest.mark.both_drivers,
    pytest.mark.filterwarnings("ignore:.*(Profiler won't|Profiler clears|is deprecated)"),
]
BOTH = [ProfilerActivity.CPU, ProfilerActivity.NPU]
SAMPLE = SAMPLES / "profile-v1"
TABLES = (
    "kernel_details op_statistic operator_details step_trace_time memory_record operator_memory"
)


@pytest.fixture
def square():
    return torch.ones(32, 32).npu()


def product_name():
    return "host::mm" if torch_npu.driver_name() == "host" else "aclnnMm"


def exported(profile, folder):
    profile.export_chrome_trace(str(folder / "trace.json"))
    return folder / "trace.json"


def table(folder, name):
    with (folder / f"ASCEND_PROFILER_OUTPUT/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_kernels_and_copies_lie_on_their_streams(square, tmp_path):
    side, pinned = torch.npu.Stream(), torch.ones(100).pin_memory()
    square @ square
    with torch.profiler.profile(activities=BOTH, profile_memory=True) as profile:
        with record_function("both"):
            square @ square
            with torch.npu.stream(side):
                square @ square
                pinned.to("npu", non_blocking=True)
        square.cpu()
    square @ square
    path = exported(profile, tmp_path)

    kernels = events_of(path, "kernel")
    assert [(each["name"], each["pid"], each["tid"]) for each in kernels] == [
        (product_name(), square.device.index, stream) for stream in (0, side.stream_id)
    ]
    operators = {each["args"]["External id"]: each for each in events_of(path, "cpu_op")}
    (window,) = events_of(path, "Trace")
    for kernel in kernels:
        operator = operators[kernel["args"]["External id"]]
        assert operator["name"] == "aten::mm"
        assert window["ts"] < kernel["ts"] < end_of(kernel) < end_of(window) + 1e6
    copies = [(e["name"], e["tid"], e["args"]["bytes"]) for e in events_of(path, "gpu_memcpy")]
    assert copies == [("Memcpy HtoD", side.stream_id, 400), ("Memcpy DtoH", 0, 4096)]
    assert sorted(each["ph"] for each in events_of(path, "ac2g")) == ["f"] * 4 + ["s"] * 4
    ranges = {each["tid"]: each for each in events_of(path, "gpu_user_annotation")}
    for kernel in kernels:
        around = ranges[kernel["tid"]]
        assert around["ts"] <= kernel["ts"] and end_of(kernel) <= end_of(around) + 0.01
    assert any(each["args"]["Bytes"] >= 4096 for each in events_of(path, "cpu_instant_event"))

    averages = {each.key: each for each in profile.key_averages()}
    total = sum(each["dur"] for each in kernels)
    assert averages["aten::mm"].self_device_time_total == pytest.approx(total, abs=0.1)
    assert averages["aten::matmul"].device_time_total == pytest.approx(total, abs=0.1)
    assert averages["aten::matmul"].self_device_time_total == 0
    assert "Self NPU" in profile.key_averages().table(sort_by="self_device_time_total")


def test_each_replay_of_a_graph_shows_its_kernels(square, tmp_path):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        (square @ square).relu()
    with torch.profiler.profile(activities=BOTH) as profile:
        graph.replay()
        graph.replay()
    kernels = events_of(exported(profile, tmp_path), "kernel")
    is_host = torch_npu.driver_name() == "host"
    replay = ["host::mm", "host::relu"] if is_host else ["npuGraphReplay"]
    assert [(each["name"], each["tid"]) for each in kernels] == [(name, 0) for name in replay] * 2
    assert all(each["dur"] > 0 for each in kernels)


def test_only_the_asked_activities_are_recorded(square, tmp_path):
    for activity, counts in ((ProfilerActivity.CPU, (0, 1)), (ProfilerActivity.NPU, (1, 0))):
        with torch.profiler.profile(activities=[activity]) as profile:
            torch.mm(square, square)
        names = [
            each["name"] for each in events_of(exported(profile, tmp_path), "kernel", "cpu_op")
        ]
        assert (names.count(product_name()), names.count("aten::mm")) == counts
    assert not torch_npu._C._profiler.is_on()


def test_the_older_profiler_times_operators_with_events(square):
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        torch.mm(square, square)
    assert {each.key: each for each in profile.key_averages()}["aten::mm"].device_time_total > 0


def test_threads_may_launch_while_profilers_come_and_go(square, tmp_path):
    done, stream = threading.Event(), torch.npu.Stream()

    def launch():
        with torch.npu.stream(stream):
            while not done.is_set():
                (square + square).cpu()

    thread = threading.Thread(target=launch)
    thread.start()
    try:
        for _ in range(5):
            with torch.profiler.profile(activities=BOTH) as profile:
                for _ in range(50):
                    square + square
            mine = [e for e in events_of(exported(profile, tmp_path), "kernel") if e["tid"] == 0]
            assert len(mine) == 50
            assert all(end_of(a) <= b["ts"] + 0.01 for a, b in itertools.pairwise(mine))
    finally:
        done.set()
        thread.join()


def test_mstx_ranges_on_streams_and_by_domain(square, tmp_path):
    side = torch.npu.Stream()
    config = profiler._ExperimentalConfig(mstx=True, mstx_domain_exclude=["noise"])
    with profiler.profile(experimental_config=config) as profile:
        on_side = mstx.range_start('a "quoted"\nname', side)
        with torch.npu.stream(side):
            square @ square
        mstx.range_end(on_side)
        mstx.mark("unwanted", domain="noise")
        with mstx.annotate("load", domain="data"):
            square @ square
    path = exported(profile, tmp_path)
    names = ["a 'quoted' name", "data: load"]
    assert [each["name"] for each in events_of(path, "user_annotation")] == names
    ranges = events_of(path, "gpu_user_annotation")
    assert [(e["name"], e["tid"]) for e in ranges] == list(
        zip(names, (side.stream_id, 0), strict=True)
    )
    assert end_of(ranges[0]) >= end_of(events_of(path, "kernel")[0]) - 1


def test_the_handler_writes_each_cycles_tables(square, tmp_path):
    handler = profiler.tensorboard_trace_handler(tmp_path / "new", worker_name="w")
    old = torch.ones(4096).npu()
    collect_garbage()
    with profiler.profile(
        schedule=profiler.schedule(1, 2, 1, repeat=2),
        on_trace_ready=handler,
        record_shapes=True,
        profile_memory=True,
    ) as profile:
        for step in range(9):
            with record_function("=1+1"):
                square @ square
            if step == 2:
                del old
            profile.step()
    first, second = sorted((tmp_path / "new").glob("w_*_ascend_pt"))
    assert not (first / "FRAMEWORK").exists()

    kernels = table(first, "kernel_details")
    assert [(row["Step Id"], row["Name"], row["Input Shapes"]) for row in kernels] == [
        (step, product_name(), "32,32;32,32") for step in "23"
    ]
    assert [row["Step Id"] for row in table(second, "kernel_details")] == ["6", "7"]
    durations = [float(row["Duration(us)"]) for row in kernels]
    (statistic,) = table(first, "op_statistic")
    assert (statistic["Count"], statistic["Ratio(%)"]) == ("2", "100.000")
    assert float(statistic["Total Time(us)"]) == pytest.approx(sum(durations), abs=0.01)
    steps = table(first, "step_trace_time")
    assert [float(row["Computing"]) for row in steps] == pytest.approx(durations, abs=0.01)
    operators = {row["Name"]: row for row in table(first, "operator_details")}
    assert float(operators["aten::mm"]["Device Self Duration(us)"]) == pytest.approx(durations[1])
    outer = operators["'=1+1"]
    assert float(outer["Device Total Duration(us)"]) == pytest.approx(durations[1])
    assert float(outer["Host Self Duration(us)"]) < float(outer["Host Total Duration(us)"])

    lives = table(first, "operator_memory")
    results = [row for row in lives if 4 <= float(row["Size(KB)"]) <= 4.5]
    assert len(results) == 2 and all(row["Name"] and row["Duration(us)"] for row in results)
    (earlier,) = (row for row in lives if not row["Allocation Time(us)"])
    assert float(earlier["Size(KB)"]) >= 16
    view = first / "ASCEND_PROFILER_OUTPUT/trace_view.json"
    assert len(events_of(view, "npu_memory")) == len(table(first, "memory_record")) >= 5
    assert [row["step"] for row in report_on(tmp_path)["steps"]] == [2, 3, 6, 7]


def test_exports_metadata_and_garbage_collections(square, tmp_path):
    config = profiler._ExperimentalConfig(gc_detect_threshold=0, data_simplification=False)
    profile = profiler.profile(
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path, analyse_flag=False),
        experimental_config=config,
        record_shapes=True,
        profile_memory=True,
        with_stack=True,
    )
    with pytest.raises(RuntimeError, match="no finished recording"):
        profile.export_chrome_trace(tmp_path / "early.json")
    profile.add_metadata("note", 'C:\\a "b" é')
    callbacks = list(gc.callbacks)

    def forward():
        return square @ square

    profile.start()
    profile.add_metadata_json("sizes", "[1, 2]")
    forward()
    gc.collect(0)
    profile.stop()
    assert gc.callbacks == callbacks

    profile.export_chrome_trace(tmp_path / "trace.json.gz")
    trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
    assert (trace["note"], trace["sizes"]) == ('C:\\a "b" é', [1, 2])
    (folder,) = tmp_path.glob("*_ascend_pt")
    assert not (folder / "ASCEND_PROFILER_OUTPUT").exists()
    profiler.profiler.analyse(str(tmp_path))
    assert (folder / "FRAMEWORK/trace.json").exists()
    view = folder / "ASCEND_PROFILER_OUTPUT/trace_view.json"
    (window,) = events_of(view, "Trace")
    assert any(window["ts"] < each["ts"] < end_of(window) for each in events_of(view, "gc"))
    (row,) = (row for row in table(folder, "operator_details") if row["Name"] == "aten::mm")
    assert row["Call Stack"].split(";")[0].endswith("forward")

    profile.export_stacks(tmp_path / "stacks.txt", "self_npu_time_total")
    assert "forward" in (tmp_path / "stacks.txt").read_text()
    profile.export_memory_timeline(tmp_path / "memory.json")
    _, sizes = json.loads((tmp_path / "memory.json").read_text())
    assert max(map(sum, sizes)) >= 2 * 4096


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: profiler.schedule(1, 0), "active must be"),
        (lambda: profiler.schedule(-1, 1), "wait must be"),
        (lambda: profiler.profile(activities=[ProfilerActivity.CUDA]), "CPU and .NPU"),
        (lambda: profiler.profile(experimental_config={}), "_ExperimentalConfig"),
        (lambda: profiler.profile().add_metadata_json("a", "{"), "JSON metadata 'a'"),
        (lambda: profiler.profile().add_metadata("traceEvents", ""), "needs that key"),
        (lambda: profiler.profile().export_stacks("unused"), "with_stack"),
        (lambda: profiler._ExperimentalConfig(profiler_level=7), "ProfilerLevel.Level1"),
        (lambda: profiler._ExperimentalConfig(gc_detect_threshold=-1), "milliseconds"),
        (lambda: profiler._ExperimentalConfig(mstx_domain_include=[1]), "list of names"),
        (lambda: profiler.tensorboard_trace_handler(worker_name="../up"), "no slash"),
        (lambda: profiler.analyse(Path(__file__).parent), "holds none"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(Exception, match=f"(?s){message}.*ERR040"):
        call()


def test_the_schedule_takes_active_before_warmup():
    actions = [profiler.schedule(1, 2, 1, repeat=1)(step) for step in range(5)]
    names = "NONE WARMUP RECORD RECORD_AND_SAVE NONE"
    assert actions == [profiler.ProfilerAction[name] for name in names.split()]
    assert profiler.profile().activities == profiler.supported_activities() == set(BOTH)


def test_what_needs_the_vendors_service_warns():
    with pytest.warns(UserWarning, match="no data for aic_metrics, l2_cache:"):
        profiler._ExperimentalConfig(" level1", profiler.AiCMetrics.Memory, l2_cache=True)
    with pytest.warns(UserWarning, match="written as text"):
        profiler._ExperimentalConfig(export_type=[profiler.ExportType.Db])


@pytest.mark.host_only
def test_the_sample_of_version_1_gives_the_same_tables(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    made = [f"{name}.csv" for name in TABLES.split()]
    made += ["communication.json", "communication_matrix.json"]
    folder = next(tmp_path.glob("rank0*")) / "ASCEND_PROFILER_OUTPUT"
    expected = {name: (folder / name).read_text() for name in made}
    for name in made:
        (folder / name).unlink()
    (tmp_path / "a_ascend_pt").mkdir()
    with pytest.raises(ValueError, match=r"a_ascend_pt has no usable profiler_info\.json"):
        profiler.analyse(tmp_path)
    assert {name: (folder / name).read_text() for name in made} == expected


@pytest.mark.host_only
def test_loaded_on_demand_and_analysed_in_the_background_before_the_exit(tmp_path):
    run_python(f"""
        import sys, torch, torch_npu
        assert "torch_npu.profiler" not in sys.modules
        handler = torch_npu.profiler.tensorboard_trace_handler({str(tmp_path)!r}, async_mode=True)
        with torch_npu.profiler.profile(on_trace_ready=handler):
            torch.ones(1).npu().exp()
    """)
    (folder,) = tmp_path.iterdir()
    assert [row["Name"] for row in table(folder, "kernel_details")] == ["host::exp"]
