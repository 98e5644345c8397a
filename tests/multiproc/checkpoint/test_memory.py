"""`MemoryCheckpoint` from one job to the next, on nodes whose keepers this process runs."""

import os
import signal
import subprocess
import uuid
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from multiproc.checkpoint.test_checkpoints import Training, assert_goes_on_from
from multiproc.harness import run_ranks
from torch_npu.distributed import _keeper
from torch_npu.distributed._checkpoint import snapshot
from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint
from torch_npu_watchdog import local_sockets


@pytest.fixture
def on(env):
    """Runs a job with each rank on the node of that letter. A new letter is an empty node."""
    prefix, started = uuid.uuid4().hex, set()

    def on(letters, body, **options):
        for letter in set(letters) - started:
            _keeper.Keeper().serve(local_sockets.listen(prefix + letter))
            started.add(letter)

        def placed(me):
            letter = letters[me.rank]
            os.environ[_keeper.VARIABLE] = prefix + letter
            os.environ["LOCAL_WORLD_SIZE"] = str(letters.count(letter))
            return body(me)

        return run_ranks(placed, len(letters), env=env | options.pop("env", {}), **options)

    return on


def state_at(me, step):
    return {"weights": torch.full((1000,), 100.0 * step + me.rank, device="npu")}


def saving(*steps, folder=None):
    def body(me):
        with MemoryCheckpoint(folder and CheckpointFolder(folder)) as memory:
            for step in steps:
                memory.save(state_at(me, step), step)
            memory.wait()

    return body


def resume(me):
    with MemoryCheckpoint() as memory:
        step = memory.load(state := state_at(me, -1))
        assert torch.equal(state["weights"].cpu(), state_at(me, step)["weights"].cpu())
        return step


@pytest.mark.both_drivers
def test_fsdp2_goes_on_after_each_node_is_lost_in_turn(on):
    def first(me):
        with MemoryCheckpoint() as memory:
            training = Training(me)
            for step in (1, 2):
                training.run(step - 1, step)
                memory.save({"training": training}, step, blocking=step == 2)

    def only_load(me):
        with MemoryCheckpoint() as memory:
            return memory.load({"training": Training(me)})

    def last(me):
        with MemoryCheckpoint() as memory:
            training = Training(me)
            assert memory.load({"training": training}) == 2
            assert_goes_on_from(2, training)

    on("ab", first)
    assert on("cb", only_load) == [2, 2]
    on("cd", last)


def test_a_sharded_tensor_is_restored_and_another_sharding_is_refused(on, tmp_path):
    def body(me):
        places = [f"rank:{rank}/npu:{rank}" for rank in range(me.size)]
        older = sharded_tensor.ones(ChunkShardingSpec(0, places), 4, 2)
        mesh, whole = init_device_mesh("npu", (me.size,)), torch.ones(2, 2)
        with MemoryCheckpoint(folder := CheckpointFolder(tmp_path / "saved"), every=1) as memory:
            memory.save({"older": older, "newer": distribute_tensor(whole, mesh, [Shard(0)])}, 1)
            older.local_tensor().zero_()
            memory.load({"older": older})
            with pytest.raises(ValueError, match="Only a CheckpointFolder can change the sharding"):
                memory.load({"newer": distribute_tensor(whole, mesh, [Shard(1)])})
        assert older.local_tensor().sum().item() == 4
        older.local_tensor().zero_()
        folder.load({"older": older})
        return older.local_tensor().sum().item()

    assert on("aa", body) == [4, 4]


@pytest.mark.both_drivers
def test_the_folder_gets_the_last_steps_shards_from_memory(on, tmp_path):
    def body(me):
        mesh, whole = init_device_mesh("npu", (me.size,)), torch.arange(8.0).view(4, 2)
        with MemoryCheckpoint(folder := CheckpointFolder(tmp_path / "saved")) as memory:
            memory.save(saved := {"weights": distribute_tensor(whole, mesh, [Shard(0)])}, 1)
            saved["weights"].zero_()
        assert folder.load(saved) == 1
        assert torch.equal(saved["weights"].full_tensor().cpu(), whole)

    on("aa", body)


def test_a_sigterm_that_ends_a_dataloaders_worker_too_still_writes_the_step(on, tmp_path):
    def body(me):
        signal.signal(signal.SIGTERM, lambda *_: None)
        with MemoryCheckpoint(CheckpointFolder(tmp_path / "saved")) as memory:
            batches = iter(
                torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork")
            )
            next(batches)
            os.kill(os.getpid(), signal.SIGTERM)
            (child,) = batches._workers
            subprocess.run(["sh", "-c", f"kill {child.pid}"], check=True)  # Not from its parent.
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            memory.save(state_at(me, 1), 1)

    on("a", body)
    assert os.listdir(tmp_path / "saved") == ["step-1"]


def test_nodes_of_unequal_size_may_change_places(on):
    on("aaab", saving(1, 2, 3))
    assert on("bccc", resume) == [3] * 4
    assert on("cccd", resume) == [3] * 4


def test_a_kill_in_the_middle_of_a_save_leaves_the_step_before(on):
    def body(me):
        with MemoryCheckpoint() as memory:
            for step in (1, 2):
                memory.save(state_at(me, step), step)
            if me.rank == 1:
                as_tensor = snapshot._as_tensor

                def die(*arguments):
                    as_tensor(*arguments).fill_(-1)
                    me.wait_for("saved")
                    os.kill(os.getpid(), signal.SIGKILL)

                snapshot._as_tensor = die
            memory.save(state_at(me, 3), 3)
            me.announce("saved")
            with pytest.raises(dist.DistBackendError, match="dead: culprit rank 1"):
                memory.wait()

    on("aa", body, killed=[1])
    assert on("aa", resume) == [2, 2]


def test_it_falls_back_on_the_folder_if_a_part_and_its_copy_are_lost(on, tmp_path):
    def state(me, step):
        return {f"rank {me.rank}": state_at(me, step)}

    def first(me):
        memory = MemoryCheckpoint(CheckpointFolder(tmp_path / "saved"), every=2)
        for step in (1, 2, 3):  # It fails before it can close.
            memory.save(state(me, step), step, blocking=True)

    def second(me):
        with MemoryCheckpoint(CheckpointFolder(tmp_path / "saved")) as memory:
            with pytest.warns(UserWarning, match="Step 3 in memory .* The folder has step 2"):
                assert memory.latest() == 2
            memory.load(loaded := state(me, -1))
            return loaded[f"rank {me.rank}"]["weights"][0].item()

    on("abc", first)
    assert on("dec", second) == [200, 201, 202]


def test_one_ranks_sigterm_has_all_write_the_step_and_then_ends_it(on, tmp_path):
    def body(me):
        with MemoryCheckpoint(CheckpointFolder(tmp_path / "saved")) as memory:
            memory.save(state_at(me, 1), 1)
            if me.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            memory.save(state_at(me, 2), 2)
            return "alive"

    assert on("aa", body, killed=[1]) == ["alive", None]
    assert os.listdir(tmp_path / "saved") == ["step-2"]


@pytest.mark.parametrize("check", [{"NPU_ASD_CONFIG": "enable:true"}, {"NPU_ASD_ENABLE": "1"}])
def test_no_step_is_saved_after_one_ranks_gradient_spike(on, check):
    def body(me):
        layer = torch.nn.Linear(4, 4).npu()
        with MemoryCheckpoint() as memory, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for step in range(1, 15):
                scale = 1e20 if (step, me.rank) == (13, 1) else 1.0
                layer(torch.ones(4, device="npu") * scale).sum().backward()
                memory.save(state_at(me, step), step)
        return [str(each.message)[:64] for each in said if "not saved" in str(each.message)]

    said = ["Step 13 is not saved, because of suspected corruption on rank 1."]
    assert on("aa", body, env=check) == [said, said]
    assert on("aa", resume) == [12, 12]


def test_the_step_before_a_nan_is_not_resumed(on):
    def body(me):
        with pytest.raises(dist.DistBackendError), MemoryCheckpoint() as memory:
            for step in (1, 2):
                memory.save(state_at(me, step), step, blocking=True)
            me.meet("saved")
            dist.all_reduce(data := torch.tensor([1.0, torch.nan][me.rank], device="npu"))
            data.item()

    on("ab", body, env={"TORCH_HCCL_NAN_CHECK": "1"})
    assert on("ac", resume) == [1, 1]


def test_a_step_with_a_mismatch_that_completed_is_not_saved(on):
    def body(me):
        me.init("gloo")
        with MemoryCheckpoint() as memory:
            memory.save(state_at(me, 1), 1)
            with pytest.raises(dist.DistBackendError, match="mismatch"):
                dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][me.rank]))
                memory.save(state_at(me, 2), 2)

    on("aa", body, init=False, env={"TORCH_NPU_WATCHDOG": "all"})
    assert on("aa", resume) == [1, 1]


def test_a_copy_that_cannot_be_sent_raises(on):
    def body(me):
        with MemoryCheckpoint() as memory:
            memory.save(state_at(me, 1), 1, blocking=True)
            assert memory._replicas._copies.receiver.host == "127.0.0.1"
            assert memory.latest() == 1
            if me.rank == 1:
                memory._replicas._copies.close()
            me.meet("closed")
            with pytest.raises(dist.DistNetworkError, match="Rank 0 could not copy a checkpoint"):
                memory.save(state_at(me, 2), 2, blocking=True)

    on("ab", body)
