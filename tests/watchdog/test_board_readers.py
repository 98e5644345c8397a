"""The metrics page, the exporter and `torch-npu status`, on boards written by hand."""

import contextlib
import json
import os
import socket
import threading
import time
import urllib.error

import pytest
from programs import CHECKOUT, Program
from prometheus_client import generate_latest
from scrapes import TORCH_NPU, exporter, fetch, promtool, series

from torch_npu.cli import main
from torch_npu_watchdog.board.layout import MAGIC
from torch_npu_watchdog.metrics.collector import MAX_GROUPS, MAX_LABEL_LENGTH, BoardCollector
from torch_npu_watchdog.metrics.listener import listen
from torch_npu_watchdog.metrics.server import Server
from torch_npu_watchdog.text import printable
from watchdog.boards import Board, group, private_folder

HOSTILE = 'a"} 1\nfake_total{b="\\ \x1b[2J\u202e ../é'


@pytest.fixture
def new_board(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    boards = []

    def create(*arguments):
        boards.append(Board(tmp_path, *arguments))
        return boards[-1]

    yield create
    for board in boards:
        board.leave()


def collector_of(board):
    return BoardCollector(lambda: [board.folder])


def render(board):
    return generate_latest(collector_of(board)).decode()


def status_of(board, capsys):
    assert main(["status", "--json"]) == 0
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    return next((job for job in jobs if job["job"] == board.job), None)


def troubled_board(new_board):
    """Ranks: waiting, behind, frozen, killed, finished, absent."""
    board = new_board(6)
    board.publish(0, groups=[group(enqueued=9, completed=8, age=40)], blocked=True, memory=3 << 20)
    board.publish(1, groups=[group(enqueued=7, completed=7, op="barrier")], serial=2, new_field=1)
    board.publish(2, groups=[group(enqueued=9, completed=8)], silent=20)
    board.publish(3, groups=[group(enqueued=9, completed=8)])
    board.publish(4, ending="finished")
    board.leave(3, 4)
    board.post("warning", kind="stalled", culprit_ranks=[1], summary="stalled: culprit rank 1")
    return board


def test_the_page_describes_each_kind_of_rank(new_board):
    page = render(troubled_board(new_board))
    assert list(series(page, "rank_up", "rank").values()) == [1, 1, 0, 0, 0, 0]
    assert list(series(page, "rank_finished", "rank").values()) == [0, 0, 0, 0, 1, 0]
    assert series(page, "rank_suspect", "rank", "kind") == {("1", "stalled"): 1}
    pending = series(page, "collective_pending_seconds", "rank")
    assert pending["0"] >= 40 and pending["2"] >= 20 and pending["1"] == pending["3"] == 0
    buckets = series(page, "collective_duration_seconds_bucket", "le", rank="0")
    assert list(buckets.values()) == [0, *[8] * 8]
    promtool("check", "metrics", page=page)


def test_status_describes_each_kind_of_rank(new_board, capsys):
    board = troubled_board(new_board)
    ranks = status_of(board, capsys)["ranks"]
    keys = "state", "operation", "sequence", "lag", "suspect"
    assert [tuple(rank[key] for key in keys) for rank in ranks] == [
        ("waiting", "all_reduce", 9, 0, None),
        ("running", "barrier", 7, 2, "stalled"),
        ("frozen", "all_reduce", 9, 0, None),
        ("exited", "all_reduce", 9, 0, None),
        ("finished", None, None, 0, None),
        ("absent", None, None, None, None),
    ]
    main(["status"])
    lines = capsys.readouterr().out.partition(board.run_id)[2].splitlines()
    assert "3.0 MiB" in lines[2] and lines[8] == "warning: stalled: culprit rank 1"
    assert " ".join(lines[3].split()) == "1 0 running 0 barrier 7 2 - 0 B stalled train.py:7"


def test_a_receive_is_pending_only_while_it_is_awaited(new_board):
    board = new_board(2)
    for rank, awaited in enumerate((False, True)):
        board.publish(rank, groups=[group(completed=0, kind="recv", awaited=awaited, waited=9)])
    pending = series(render(board), "collective_pending_seconds", "rank")
    assert pending["0"] == 0 and pending["1"] >= 9


def test_a_verdict_replaces_the_warning_and_a_resolved_warning_goes(new_board):
    board = new_board(1)
    board.post("warning", kind="stalled", culprit_ranks=[0], resolved=True)
    assert not series(render(board), "rank_suspect")
    board.post("warning", kind="hung", suspect_ranks=[0])
    assert series(render(board), "rank_suspect", "rank", "kind") == {("0", "hung"): 1}
    board.post("verdict", kind="dead", fatal=True, culprit_ranks=[9], suspect_ranks=[0])
    assert series(render(board), "rank_suspect", "rank", "kind") == {("9", "dead"): 1}


def test_labels_stay_bounded_and_counters_keep_rising_as_groups_come_and_go(new_board):
    collector = collector_of(board := new_board(1, "x" * 5000))
    for step in range(1, 6):
        board.publish(0, groups=[group(f"{step}.{each}") for each in range(40)])
        text = generate_latest(collector).decode()
        counts = series(text, "collectives_total", "group", run_id="x" * MAX_LABEL_LENGTH)
        assert sum(counts.values()) == 40 * step
    assert len(counts) == MAX_GROUPS + 1 and counts["other"] == 200 - MAX_GROUPS


def test_hostile_names_stay_text(new_board, capsys):
    board = new_board(1, HOSTILE)
    board.publish(0, groups=[group(HOSTILE, op=HOSTILE, site=HOSTILE)])
    board.post("warning", kind=HOSTILE, culprit_ranks=[0], summary=HOSTILE)
    main(["status"])
    table = capsys.readouterr().out
    assert table.count(printable(HOSTILE)) == 6 and table.replace("\n", "").isprintable()
    assert status_of(board, capsys)["run_id"] == HOSTILE

    page = render(board)
    label = 'a"} 1\nfake_total{b="\\ \\x1b[2J\\u202e ../é'
    assert series(page, "collectives_total", "run_id", "group", "op") == {(label,) * 3: 1}
    assert series(page, "rank_suspect", "kind") == {"other": 1}
    promtool("check", "metrics", page=page)


@pytest.mark.parametrize(
    "text",
    [b'{"groups": [', b"[]", b'{"memory": "a"}', b'{"memory": NaN}', b"\xff", b"[" * 100_000],
    ids=["truncated", "not an object", "wrong type", "nan", "not text", "deep"],
)
def test_a_damaged_rank_does_not_hide_the_others(new_board, text):
    board = new_board(2)
    board.publish(0, text=text)
    board.publish(1, memory=5)
    (board.folder / "warning.json").write_bytes(text)
    (board.folder / "hccl-2").write_bytes(MAGIC)
    os.mkfifo(board.folder / "hccl-3")
    os.mkfifo(board.folder / "verdict.json")
    (board.folder / "hccl-4").symlink_to("hccl-1")
    page = render(board)
    assert list(series(page, "rank_up", "rank").values()) == [1, 1, 0, 0, 0]
    assert series(page, "memory_allocated_bytes", "rank") == {"1": 5}


def test_status_removes_the_boards_of_killed_jobs_only(new_board, capsys):
    killed, killed_early, starting, frozen = (new_board(ranks) for ranks in (1, 2, 2, 1))
    for board in (killed, killed_early, frozen):
        board.publish(0, silent=20)
    killed.leave()
    killed_early.leave()
    for board in (killed, killed_early, frozen):
        os.utime(board.folder, (0, 0))
    os.utime(starting.folder, (time.time() + 600,) * 2)
    assert status_of(killed, capsys) is None
    assert set(killed.folder.parent.iterdir()) == {starting.folder, frozen.folder}


def test_a_private_folder_that_is_a_link_is_left_alone(new_board, tmp_path, capsys):
    board = new_board(1)
    os.utime(board.folder, (0, 0))
    root = board.folder.parent.parent
    root.symlink_to(root.rename(tmp_path / "elsewhere"))
    main(["status"])
    assert f"ignoring {root}: it is a link" in capsys.readouterr().err
    assert board.folder.exists()


def test_status_watches_until_interrupted(new_board):
    board = new_board(1)
    board.publish(0, memory=1)
    with Program([*TORCH_NPU, "status", "--json", "--watch=0.05"]) as program:
        program.wait_for_output(board.job)
        board.publish(0, memory=987654321, serial=2)
        program.wait_for_output("987654321")
        assert json.loads(program.outcome().stdout.splitlines()[0])["jobs"]


def test_the_exporter_serves_every_job_and_keeps_recent_verdicts(new_board, tmp_path):
    first = new_board(1)
    gone, long_gone = new_board(1), new_board(1)
    verdicts = private_folder(tmp_path, "verdicts")
    dead = {"kind": "dead", "fatal": True, "culprit_ranks": [3]}
    for node in range(2):
        gone.post(f"{gone.job}-node{node}", verdicts, **dead)
    os.utime(long_gone.post("old", verdicts, **dead), (0, 0))
    (verdicts / "truncated.json").write_text("{")
    first.publish(0)
    with exporter(tmp_path) as port:
        assert first.run_id in series(fetch(port), "rank_up", "run_id", rank="0")
        # Not earlier: a board that stays without ranks is taken for a killed job's, and removed.
        namesake = new_board(1, first.run_id)
        namesake.publish(0)
        page = fetch(port)
    run_ids = series(page, "rank_up", "run_id", rank="0")
    assert {first.run_id, f"{first.run_id}/{namesake.job}"} <= set(run_ids)
    assert series(page, "rank_suspect", "rank", "kind", run_id=gone.run_id) == {("3", "dead"): 1}
    assert series(page, "incident", "fatal", run_id=gone.run_id) == {"true": 1}
    assert long_gone.run_id not in page
    promtool("check", "metrics", page=page)


def test_the_exporter_says_why_it_cannot_start(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["exporter", f"--port={taken.getsockname()[1]}"]) == 1
    assert "Address already in use" in capsys.readouterr().err
    assert main(["exporter", "--port=70000"]) == 2
    assert "--port: '70000' is not a port number" in capsys.readouterr().err


@contextlib.contextmanager
def serving(boards, warnings):
    listener = listen(None, 0)
    host, port = listener.getsockname()
    assert host == "127.0.0.1"
    with Server(listener, BoardCollector(boards), warnings.append) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield port
        finally:
            server.shutdown()


def test_a_failing_scrape_warns_and_an_idle_client_blocks_nobody():
    scrapes, warnings = [[]], []
    with serving(scrapes.pop, warnings) as port:
        with socket.create_connection(("127.0.0.1", port)):
            assert "torch_npu_rank_up" in fetch(port)
        with pytest.raises(urllib.error.HTTPError, match="500"):
            fetch(port)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(port, "/other")
        scrapes.append([])
        assert "torch_npu_rank_up" in fetch(port)
    assert len(warnings) == 1 and "a scrape failed: IndexError" in warnings[0]


@pytest.mark.parametrize(
    ("start", "status"),
    [(b"POST /metrics HTTP/1.0\r\n\r\n", b"501"), (b"GET /".ljust(65537, b"a"), b"414")],
    ids=["post", "oversized"],
)
def test_a_bad_request_is_refused(start, status):
    with serving(list, []) as port, socket.create_connection(("127.0.0.1", port), 60) as client:
        client.sendall(start)
        assert client.recv(99).split()[1] == status


def test_the_alert_rules_pass_their_unit_tests():
    promtool("check", "config", CHECKOUT / "deploy/prometheus.yml")
    promtool("test", "rules", CHECKOUT / "deploy/alerts_test.yml")
