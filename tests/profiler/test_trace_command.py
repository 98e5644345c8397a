"""`torch-npu trace` on made-up traces, and on files that are not what they should be."""

import gzip
import json
import os
import random

import pytest
from programs import SAMPLES

from profiler.traces import BASE_NS, SyntheticTrace, end_of, events_of, report_on, run_trace
from torch_npu.profiler import analyse
from torch_npu.profiler.analysis import chrome, view

SAMPLE = SAMPLES / "profile-v1"
PARTS = ("compute", "transfer", "waiting", "idle")


def times(row):
    return [row[f"{part}_ms"] for part in PARTS]


def awaited(row):
    return {each["rank"]: each["ms"] for each in row["waiting_for"]}


def write(ranks, folder):
    return [rank.write(folder) for rank in ranks]


def data_parallel(ranks, slow, steps=3):
    """Steps of 100 ms: 10 of compute, or 90 on the slow rank, then an all-reduce of 2."""
    for rank in ranks:
        for step in range(steps):
            rank.step(step, 100 * step, 100 * step + 100)
        for at in range(0, 100 * steps, 100):
            arrival = at + (90 if rank.rank == slow else 10)
            rank.kernel(at, arrival)
            rank.call("all_reduce", arrival, at + 92)
    return ranks


@pytest.mark.parametrize("host", ["", "one name for all nodes"])
@pytest.mark.parametrize("seed", range(3))
def test_the_answer_does_not_depend_on_the_clocks(tmp_path, host, seed):
    chance = random.Random(seed)
    ranks = [SyntheticTrace(rank, 4, chance.uniform(-1e6, 1e6), host=host) for rank in range(4)]
    slow = chance.randrange(4)
    write(data_parallel(ranks, slow), tmp_path)
    merged = tmp_path / "merged.json"

    report = report_on(tmp_path, "-o", merged)

    assert [(row["step"], row["rank"]) for row in report["steps"]] == [
        (step, rank) for step in range(3) for rank in range(4)
    ]
    for row in report["steps"]:
        is_slow = row["rank"] == slow
        assert times(row) == pytest.approx([90, 2, 0, 8] if is_slow else [10, 2, 80, 8], abs=0.002)
        assert awaited(row) == ({} if is_slow else {slow: pytest.approx(80)})
    assert report["causes"] == [{"rank": slow, "ms": pytest.approx(720)}]
    assert report["problems"] == []
    for rank, found in zip(ranks, report["ranks"], strict=True):
        assert found["clock_ahead_ms"] == pytest.approx(
            rank.ahead_ms - ranks[0].ahead_ms, abs=0.002
        )
    calls = [each for each in events_of(merged, "kernel") if each["name"] == "hccl::all_reduce"]
    assert len({round(end_of(each) - end_of(calls[0])) for each in calls}) == 3
    assert len({each["pid"] for each in calls}) == 4
    waits = events_of(merged, "waiting")
    assert [each["name"] for each in waits] == [f"waiting for rank {slow}"] * 9
    assert report_on(tmp_path, "-o", merged) == report  # The timeline is not taken for a rank's.


def test_a_drifting_clock_is_followed(tmp_path):
    ranks = [SyntheticTrace(0, 2), SyntheticTrace(1, 2, 5000, drift=200e-6)]
    for rank in ranks:
        for step, at in enumerate(range(0, 100_000, 10_000)):
            rank.step(step, at, at + 10_000)
            rank.call("barrier", at + 1, at + 1.1)
            rank.call("all_reduce", at + 2 + 3 * rank.rank, at + 6)
    report = report_on(*write(ranks, tmp_path))
    assert report["ranks"][1]["clock_drift_ppm"] == pytest.approx(200, abs=2)
    waiting = [row["waiting_ms"] for row in report["steps"]]
    assert waiting == pytest.approx([3, 0] * 10, abs=0.1)


def test_blame_passes_along_a_chain_of_groups(tmp_path):
    """Rank 0 shares no group with the slow rank 2."""
    ranks = [SyntheticTrace(rank, 3, 777 * rank) for rank in range(3)]
    for rank in ranks:
        rank.step(0, 0, 60)
    ranks[2].call("all_gather", 50, 51, [1, 2])
    ranks[1].call("all_gather", 0, 51, [1, 2])
    ranks[1].call("all_reduce", 51, 52, [0, 1])
    ranks[0].call("all_reduce", 0, 52, [0, 1])
    report = report_on(*write(ranks, tmp_path))
    assert [awaited(row) for row in report["steps"]] == [{1: 51}, {2: 50}, {}]
    assert report["causes"] == [{"rank": 2, "ms": 100}, {"rank": 1, "ms": 1}]
    assert "rank 2 caused 99% of it" in run_trace(tmp_path)[1]


def test_overlap_early_receives_and_a_device_that_lags(tmp_path):
    first, second = SyntheticTrace(0, 2), SyntheticTrace(1, 2, -300)
    for rank in (first, second):
        rank.step(0, 0, 5)  # The host is done long before the device.
        rank.step(1, 5, 10)
    first.call("recv", 0, 61, peer=1, launched=0)
    first.kernel(0, 20, launched=1)
    first.call("all_reduce", 10, 32, launched=2)
    first.kernel(61, 70, launched=6)
    second.kernel(0, 30, launched=1)
    second.call("all_reduce", 30, 32, launched=2)
    second.call("send", 60, 61, peer=0, launched=6)
    rows = report_on(*write([first, second], tmp_path))["steps"]
    # While the all-reduce moves data, the open receive is not what the rank waits for.
    assert [times(row) for row in rows] == [
        [20, 2, 10, 0],
        [30, 2, 0, 0],
        [9, 1, 28, 0],
        [0, 1, 0, 28],
    ]
    assert [row["hidden_ms"] for row in rows] == [20, 0, 0, 0]


def test_a_root_that_leaves_early_waits_for_nobody(tmp_path):
    ranks = [SyntheticTrace(rank, 3, host="a") for rank in range(3)]
    for rank, (start, end) in zip(ranks, [(10, 11), (0, 11), (40, 41)], strict=True):
        rank.step(0, 0, 50)
        rank.call("broadcast", start, end, peer=0)
    rows = report_on(*write(ranks, tmp_path))["steps"]
    assert [awaited(row) for row in rows] == [{}, {0: 10}, {}]


def test_gaps_in_the_evidence_are_named(tmp_path):
    ranks = data_parallel([SyntheticTrace(rank, 4) for rank in range(3)], slow=3)
    ranks[1].events.pop()
    ranks[2].events[-1]["args"]["state"] = "failed"
    write(ranks, tmp_path)
    status, _, errors = run_trace(tmp_path)
    assert status == 0
    for text in ("no trace of rank 3", "1 collectives are missing", "had not ended on rank 2"):
        assert text in errors

    alone = SyntheticTrace(3, 4)
    alone.kernel(0, 1)
    assert "no collective links rank 0 with rank 3" in run_trace(tmp_path, alone.write(tmp_path))[2]


def test_runs_are_not_mixed(tmp_path):
    (tmp_path / "later").mkdir()
    first, _ = write(data_parallel([SyntheticTrace(0, 2), SyntheticTrace(1, 2)], slow=1), tmp_path)
    (tmp_path / "copy.json").write_bytes(first.read_bytes())
    assert len(report_on(tmp_path)["steps"]) == 6

    other = SyntheticTrace(1, 2, 9999)
    for at in (0, 500, 700):
        other.call("all_reduce", at, at + 1)
    other = other.write(tmp_path / "later")
    status, _, errors = run_trace(tmp_path)
    assert status == 1 and "both of rank 1, but of different runs" in errors
    assert "no setting of rank 1's clock fits" in run_trace(first, other)[2]


def test_a_trace_reads_the_same_in_any_encoding_and_order(tmp_path, monkeypatch):
    first, second = write(
        data_parallel([SyntheticTrace(0, 2), SyntheticTrace(1, 2)], slow=1), tmp_path
    )
    expected, text = report_on(first, second)["steps"], second.read_text()
    raw_name = '{"ph": "X", "cat": "user_annotation", "name": "a "b", c\n", "pid": 1, "ts": 1},'
    monkeypatch.setattr(chrome, "_CHUNK", 7)  # Every token is cut somewhere.
    for data in (
        gzip.compress(text.encode()),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        json.dumps(json.loads(text), sort_keys=True).encode(),
        json.dumps(dict(reversed(json.loads(text).items()))).encode(),
        text.replace('"traceEvents": [', '"traceEvents": [' + raw_name).encode(),
    ):
        second.write_bytes(data)
        assert report_on(first, second, "-o", tmp_path / "all.json.gz")["steps"] == expected
    assert json.loads(gzip.decompress((tmp_path / "all.json.gz").read_bytes()))["traceEvents"]


def test_a_trace_cut_anywhere_gives_right_rows_or_none(tmp_path):
    first, second = write(
        data_parallel([SyntheticTrace(0, 2), SyntheticTrace(1, 2)], slow=1), tmp_path
    )
    whole, data = report_on(first, second)["steps"], second.read_bytes()
    counts = set()
    for length in range(1, len(data), 29):
        second.write_bytes(data[:length])
        report = report_on(first, second)
        assert "is cut short" in report["problems"][0]
        rows = [row for row in report["steps"] if row["rank"] == 1]
        assert all(row in whole for row in rows)
        counts.add(len(rows))
    assert counts == {0, 1, 2}


def changed(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "answer"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\x80\x04binary", "it is not JSON"),
        (lambda data: b"{}", "it has no traceEvents"),
        (lambda data: b'[{"ph": "X", "cat": "kernel"}]', "has no npu events"),
        (lambda data: b'{"traceEvents": [3]}', "an event is not an object"),
        (lambda data: b'{"a": ' + b"[" * 100_000, "too deeply nested"),
        (lambda data: gzip.compress(data)[:40], "is cut short"),
        (lambda data: gzip.compress(data)[:10] + b"\xff" * 50, "damaged gzip"),
        (lambda data: gzip.compress(b"[" + b" " * (1 << 20)) + SPACES * 999, "times its size"),
        (changed(b'"version": 1', b'"version": 2'), "has version 2"),
        (changed(b'"ts": ', b'"ts": NaN, "x": '), "at `$.ts`"),
        (changed(b'"dur": ', b'"dur": "1", "x": '), "Expected `float`, got `str` - at `$.dur`"),
        (changed(b'"group": 0', b'"group": 5'), "group 5, but no such group"),
        (changed(b'"stream": 0', b'"stream": 1' + b"0" * 30), "at `$.args.stream`"),
        (changed(b'"sequence": ', b'"x": '), "missing required field `sequence`"),
        (changed(b'"rank": 1', b'"rank": true'), "got `bool`"),
        (changed(b'"cat": ', b'"cat" '), "is damaged near character"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_is_used(tmp_path, damage, answer):
    _, bad = write(data_parallel([SyntheticTrace(0, 2), SyntheticTrace(1, 2)], slow=1), tmp_path)
    bad.write_bytes(damage(bad.read_bytes()))
    status, output, errors = run_trace(bad)
    assert (status, output) == (1, "") and f"{bad} " in errors and answer in errors
    assert {row["rank"] for row in report_on(tmp_path)["steps"]} == {0}


SPACES = gzip.compress(b" " * (1 << 20))


def test_bad_paths(tmp_path):
    assert "there is no .json" in run_trace(tmp_path)[2]
    assert "No such file" in run_trace(tmp_path / "absent\x1b[2J")[2]
    assert "\x1b" not in run_trace(tmp_path / "absent\x1b[2J")[2]
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run_trace(tmp_path / "pipe")[2]
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(chrome.MAX_TRACE_BYTES + 1)
    assert "larger than the limit of 8 GiB" in run_trace(tmp_path / "huge")[2]

    (path,) = write(data_parallel([SyntheticTrace(0, 1)], slow=0), tmp_path)
    before = path.read_bytes()
    assert run_trace(path, "-o", path)[0] == 2 and path.read_bytes() == before
    assert "not a regular file" in run_trace(path, "-o", tmp_path / "pipe")[2]
    assert "has no range called 'train'" in run_trace(path, "--step", "train")[2]


def test_the_sample_of_version_1():
    """Rank 1 slept for 50 ms before each all-reduce."""
    report = report_on(SAMPLE)
    expected = json.loads((SAMPLE / "report.txt").read_text())
    assert {key: report[key] for key in expected} == expected
    assert report["causes"][0]["rank"] == 1 and report["problems"] == []


def test_analysis_keeps_the_keys_that_follow_the_events_and_names_a_missing_one(tmp_path):
    (rank,) = data_parallel([SyntheticTrace(0, 1)], slow=0)
    content = json.loads(rank.write(tmp_path).read_text())
    collection = [BASE_NS + 1000, BASE_NS + 3000]
    content[view.EXTRAS] = json.loads(view.pack({"note": "mine"}, [collection]))
    raw = tmp_path / "FRAMEWORK/trace.json"
    written = tmp_path / "ASCEND_PROFILER_OUTPUT/trace_view.json"
    raw.parent.mkdir()
    (tmp_path / "profiler_info.json").write_text('{"version": 1}')

    raw.write_text(json.dumps({"traceEvents": []} | content))
    analyse(tmp_path)
    found = json.loads(written.read_text())
    assert (found["torch_npu"], found["note"]) == (content["torch_npu"], "mine")
    assert [(event["ts"], event["dur"]) for event in events_of(written, "gc")] == [(1, 2)]

    del content["torch_npu"]
    raw.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="no torch_npu object"):
        analyse(tmp_path)
