"""What the watchdog leaves for people and tools, and what it does to a process after a verdict."""

import json
import os
import pickle
import re
import stat
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from programs import (
    Program,
    eventually,
    quiet_period,
    run,
    stall_until_killed,
    torchrun,
    wait_for_exit,
)

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from multiproc.verdicts import (
    await_fatal_verdict,
    die,
    error_of,
    gist,
    incidents,
    ones,
    set_timeout,
    state_of,
    stderr_so_far,
)
from torch_npu._C._distributed_c10d import _dump_hccl_trace, _dump_hccl_trace_json, _set_label
from torch_npu.cli import main
from torch_npu.distributed import watchdog
from torch_npu_watchdog.rank import job


def disagree(me, group=None):
    me.meet("about to disagree")  # The verdict waits only briefly for a late rank's vote.
    return error_of(lambda: dist.all_reduce(ones(5 if me.rank == 2 else 4), group=group))


def test_each_node_has_the_whole_verdict_and_explain_repeats_it(env, tmp_path, capsys):
    def body(me):
        seen = []
        watchdog.on_incident(lambda _: 1 / 0)
        watchdog.on_incident(seen.append)
        error = disagree(me)
        eventually(lambda: seen, "the callback")
        assert seen[0]["summary"] == watchdog.status()["incident"]["summary"]
        me.meet("told")
        return error, stderr_so_far()

    errors, logs = zip(*run_ranks(body, 3, nodes="aab", env=env), strict=True)
    files = sorted(tmp_path.glob("incident-*.json"))
    assert len(files) == 2
    for file, log in zip(files, (logs[0] + logs[1], logs[2]), strict=True):
        stored = json.loads(file.read_text())
        assert (stored["schema"], stored["fatal"], stored["culprit_ranks"]) == (1, True, [2])
        assert log.count(stored["report"]) == 1
        assert all(error.startswith(stored["report"]) for error in errors)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert main(["explain", "--json", str(file)]) == 0
        assert json.loads(capsys.readouterr().out)["report"] == stored["report"]
    assert str(files[0]) in errors[0] and str(files[1]) in errors[2]


def test_torchfrtrace_reads_the_dumps_of_a_failure(env, tmp_path):
    def body(me):
        assert_group_works()
        dist.all_gather_single(ones(12), ones())
        error_of(lambda: dist.broadcast(ones(), 0) if me.rank == 2 else dist.all_reduce(ones()))

    run_ranks(body, 3, env=env | {"TORCH_HCCL_DEBUG_INFO_TEMP_FILE": f"{tmp_path}/dumps/rank_"})
    outcome = run([Path(sys.executable).with_name("torchfrtrace"), tmp_path / "dumps"])
    text = outcome.stdout + outcome.stderr
    assert "COLLECTIVE_TYPE_MISMATCH" in text, text
    assert re.findall(r"sequence number: (\d+)", text) == ["3"], text


DISAGREEMENTS = {
    "root": lambda odd: dist.broadcast(ones(), int(odd)),
    "reduction": lambda odd: dist.all_reduce(
        ones(), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
    ),
    "split": lambda odd: dist.all_to_all_single(ones(6), ones(6), None, [3, 1, 2] if odd else None),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_the_dumps_alone_show_any_disagreement(env, tmp_path, capsys, case):
    run_ranks(lambda me: error_of(lambda: DISAGREEMENTS[case](me.rank == 2)), 3, env=env)
    assert main(["explain", *map(str, tmp_path.glob("trace-*"))]) == 0
    assert gist(capsys.readouterr().out) == ("mismatch", [2])


def test_status_files_blame_no_rank_that_waits_for_a_transfer(env, tmp_path, capsys):
    def body(me):
        dist.barrier()
        me.meet("healthy")
        set_timeout(1)
        if me.rank == 2:
            await_fatal_verdict()
        error_of(lambda: dist.recv(ones(), 2) if me.rank == 1 else dist.barrier())

    folder = tmp_path / "status"
    env |= {"TORCH_HCCL_STATUS_SAVE_ENABLE": "1", "TORCH_HCCL_STATUS_SAVE_PATH": str(folder)}
    run_ranks(body, 3, env=env)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    assert main(["explain", "--json", str(folder)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["culprit_ranks"], report["suspect_ranks"]) == ([2], [1])


def test_the_recorder_is_a_ring_and_is_dumped_on_request(tmp_path):
    def body(me):
        _set_label("warm-up")
        for count in range(1, 8):
            dist.all_reduce(ones(count))
        assert _set_label("") == "warm-up"
        torch.npu.synchronize()
        if me.rank == 1:
            me.wait_for("dumped")
        work = dist.barrier(async_op=True)
        if me.rank == 0:
            entries = pickle.loads(watchdog.dump(tmp_path / "a b" / "dump").read_bytes())["entries"]
            assert [each["input_sizes"] for each in entries] == [[[6]], [[7]], []]
            assert [each["label"] for each in entries] == ["warm-up", "warm-up", ""]
            assert [each["collective_seq_id"] for each in entries] == [6, 7, 8]
            assert entries[0]["frames"][0]["name"] == "body"
            (active,) = json.loads(_dump_hccl_trace_json(onlyActive=True))["entries"]
            assert active["profiling_name"] == "hccl:barrier" and not active["retired"]
            assert not pickle.loads(_dump_hccl_trace(includeCollectives=False))["entries"]
            (tmp_path / "trigger0.pipe").write_text("1")
            eventually((tmp_path / "rank_0").exists, "the dump")
            me.announce("dumped")
        work.wait()

    env = {
        "TORCH_HCCL_TRACE_BUFFER_SIZE": "3",
        "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": f"{tmp_path}/rank_",
        "TORCH_HCCL_DEBUG_INFO_PIPE_FILE": f"{tmp_path}/trigger",
    }
    run_ranks(body, 2, env=env)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b", "rank_0"]


def test_the_status_file_has_the_last_operation_and_the_error(env, tmp_path):
    def body(me):
        pair = dist.new_group([0, 1])
        if me.rank < 2:
            dist.broadcast(ones(), 0, pair)
        disagree(me)

    env |= {"TORCH_HCCL_STATUS_SAVE_ENABLE": "1", "TORCH_HCCL_STATUS_SAVE_PATH": str(tmp_path)}
    run_ranks(body, 3, env=env | {"MASTER_ADDR": "../node/a"})
    (file,) = tmp_path.glob("torch_hccl_status-0_..-node-a_0_3_*.log")
    status = json.loads(file.read_text())
    assert status["is_master"] and gist(status["exception_message"]) == ("mismatch", [2])
    assert status["last_comm_op"] == [
        {"seq": 1, "op_type": "ALLREDUCE", "pg_id": "0", "comm_ids": "all", "status": "start"},
        {"seq": 1, "op_type": "BROADCAST", "pg_id": "1", "comm_ids": "0 1", "status": "end"},
    ]


@pytest.mark.parametrize("trouble", ["read-only", "full"])
def test_an_unusable_incident_folder_only_warns(env, tmp_path, trouble):
    # Root may write anywhere, so the folder lies on a file system that refuses everybody.
    if trouble == "read-only":
        env["TORCH_NPU_INCIDENT_DIR"] = "/proc/self/incidents"
    else:
        if os.geteuid() != 0 and not os.environ.get("CI"):
            pytest.skip("mounting a small file system needs root")
        run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", tmp_path])
        (tmp_path / "filler").write_bytes(bytes(4096))

    def body(me):
        assert_group_works()
        assert gist(disagree(me)) == ("mismatch", [2])
        me.meet("told")
        return stderr_so_far()

    try:
        assert "could not write the incident file" in "".join(run_ranks(body, 3, env=env))
        assert {path.name for path in tmp_path.iterdir() if path.is_file()} <= {"filler"}
    finally:
        if trouble == "full":
            run(["umount", tmp_path])


def test_names_stay_text(env, tmp_path):
    name = '../$(x) "a"\n\x1b[2J'

    def body(me):
        _set_label(name)
        return disagree(me)

    errors = run_ranks(body, 3, env=env | {"TORCHELASTIC_RUN_ID": name})
    assert all(r'"a"\n\x1b[2J' in error and "\x1b" not in error for error in errors)
    assert [each["run_id"] for each in incidents(tmp_path)] == [name]


def test_boards_are_private_and_none_outlives_its_job():
    def board():
        assert stat.S_IMODE(job.current().board.parent.parent.stat().st_mode) == 0o700
        return job.current().board

    def killed(me):
        me.meet("healthy")
        if me.rank == 1:
            die()
        error_of(dist.barrier)
        return board()

    for folder in run_ranks(killed, 2, killed=[1])[0], run_ranks(lambda me: board(), 1)[0]:
        eventually(lambda: not folder.exists(), "the board to go")  # noqa: B023
    # What a job leaves if its monitor is killed with its ranks. The next job removes it.
    folder.mkdir()
    (folder / "hccl-0").touch()
    os.utime(folder, (1, 1))
    run_ranks(lambda me: eventually(lambda: not folder.exists(), "the old board to go"), 1)


def test_a_rank_that_ignores_the_verdict_is_terminated_after_the_grace_period(env):
    def body(me):
        me.store.set(f"pid{me.rank}", str(os.getpid()))
        disagree(me)
        if me.rank == 0:
            stall_until_killed()
        if me.rank == 1:
            dist.destroy_process_group()
        wait_for_exit(int(me.store.get("pid0")))
        quiet_period(0.5)  # The others' grace period ends at about the same time.
        return "spared"

    def with_own_mode(me):
        os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"] = "0" if me.rank == 2 else "1"
        torch.npu.set_device(me.rank)
        me.init()
        return body(me)

    env["TORCH_HCCL_GRACE_PERIOD_SEC"] = "1"
    assert run_ranks(with_own_mode, 3, env=env, init=False, killed=[0])[1:] == ["spared"] * 2


def test_a_job_can_start_over_after_a_verdict(env, tmp_path):
    def body(me):
        disagree(me)
        dist.destroy_process_group()
        me.init()
        assert_group_works()
        assert watchdog.status()["incident"] is None
        me.meet("healthy again")
        return gist(disagree(me))

    assert run_ranks(body, 3, env=env) == [("mismatch", [2])] * 3
    assert len({each["job"] for each in incidents(tmp_path)}) == 2


def test_status_describes_the_ranks_of_the_node():
    def body(me):
        data = ones(1 << 20)
        dist.all_reduce(data)
        torch.npu.synchronize()
        ranks, own = watchdog.status()["ranks"], state_of(me.rank)
        assert (own["pid"], own["memory"]) == (os.getpid(), torch.npu.memory_allocated())
        assert own["groups"][0]["queues"][0]["completed"] == 1
        me.meet("looked")
        return [each["rank"] for each in ranks]

    assert run_ranks(body, 3, nodes="aab") == [[0, 1], [0, 1], [2]]


def test_settings():
    def body(me):
        torch.npu.set_device(0)
        os.environ["TORCH_HCCL_STALL_WARN_SEC"] = "soon"
        with pytest.raises(RuntimeError, match="TORCH_HCCL_STALL_WARN_SEC='soon' is not valid"):
            me.init()
        os.environ |= {"TORCH_HCCL_STALL_WARN_SEC": " 2.5\r", "TORCH_NPU_WATCHDOG": " Off "}
        me.init()
        with pytest.raises(RuntimeError, match="No watchdog is running"):
            watchdog.status()

    run_ranks(body, 1, init=False)


JOB = """
import os, signal, sys, torch, torch.distributed as dist
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
dist.barrier()
print("training", flush=True)
if sys.argv[1] == "crash" and dist.get_rank() == 1:
    raise ValueError("a bad sample")
while True:  # Until torchrun ends it.
    signal.pause()
"""


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_torchruns_sigterm_waits_for_a_verdict_and_is_none_itself(env, tmp_path, ending):
    (script := tmp_path / "job.py").write_text(JOB)
    with Program(torchrun(2, script, ending), env) as program:
        program.wait_for_output("training", 2)
        if ending == "stop":
            program.process.terminate()
        outcome = program.wait(60)
    assert "forcefully" not in outcome.stderr
    found = [(each["kind"], each["culprit_ranks"]) for each in incidents(tmp_path)]
    assert found == ([("dead", [1])] if ending == "crash" else []), str(outcome)
    last_line = outcome.stderr.splitlines()[-1]
    assert last_line.startswith("dead: culprit rank 1 exited") == (ending == "crash"), str(outcome)
    assert all("ValueError: a bad sample" in each["report"] for each in incidents(tmp_path))
