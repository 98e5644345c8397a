"""PyTorch's async_save, in jobs that have `hccl` and no other backend."""

import threading

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers


def listeners():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


@pytest.mark.parametrize("watchdog", ["1", "all"])
def test_it_runs_between_the_collectives_of_training(tmp_path, watchdog):
    def body(me):
        class LatePlanner(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                assert me.rank == 0 or trained.wait(60)
                return super().create_local_plan()

        mesh, before, saved = init_device_mesh("npu", (2,)), listeners(), []
        state = {"numbers": distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])}
        for step in range(2):
            trained = threading.Event()
            saving = dcp.async_save(
                state, checkpoint_id=tmp_path / str(step), planner=LatePlanner()
            )
            dist.all_reduce(ones := torch.ones(1, device="npu"))
            state["numbers"] += ones.item()
            trained.set()
            saving.result(60)
        assert [each.ip for each in listeners() - before] == ["127.0.0.1"]
        for step in range(2):
            dcp.load(state, checkpoint_id=tmp_path / str(step))
            saved.append(state["numbers"].full_tensor().tolist())
        return saved

    results = run_ranks(body, 2, env={"TORCH_NPU_WATCHDOG": watchdog})
    assert results == [[[0, 1, 2, 3], [2, 3, 4, 5]]] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_it_needs_only_the_ranks_that_save(tmp_path):
    def body(me):
        pair = dist.new_group([1, 2])
        state = {f"of {me.rank}": torch.full([2], me.rank + 1.0, device="npu")}
        options = {"process_group": pair} if me.rank else {"no_dist": True}
        dcp.async_save(state, checkpoint_id=tmp_path / str(bool(me.rank)), **options).result(60)
        dist.barrier(dist.new_group())

    run_ranks(body, 3)
    for folder, expected in {"False": {"of 0": 1}, "True": {"of 1": 2, "of 2": 3}}.items():
        state = {name: torch.zeros(2) for name in expected}
        dcp.load(state, checkpoint_id=tmp_path / folder, no_dist=True)
        assert {name: each[1].item() for name, each in state.items()} == expected


def test_a_group_with_a_cpu_backend_is_used_as_it_is(tmp_path):
    def body(me):
        gloo = dist.new_group(backend="gloo")
        before, state = listeners(), {"ones": torch.ones(2, device="npu")}
        dcp.async_save(state, checkpoint_id=tmp_path, process_group=gloo).result(60)
        return listeners() - before

    assert run_ranks(body, 2) == [set(), set()] and (tmp_path / ".metadata").exists()
