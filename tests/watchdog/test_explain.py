"""`torch-npu explain` on incident files, recorder dumps and status files."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from torch_npu.cli import main
from torch_npu_watchdog.dumps import loading

# From `examples/fault_drill.py mismatch --rank 2` on four ranks. Later versions must read them.
SAMPLES = Path(__file__).parents[1] / "samples"
INCIDENT = SAMPLES / "incident-sample-1-node0.json"
DUMPS = SAMPLES / "trace-sample"


@pytest.fixture
def explain(capsys):
    def run(*arguments, status=0):
        actual = main(["explain", *map(str, arguments)])
        output = capsys.readouterr()
        assert actual == status, output
        return output

    return run


@pytest.fixture
def verdict(explain):
    return lambda *paths: json.loads(explain("--json", *paths).out)


def gist(verdict):
    return verdict["kind"], verdict["culprit_ranks"]


def write_incident(folder, job="a", number=1, node=0, **changes):
    path = folder / f"incident-{job}-{number}-node{node}.json"
    content = json.loads(INCIDENT.read_text()) | {"job": job, "number": number} | changes
    path.write_text(json.dumps(content))
    return path


def write_warning(folder, **changes):
    stored = {"kind": "stalled", "fatal": False, "culprit_ranks": [1], "evidence": {}}
    text = dict.fromkeys(("summary", "report"), "stalled: culprit rank 1")
    return write_incident(folder, **stored | text | changes)


def test_a_schema_1_incident_gives_its_verdict_again(explain, verdict):
    stored, found = json.loads(INCIDENT.read_text()), verdict(INCIDENT)
    assert gist(found) == gist(stored) == ("mismatch", [2])
    assert found["fatal"] and found["notes"] == []
    assert found["summary"].startswith("mismatch: culprit rank 2")
    text = explain(INCIDENT).out
    for shown in (found["summary"], "broadcast", "fault_drill.py:", "node-a", str(INCIDENT)):
        assert shown in text


def test_our_dumps_alone_give_the_same_verdict(verdict):
    found = verdict(DUMPS)
    assert (found["source"], *gist(found)) == ("recorder", "mismatch", [2])
    assert "fault_drill.py:" in found["report"]


def test_dumps_beside_their_incident_make_no_second_report(verdict):
    assert [each["source"] for each in verdict(SAMPLES)["reports"]] == ["incident"]


def test_the_verdict_comes_from_the_evidence(tmp_path, verdict):
    found = verdict(write_incident(tmp_path, kind="dead", culprit_ranks=[0], summary="other"))
    assert gist(found) == ("mismatch", [2])
    assert found["notes"][0].endswith("says instead: other")


@pytest.mark.parametrize("evidence", [{}, {"ranks": []}, {"ranks": [{"rank": "x"}]}])
def test_without_usable_evidence_the_stored_verdict_stands(tmp_path, verdict, evidence):
    found = verdict(write_warning(tmp_path, evidence=evidence))
    assert gist(found) == ("stalled", [1])
    assert "stored verdict" in found["notes"][0]


def test_null_stands_for_a_field_that_is_left_out(tmp_path, verdict):
    write_incident(tmp_path, run_id=None, suspect_ranks=None)
    assert gist(verdict(tmp_path)) == gist(verdict(INCIDENT))


def test_one_report_per_incident_and_the_fatal_one_on_top(tmp_path, verdict):
    write_incident(tmp_path, node=0, evidence={})
    write_incident(tmp_path, node=1, a_later_field=1)
    write_warning(tmp_path, number=2)
    found = verdict(tmp_path, tmp_path / "incident-a-1-node0.json")
    assert [(each["kind"], len(each["files"])) for each in found["reports"]] == [
        ("mismatch", 2),
        ("stalled", 1),
    ]
    assert (found["kind"], found["notes"]) == ("mismatch", [])


def test_the_default_is_the_latest_job(tmp_path, monkeypatch, explain, verdict):
    monkeypatch.setenv("TORCH_NPU_INCIDENT_DIR", str(tmp_path))
    assert f"no incident file in {tmp_path}" in explain(status=1).err
    os.utime(write_incident(tmp_path, job="z"), (1, 1))
    write_warning(tmp_path, job="b-2")
    assert [each["job"] for each in verdict()["reports"]] == ["b-2"]


def test_a_default_folder_that_is_a_link_is_refused(tmp_path, monkeypatch, explain):
    monkeypatch.delenv("TORCH_NPU_INCIDENT_DIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "real" / "incidents").mkdir(parents=True)
    write_incident(tmp_path / "real" / "incidents")
    private = tmp_path / f"torch_npu-{os.geteuid()}"
    private.symlink_to("real")
    assert "is a link" in explain(status=1).err
    private.unlink()
    (tmp_path / "real").rename(private)
    assert "culprit rank 2" in explain().out


BAD_FILES = {
    "empty": (b"", "is empty"),
    "truncated": (b'{"schema": 1, "kind": "de', "truncated or damaged JSON"),
    "truncated pickle": (pickle.dumps({"version": "2.10"})[:-4], "truncated or damaged pickle"),
    "log": (b"step 1 loss 2.5\n", "is not an incident file"),
    "other JSON": (b'{"lr": 0.1}', "is not an incident file"),
    "newer": (b'{"schema": 2}', "has schema 2, and this torch-npu reads 1"),
    "newer dump": (b'{"version": "3.0", "entries": []}', "format 3.0"),
    "wrong type": (b'{"schema": 1, "kind": "dead", "culprit_ranks": 3}', "at `$.culprit_ranks`"),
    "wrong entry": (b'{"version": "2.4", "entries": [{}]}', "field `process_group`"),
    "no kind": (b'{"schema": 1}', "missing required field `kind`"),
    "no rank": (b'{"schema": 1, "kind": "dead", "suspect_ranks": [-1]}', "`$.suspect_ranks[0]`"),
    "no time": (b'{"schema": 1, "kind": "dead", "time": NaN}', "`$.time`"),
    "no member": (b'{"version": "2.4", "pg_config": {"0": {"ranks": "[x]"}}}', "in `ranks`"),
    "nested": (b'{"a":' * 200_000, "deeply nested"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "too large"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_a_message_and_hides_no_other(tmp_path, explain, case):
    data, message = BAD_FILES[case]
    bad = tmp_path / "incident-a-1-node1.json"
    bad.write_bytes(data)
    assert message in explain(bad, status=1).err
    write_incident(tmp_path)
    output = explain(tmp_path)
    assert "culprit rank 2" in output.out
    assert f"{bad} " in output.err and message in output.err


def test_paths_that_cannot_be_read(tmp_path, monkeypatch, explain):
    assert "No such file" in explain(tmp_path / "absent", status=1).err
    os.mkfifo(tmp_path / "trace_0")
    assert "not a regular file" in explain(tmp_path / "trace_0", status=1).err
    assert "holds no incident file" in explain(tmp_path, status=1).err
    shutil.copy(DUMPS / "hccl_trace_rank_0", tmp_path / "renamed")
    assert "must end in its rank" in explain(tmp_path / "renamed", status=1).err
    monkeypatch.setattr(loading, "MAX_FILE_BYTES", 100)
    assert "larger than the limit" in explain(INCIDENT, status=1).err


def test_a_pickle_cannot_run_code(tmp_path, explain):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Payload()]}))
    assert "refers to code" in explain(tmp_path, status=1).err
    assert not (tmp_path / "ran").exists()


def test_text_is_safe_for_a_terminal(tmp_path, explain):
    nasty = "\x1b[2J\x07\u202e\ud800"
    write_warning(tmp_path, job="\x1b[1m", report=f"stalled{nasty}\nnext", run_id=nasty)
    (tmp_path / "incident-\x1b[2J.json").touch()
    output = explain(tmp_path)
    assert (output.out + output.err).replace("\n", "").isprintable()
    assert "stalled\\x1b[2J" in output.out and "\nnext\n" in output.out


def entry(title, sequence, state="completed", group="0", shape=(8,), **more):
    """As PyTorch's NCCL backend records an operation."""
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "is_p2p": "send" in title or "recv" in title,
        "profiling_name": f"nccl:{title}",
        "input_sizes": [list(shape)],
        "input_dtypes": ["Float"],
        "output_sizes": [list(shape)],
        "output_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
        "timeout_ms": 600_000,
        "frames": [
            {"name": "all_reduce", "filename": "/lib/torch/distributed/c10d.py", "line": 1},
            {"name": "step", "filename": "/job/train.py", "line": 12},
        ],
    } | more


def write_dumps(folder, entries_by_rank, groups=None, form="nccl", first_record=0):
    folder.mkdir(exist_ok=True)
    groups = {"0": list(range(len(entries_by_rank)))} | (groups or {})
    for rank, entries in enumerate(entries_by_rank):
        if entries is None:
            continue
        dump = {
            "version": "2.4" if form == "hccl" else "2.10",
            "pg_config": {
                name: {"name": name, "desc": "", "ranks": str(members)}
                for name, members in groups.items()
                if rank in members
            },
            "entries": [each | {"record_id": n} for n, each in enumerate(entries, first_record)],
        }
        if form == "hccl":
            dump = json.loads(json.dumps(dump).replace("nccl:", "hccl:"))
        data = json.dumps(dump).encode() if form == "json" else pickle.dumps(dump, 2)
        (folder / f"{form}_trace_rank_{rank}").write_bytes(data)


DONE = entry("all_reduce", 1)
WAITS = [DONE, entry("all_reduce", 2, "scheduled")]


def batch(state, *titles):
    parts = [entry(title, 1, "scheduled", p2p_seq_id=1) for title in titles]
    return [*parts, entry("coalesced", 1, state, p2p_seq_id=1)]


JOBS = {
    "healthy": ([[DONE]] * 3, "", []),
    "stalled": ([WAITS, [DONE], WAITS], "stalled", [1]),
    "never began": ([[], *[[entry("all_reduce", 1, "started")]] * 2], "stalled", [0]),
    "operation": ([WAITS, WAITS, [DONE, entry("broadcast", 2, "started")]], "mismatch", [2]),
    "count": (
        [[DONE, entry("all_reduce", 2, "started", shape=[9])], WAITS, WAITS],
        "mismatch",
        [0],
    ),
    "shape alone": ([[DONE, entry("all_reduce", 2, "started", shape=[2, 4])], WAITS], "hung", []),
    "uneven": (
        [[entry("all_to_all", 1, "started", shape=[size])] for size in (1, 1, 5)],
        "hung",
        [],
    ),
    "no dump": ([WAITS, WAITS, None], "unreachable", [2]),
    "transfers": (
        [[entry("recv 0<-1", 0, "started")], [entry("recv 1<-0", 0, "started")]],
        "deadlock",
        [0, 1],
    ),
    "finished batch": (
        [
            [DONE, *batch("completed", "send 0->1", "recv 0<-1"), WAITS[1]],
            [DONE, *batch("completed", "send 1->0", "recv 1<-0")],
        ],
        "stalled",
        [1],
    ),
    "unfinished batch": ([[DONE, *batch("started", "recv 0<-2")], [DONE], [DONE]], "stalled", [2]),
}


@pytest.mark.parametrize("form", ["nccl", "hccl", "json"])
@pytest.mark.parametrize("job", JOBS)
def test_recorder_dumps(tmp_path, verdict, job, form):
    entries, kind, culprits = JOBS[job]
    write_dumps(tmp_path, entries, form=form)
    found = verdict(tmp_path)
    assert gist(found) == (kind, culprits)
    assert ("/job/train.py:12 in step" in found["report"]) == bool(kind)
    assert any("no root, reduction or split" in each for each in found["notes"]) == (kind == "hung")


@pytest.mark.parametrize(
    "own",
    ["/home/me/torch/train.py", "/job/contextlib.py", "/usr/lib/python3.11/site-packages/a.py"],
)
def test_a_dumps_call_site_is_the_users_and_no_wrappers(tmp_path, verdict, own):
    packages = "/usr/lib/python3.11/site-packages"
    files = [
        *(f"{packages}/torch/distributed/distributed_c10d.py", f"{packages}/typing_extensions.py"),
        *(
            "/usr/lib/python3.11/contextlib.py",
            "/tmp/torchinductor_me/ab/cd.py",
            own,
            "/job/main.py",
        ),
    ]
    frames = [{"name": "step", "filename": file, "line": 3} for file in files]
    write_dumps(tmp_path, [[entry("all_reduce", 1, "started", frames=frames)], []])
    assert f" at {own}:3 in step" in verdict(tmp_path)["report"]


@pytest.mark.parametrize("first_record", [0, 5000])
def test_waits_are_followed_across_groups_to_global_ranks(tmp_path, verdict, first_record):
    entries = [
        WAITS,
        [DONE, entry("all_reduce", 1, "started", group="1")],
        [DONE],
        [DONE, entry("recv 1<-0", 0, group="2"), entry("recv 1<-0", 0, "started", group="2")],
    ]
    entries[2].append(entry("send 0->1", 0, group="2"))
    write_dumps(tmp_path, entries, {"1": [1, 3], "2": [2, 3]}, first_record=first_record)
    assert gist(verdict(tmp_path)) == ("stalled", [2])


def test_dumps_are_one_job_unless_a_rank_has_two(tmp_path, verdict):
    write_dumps(tmp_path / "a", [WAITS, None])
    write_dumps(tmp_path / "b", [None, [DONE]])
    assert [gist(each) for each in verdict(tmp_path)["reports"]] == [("stalled", [1])]
    write_dumps(tmp_path / "a", [WAITS, [DONE]])
    write_dumps(tmp_path / "b", [[DONE], WAITS])
    assert [each["culprit_ranks"] for each in verdict(tmp_path)["reports"]] == [[1], [0]]


def write_status(folder, rank, *latest, ms=2000, exception=""):
    keys = "seq", "op_type", "pg_id", "comm_ids", "status"
    content = {
        "last_comm_op": [dict(zip(keys, each, strict=True)) for each in latest],
        "is_master": rank == 0,
        "exception_message": exception,
        "global_pg_end_time": ms,
    }
    name = f"torch_hccl_status-{rank}_train_0.example_{rank}_3_{100 + rank}_{ms}.log"
    (folder / name).write_text(json.dumps(content))


def test_status_files(tmp_path, verdict):
    behind = 7, "ALLREDUCE", "0", "all", "end"
    write_status(tmp_path, 0, (8, "ALLREDUCE", "0", "all", "start"), exception="timed out")
    write_status(tmp_path, 1, behind, (3, "_ALLGATHER_BASE", "1", "1 2", "start"))
    found = verdict(tmp_path)
    assert found["notes"] == ["There is no file from rank 2.", "Rank 0 reported: timed out"]
    assert gist(found) == ("unreachable", [2])

    write_status(tmp_path, 2, behind, (2, "ALLGATHER", "1", "1 2", "end"))
    write_status(tmp_path, 2, (90, "BARRIER", "0", "all", "end"), ms=300)  # An earlier attempt.
    assert gist(verdict(tmp_path)) == ("stalled", [2])

    write_status(tmp_path, 2, behind, (3, "BROADCAST", "1", "1 2", "start"))
    assert gist(verdict(tmp_path)) == ("mismatch", [1, 2])
