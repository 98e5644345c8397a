"""However a script ends, its background save is committed or the process fails."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from programs import eventually, run_python, work_for

from multiproc.checkpoint.test_checkpoints import WhenWritten, names, numbers
from multiproc.harness import run_ranks
from torch_npu.distributed._checkpoint import at_exit, background
from torch_npu.distributed.checkpoint import CheckpointFolder


def once_awaited(me, checkpoints, then=lambda: None):
    """A state that rank 1 writes only when its script has come to wait for the save."""

    def is_awaited():
        return checkpoints._saving is not None and checkpoints._saving._is_awaited

    def hold():
        if me.rank == 1:
            eventually(is_awaited, "the script to wait for the save")
            then()

    return {**numbers(me, 0), f"{me.rank}": WhenWritten(hold)}


def terminate():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


def full_disk():
    raise OSError("No space left")


def is_committed(folder):
    # Not by the folder's listing: rank 0 may still be removing the ranks' reports.
    return (folder / "step-1" / ".metadata").is_file()


def exit_inside_the_block(me, folder):
    with pytest.raises(SystemExit), CheckpointFolder(folder) as checkpoints:
        checkpoints.save(once_awaited(me, checkpoints), 1, blocking=False)
        sys.exit(0)
    assert is_committed(folder)


def exception_on_one_rank(me, folder):
    try:
        with CheckpointFolder(folder) as checkpoints:
            checkpoints.save(once_awaited(me, checkpoints), 1, blocking=False)
            if me.rank == 0:
                raise KeyError
    except KeyError:
        assert is_committed(folder)


def two_signals_whose_handler_exits(me, folder):
    handled = []
    signal.signal(signal.SIGTERM, lambda *_: (handled.append(True), sys.exit(0)))

    def again():
        # Python sleeps through a signal that comes just before it blocks, so it may take another.
        eventually(lambda: len(handled) > 1 or terminate(), "the second signal's handler")

    with pytest.raises(SystemExit), CheckpointFolder(folder) as checkpoints:
        checkpoints.save(once_awaited(me, checkpoints, again), 1, blocking=False)
        signal.raise_signal(signal.SIGTERM)
    assert is_committed(folder)


def a_part_that_takes_longer_than_the_silence(me, folder):
    background._HEARTBEAT_SECONDS, background._HEARTBEAT_TIMEOUT_SECONDS = 0.02, 2
    with CheckpointFolder(folder) as checkpoints:
        checkpoints.save(once_awaited(me, checkpoints, lambda: work_for(3)), 1, blocking=False)
    background._HEARTBEAT_TIMEOUT_SECONDS = 30


def groups_destroyed_first(me, folder):
    with CheckpointFolder(folder.with_name("closed")) as closed:
        forgotten = CheckpointFolder(folder)
        for checkpoints in closed, forgotten:
            checkpoints.save(once_awaited(me, checkpoints), 1, blocking=False)
        dist.destroy_process_group()


@pytest.mark.both_drivers
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_background_save_is_committed(tmp_path):
    endings = [
        exit_inside_the_block,
        exception_on_one_rank,
        two_signals_whose_handler_exits,
        a_part_that_takes_longer_than_the_silence,
        groups_destroyed_first,
    ]

    def body(me):
        for each in endings:
            each(me, tmp_path / each.__name__)

    run_ranks(body, 2)
    for name in "closed", *(each.__name__ for each in endings):
        assert names(tmp_path / name) == ["step-1"]
        CheckpointFolder(tmp_path / name).load(state := {"numbers": torch.zeros(8)})
        assert state["numbers"].tolist() == list(range(8))


def test_a_failure_that_nobody_asked_for_fails_the_ranks(tmp_path):
    def body(me):
        checkpoints = CheckpointFolder(tmp_path)
        checkpoints.save(once_awaited(me, checkpoints, full_disk), 1, blocking=False)

    with pytest.raises(AssertionError, match=r"(?s)status 1.*step-1 was not saved.*No space left"):
        run_ranks(body, 2)


def test_a_stuck_disk_ends_the_wait(tmp_path):
    def body(me):
        checkpoints = CheckpointFolder(tmp_path)
        checkpoints.save({"stuck": WhenWritten(threading.Event().wait)}, 1, blocking=False)
        checkpoints._saving._timeout = 0.2
        with pytest.raises(TimeoutError, match=r"step-1 has made no progress for 0.2 s"):
            checkpoints.wait()
        assert not at_exit.unreported_saves
        checkpoints.save({"value": 1}, 1, blocking=False)

    run_ranks(body, 1)
    assert names(tmp_path) == ["step-1"]


def test_a_script_that_lost_a_save_cleans_up_and_then_fails(tmp_path):
    program = f"""
        import atexit, os, signal, sys
        from torch_npu.distributed.checkpoint import CheckpointFolder

        class FullDisk:
            def __deepcopy__(self, memo):
                return self
            def __reduce__(self):
                raise OSError("No space left")

        class Preempted:
            def state_dict(self):
                signal.raise_signal(signal.SIGTERM)
            load_state_dict = state_dict

        os.chdir({str(tmp_path)!r})
        log = open("log", "w")
        log.write("kept")
        atexit.register(print, "cleaned up")
        atexit.register(CheckpointFolder("late").save, {{"value": 1}}, 1, blocking=False)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with CheckpointFolder("full") as checkpoints:
            checkpoints.save({{"value": FullDisk()}}, 1, blocking=False)
            CheckpointFolder("cut").save({{"value": Preempted()}}, 2, blocking=False)
    """
    outcome = run_python(program, check=False)
    assert (outcome.status, outcome.stdout) == (1, "cleaned up\n"), str(outcome)
    assert "full/step-1 was not saved" in outcome.stderr and "No space left" in outcome.stderr
    assert "cut/step-2 was not saved" in outcome.stderr
    assert Path(tmp_path, "log").read_text() == "kept" and os.listdir(tmp_path / "late") == [
        "step-1"
    ]
