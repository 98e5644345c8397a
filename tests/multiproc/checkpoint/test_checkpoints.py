"""Distributed checkpoints, in jobs that have `hccl` and no other backend."""

import os
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from multiproc.harness import run_ranks
from multiproc.language_model import Run, assert_follows, batches, build, data_parallel, train
from torch_npu.distributed._checkpoint import background
from torch_npu.distributed.checkpoint import CheckpointFolder
from torch_npu.distributed.fsdp import fully_shard

STEPS = 4


class Training:
    """What a job saves: a model and its optimiser, sharded if there are ranks."""

    def __init__(self, me=None, mesh=None):
        self.model = build(layers=1)
        self.step = [data_parallel(me.rank, me.size)] if me else []
        for module in (*self.model.layers, self.model) if me else ():
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-4)

    def run(self, start, end):
        data = batches(STEPS)[start:end]
        return train(self.model, *self.step, optimizer=self.optimizer, data=data)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def assert_goes_on_from(step, training):
    unbroken = Training().run(0, STEPS)
    assert_follows(training.run(step, STEPS), Run(unbroken.losses[step:], unbroken.weights))


class WhenWritten:
    """A value that calls a function at the moment when the checkpoint's files are being written."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.action()
        return int, ()


def numbers(me, start):
    data = torch.arange(start, start + 8.0, device="npu")
    return {"numbers": distribute_tensor(data, init_device_mesh("npu", (me.size,)), [Shard(0)])}


def names(folder):
    return sorted(os.listdir(folder))


@pytest.fixture(scope="module")
def saved_on_8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")

    def body(me):
        training = Training(me)
        training.run(0, 2)
        dcp.save({"training": training}, checkpoint_id=folder / "stock")
        with CheckpointFolder(folder / "ours") as checkpoints:
            checkpoints.save({"training": training}, 2, blocking=False)
            training.run(2, 3)

    run_ranks(body, 8)
    return folder


@pytest.mark.parametrize("shape", [(4,), (2,), (2, 2)], ids=["4", "2", "HSDP"])
def test_save_on_8_ranks_and_resume_on_fewer(saved_on_8, shape):
    def body(me):
        mesh = init_device_mesh("npu", shape, mesh_dim_names=tuple("ab"[: len(shape)]))
        stock, ours = Training(me, mesh), Training(me, mesh)
        dcp.load({"training": stock}, checkpoint_id=saved_on_8 / "stock")
        assert_goes_on_from(2, stock)
        with CheckpointFolder(saved_on_8 / "ours") as checkpoints:
            assert_goes_on_from(checkpoints.load({"training": ours}), ours)

    run_ranks(body, torch.Size(shape).numel())


def test_resume_in_one_cpu_process(saved_on_8):
    def body(me):
        training = Training()
        with CheckpointFolder(saved_on_8 / "ours") as checkpoints:
            assert_goes_on_from(checkpoints.load({"training": training}), training)

    run_ranks(body, 1, init=False)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_training_goes_on_during_an_asynchronous_save(tmp_path, nodes):
    def body(me):
        training, trained = Training(me), threading.Event()
        training.run(0, 1)
        slow_disk = WhenWritten(lambda: me.rank == 0 or trained.wait(60))
        checkpoints = CheckpointFolder(tmp_path)
        checkpoints.save({"training": training, f"{me.rank}": slow_disk}, 1, blocking=False)
        assert_goes_on_from(1, training)
        assert "step-1" not in names(tmp_path)
        me.meet("looked")
        trained.set()
        assert_goes_on_from(checkpoints.load({"training": training}), training)
        checkpoints.close()

    run_ranks(body, 2, nodes=nodes)


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(tmp_path, victim, blocking):
    def killed_job(me):
        checkpoints = CheckpointFolder(tmp_path, keep=1)
        checkpoints.save(numbers(me, 10), 1)
        kill = WhenWritten(lambda: me.rank == victim and os.kill(os.getpid(), signal.SIGKILL))
        background._HEARTBEAT_TIMEOUT_SECONDS = 1
        error = RuntimeError if blocking else dcp.CheckpointException
        text = (
            f"culprit rank {victim}" if blocking else rf"Ranks \[.*{victim}.*\] have died.*step-2"
        )
        with pytest.raises(error, match=text):
            checkpoints.save({**numbers(me, 20), f"{me.rank}": kill}, 2, blocking=blocking)
            checkpoints.wait()

    def next_job(me):
        state = numbers(me, 0)
        with CheckpointFolder(tmp_path, keep=1) as checkpoints:
            step = checkpoints.load(state)
            checkpoints.save(numbers(me, 30), 2)
        return step, state["numbers"].full_tensor().tolist()

    run_ranks(killed_job, 3, killed=[victim])
    assert names(tmp_path)[:2] == ["step-1", "step-2.partial"] and names(
        tmp_path / "step-2.partial"
    )
    assert run_ranks(next_job, 2) == [(1, list(range(10, 18)))] * 2
    assert names(tmp_path) == ["step-2"]
    assert names(tmp_path / "step-2") == [".metadata", "__0_0.distcp", "__1_0.distcp"]


def test_a_kill_while_an_old_checkpoint_is_removed_leaves_no_half_of_it(tmp_path):
    def body(me):
        checkpoints = CheckpointFolder(tmp_path, keep=1)
        checkpoints.save({"value": 1}, 1)
        shutil.rmtree = lambda path: os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.save({"value": 2}, 2)

    def wait_for_the_kill(me):
        with pytest.raises(RuntimeError, match="culprit rank 0"):
            body(me)

    run_ranks(wait_for_the_kill, 2, killed=[0])
    assert names(tmp_path) == ["step-1.partial", "step-2"]


def test_a_new_optimizer_is_not_left_without_the_saved_moments(tmp_path):
    def body(me):
        trained, new = Training(), Training()
        with CheckpointFolder(tmp_path) as checkpoints:
            checkpoints.save({"optimizer": trained.optimizer}, 0)
            assert checkpoints.load({"optimizer": new.optimizer}) == 0
            trained.run(0, 1)
            checkpoints.save({"model": trained.model, "optimizer": trained.optimizer}, 1)
            state = {"model": new.model, "optimizer": new.optimizer}
            with pytest.raises(ValueError, match=r"for optimizer.state.0.exp_avg, .*step-1"):
                checkpoints.load(state)
            bare = {"optimizer": new.optimizer.state_dict()}
            with pytest.raises(ValueError, match=r"for optimizer.state.0.exp_avg, .* more of"):
                checkpoints.load(bare)
            get_optimizer_state_dict(new.model, new.optimizer)
            assert_goes_on_from(checkpoints.load(state), new)

    run_ranks(body, 1, init=False)


def test_mistakes_raise_on_every_rank_and_lose_nothing(tmp_path):
    folder = tmp_path / "my run [1] %s"
    (folder / "step-3").mkdir(parents=True)
    (folder / "step-3" / "notes.txt").write_text("not a checkpoint")
    (tmp_path / "file").touch()

    def full_disk():
        raise OSError("No space left")

    def body(me):
        state = numbers(me, 0)
        with pytest.raises(ValueError, match="keep must be an integer of at least 1, but got 0"):
            CheckpointFolder(folder, keep=0)
        with pytest.raises(NotADirectoryError), CheckpointFolder(tmp_path / "file") as wrong:
            wrong.save(state, 1)
        checkpoints = CheckpointFolder(folder, keep=2)
        assert checkpoints.latest() is None
        with pytest.raises(FileNotFoundError, match="has no checkpoint"):
            checkpoints.load(state)
        with pytest.raises(FileExistsError, match="step-3 exists"):
            checkpoints.save(state, 3)
        for step in (8, 9, 10):
            checkpoints.save(numbers(me, step), step)
        for step in (5, 10):
            with pytest.raises(FileExistsError, match="step-10 exists"):
                checkpoints.save(state, step)
        for step in (-1, "11", 11.0):
            with pytest.raises(ValueError, match="step must be an integer"):
                checkpoints.save(state, step)
        with pytest.raises(ValueError, match=r"different steps: \[11, 12\]"):
            checkpoints.save(state, 11 + me.rank)
        with pytest.raises(ValueError, match="with blocking=False, and others are not"):
            checkpoints.save(state, 11, blocking=me.rank == 0)
        with pytest.raises(ValueError, match=r"'nested.pair' is a tuple that holds DTensors"):
            checkpoints.save({"nested": {"pair": (state["numbers"], 1)}}, 11)
        with pytest.raises(FileNotFoundError, match=r"no step 8, only \[9, 10\]"):
            checkpoints.load(state, 8)
        failing = WhenWritten(lambda: me.rank == 1 and full_disk())
        checkpoints.save({**state, f"{me.rank}": failing}, 11, blocking=False)
        with pytest.raises(dcp.CheckpointException, match="No space left"):
            checkpoints.wait()
        assert checkpoints.latest() == 10
        assert checkpoints.load(state, 9) == state["numbers"].full_tensor()[0] == 9
        checkpoints.close()
        with pytest.raises(ValueError, match="has been closed"):
            checkpoints.latest()

    run_ranks(body, 2)
    left = [name for name in names(folder) if not name.startswith("step-11.reports-")]
    assert left == ["step-10", "step-11.partial", "step-3", "step-9"]


def test_ranks_may_hold_different_entries_and_change_them_between_saves(tmp_path):
    def body(me):
        def stage(value, *extra):
            return {"model": {f"layer{each}": torch.tensor(value) for each in (me.rank, *extra)}}

        with CheckpointFolder(tmp_path) as checkpoints:
            for step, extra in enumerate([(), (), [2] * me.rank]):
                checkpoints.save(stage(step, *extra), step, blocking=False)
            state = stage(-1)
            for step in 0, 1:
                checkpoints.load(state, step)
                assert state == stage(step)
            with pytest.raises(ValueError, match=r"no place for model.layer2 of"):
                checkpoints.load(state)
            checkpoints.load(state := stage(-1, 2))
            assert state == stage(2, 2)

    run_ranks(body, 2)
