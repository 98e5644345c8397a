"""Stopping, repairing and restarting devices, and rebuilding groups behind their objects."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from programs import CHECKOUT, quiet_period
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_npu
from multiproc.examples.running import run_example_on_ranks
from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from multiproc.verdicts import await_blocked, error_of, gist, incidents, ones, set_timeout
from torch_npu.distributed import watchdog
from torch_npu.npu import _recovery

pytestmark = pytest.mark.both_drivers

EXAMPLE = CHECKOUT / "examples" / "recover_in_process.py"
ON_HOST = os.environ["TORCH_NPU_DRIVER"] == "host"


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def plant_memory_error(device, after=0):
    """Before the first use of a device. It strikes soon in `spin`, unless `after` is given."""
    if ON_HOST:
        os.environ["TORCH_NPU_FAULTS"] = f"uce:device={device},after={after or 200}"
    elif int(os.environ["RANK"]) == device:
        os.environ["CANN_DOUBLE_INJECT"] = f"task:aclnnMm=507053@{after or 1}"


def spin(matrix):
    """Writes to `matrix` until the device fails."""
    factor = torch.ones_like(matrix)
    for _ in range(1000):
        torch.mm(factor, factor, out=matrix)
        torch.npu.synchronize()


def recover(me, **options):
    assert torch.npu.stop_device(me.rank) == 0
    torch.npu.restart_device(me.rank, **options)
    assert dist.reinit_process_group() is dist.group.WORLD


def test_a_job_without_hccl_is_told_that_nothing_was_rebuilt():
    def body(me):
        me.init("gloo")
        with pytest.raises(ValueError, match="does not use hccl"):
            dist.reinit_process_group()

    run_ranks(body, 1, init=False)


def test_a_group_inside_pytorchs_debug_wrapper_is_rebuilt():
    def body(me):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        torch.npu.set_device(me.rank)
        me.init()
        assert backend_of().wrapped_pg
        recover(me)
        dist.all_reduce(data := ones(1))
        assert data.item() == 2

    run_ranks(body, 2, init=False)


@pytest.mark.parametrize("nodes", ["aaa", "abb"])
def test_a_memory_error_is_a_verdict_and_the_job_goes_on_and_is_judged_again(env, tmp_path, nodes):
    def body(me):
        plant_memory_error(1)
        torch.npu.set_device(me.rank)
        me.init()
        pair, unused = dist.new_group([0, 1]), dist.new_group()
        matrix = torch.zeros(8, 8, device="npu")
        assert_group_works()
        assert torch.npu.check_uce_in_memory(me.rank) == 0
        me.meet("healthy")
        with pytest.raises(RuntimeError, match="UCE ERROR") as first:
            spin(matrix) if me.rank == 1 else dist.all_reduce(ones())
            torch.npu.synchronize()

        assert torch.npu.stop_device(me.rank) == 0
        with pytest.raises(RuntimeError, match=r"(?s)FORCE STOP.*ERR00100"):
            (matrix + 1).cpu()
        place = torch_npu.npu.utils.check_uce_in_memory(me.rank)
        ranges = torch.npu._get_uce_addr()
        torch.npu.restart_device(me.rank)
        if me.rank == 1 and ON_HOST:
            assert ranges == [{"ptr": matrix.data_ptr(), "size": 256}] and matrix.isnan().all()
        assert torch.npu.check_uce_in_memory(me.rank) == 0
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(ones())

        dist.reinit_process_group()
        for group in (None, unused, *([pair] if me.rank < 2 else [])):
            assert_group_works(group)
        assert watchdog.status()["incident"] is None
        me.meet("recovered")
        second = error_of(lambda: dist.all_reduce(ones(8 if me.rank == 2 else 4), group=unused))
        dist.reinit_process_group(rebuild_link=False)  # No device has failed this time.
        assert_group_works(unused)
        return str(first.value), place, second

    results = run_ranks(body, 3, nodes=nodes, env=env, init=False)
    firsts, places, seconds = zip(*results, strict=True)
    assert gist(firsts[0]) == gist(firsts[2]) == ("device_error", [1])
    assert places == (0, 3, 0)
    assert all(gist(error) == ("mismatch", [2]) for error in seconds), seconds
    assert {each["kind"] for each in incidents(tmp_path)} == {"device_error", "mismatch"}


def test_another_thread_stops_a_blocked_rank_and_nobody_is_blamed(env, tmp_path):
    def body(me):
        assert_group_works()
        me.meet("connected")
        if me.rank == 0:
            work = dist.all_reduce(data := ones(), async_op=True)
            with ThreadPoolExecutor() as monitor:
                status = monitor.submit(lambda: (await_blocked(0), torch.npu.stop_device(0)))
                with pytest.raises(RuntimeError, match="FORCE STOP"):
                    work.wait()
                    data.cpu()
            assert status.result()[1] == 0
            torch.npu.restart_device(0)
            assert work.wait()  # The restart has given its output up.
            me.announce("restarted")
        me.wait_for("restarted")
        recover(me)
        assert_group_works()

    run_ranks(body, 2, env=env)
    assert incidents(tmp_path) == []


def test_ddp_fsdp2_and_meshes_keep_their_groups():
    def body(me):
        torch.manual_seed(0)
        mesh = init_device_mesh("npu", (2, 1), mesh_dim_names=("data", "tensor"))
        plain = nn.Linear(4, 4).npu()
        sharded = nn.Linear(4, 4).npu()
        sharded.load_state_dict(plain.state_dict())
        fully_shard(sharded, mesh=mesh["data"])
        sharded._set_unshard_async_op(True)
        replicated = nn.parallel.DistributedDataParallel(plain)

        def gradients():
            for model in (replicated, sharded):
                model.zero_grad()
                model(ones() * (me.rank + 1)).sum().backward()
            return plain.weight.grad.tolist(), sharded.weight.grad.full_tensor().tolist()

        expected = ([[1.5] * 4] * 4,) * 2
        assert gradients() == expected
        me.meet("trained")
        if me.rank == 0:
            sharded.unshard(async_op=True)  # The other rank never comes.
            torch.npu.stop_device(0)
        me.meet("stopped")
        torch.npu.stop_device(me.rank)
        torch.npu.restart_device(me.rank)
        for group in (mesh.get_group("tensor"), mesh.get_group("data"), None):  # In any order.
            dist.reinit_process_group(group)
        sharded.reset_iter_state()
        assert gradients() == expected

        me.meet("trained again")
        hook = plain.weight.register_hook(lambda _: torch.npu.stop_device(me.rank) or None)
        with pytest.raises(RuntimeError, match="FORCE STOP"):
            gradients()
        hook.remove()
        recover(me)
        replicated._update_process_group(replicated.process_group)
        assert gradients() == gradients() == expected

    run_ranks(body, 2)


def test_the_methods_of_the_backend(env, tmp_path):
    def body(me):
        group = dist.new_group()
        backend = backend_of(group)
        assert_group_works(group)
        backend.clear_workmeta_list()
        backend._delete_tcpstore_key()
        me.meet("used")
        backend.abort_hccl_comm("a test")
        assert_group_works(group)  # Its next use rebuilds it.
        backend.resume_hccl_comm(me.rank)
        assert backend._get_sequence_number_for_group() == 0
        assert dist.reinit_process_group(group) is group
        backend_of().abort_hccl_comm("a test")
        assert_group_works()
        assert_group_works(group)
        with pytest.raises(RuntimeError, match=r"1 \(run\) or 2 \(stop\)"):
            backend.set_watchdog_status(0)
        with pytest.raises(TypeError, match="process group"):
            dist.reinit_process_group("0")
        with pytest.raises(ValueError, match="does not use hccl"):
            dist.reinit_process_group(dist.new_group(backend="gloo"))

        me.meet("rebuilt")
        if me.rank == 0:
            backend.set_watchdog_status(2)
            set_timeout(0.1, group)
            work = dist.all_reduce(ones(), group=group, async_op=True)
            with pytest.raises(RuntimeError, match="under way"):
                backend.clear_workmeta_list()
            quiet_period(0.5)  # Past the timeout.
            assert not work.is_completed() and incidents(tmp_path) == []
            backend.set_watchdog_status(1)
            assert gist(error_of(work.wait)) == ("stalled", [1])
        me.meet("judged")
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="cannot be rebuilt"):
            backend.resume_hccl_comm(me.rank)
        with pytest.raises(ValueError, match="init_process_group"):
            dist.reinit_process_group()

    run_ranks(body, 2, env=env)


def test_a_rank_that_does_not_come_back_is_named(env):
    def body(me):
        assert_group_works()
        me.meet("connected")
        set_timeout(1)
        error = error_of(lambda: recover(me)) if me.rank == 0 else None
        me.meet("given up")
        return error

    assert gist(run_ranks(body, 2, env=env)[0]) == ("stalled", [1])


def test_a_graph_is_captured_beside_the_gradient_check_and_replays_after_a_recovery():
    def body(me):
        model, data, total = nn.Linear(4, 1, bias=False, device="npu"), ones(), ones()
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            model(data).sum().backward()
            dist.all_reduce(total.copy_(model.weight.grad[0]))
        for value in 1, 2:
            data.fill_(value)
            graph.replay()
            assert total.tolist() == [2 * value] * 4
            me.meet(f"read {value}")
            recover(me)

    run_ranks(body, 2, env={"NPU_ASD_ENABLE": 2})


def test_unsafe_tensors_cannot_be_read_until_they_are_overwritten():
    def body(me):
        copied, filled, result, received, vouched, stale = (ones() for _ in range(6))
        torch.npu.synchronize()  # A stop drops what is queued.
        recover(me, rebuild_all_resources=True, disable_tensor_unsafe_check=True)
        assert _recovery.check_npu_tensor_is_safe(stale)
        recover(me, rebuild_all_resources=True)
        for read in (
            lambda: stale[1:] + 1,
            lambda: stale.mul_(2),
            lambda: stale.cpu(),
            lambda: torch._foreach_add_([stale], 1),
            lambda: copied.copy_(stale),
            lambda: dist.all_reduce(stale),
        ):
            with pytest.raises(RuntimeError, match=r"(?s)unsafe data.*ERR00003"):
                read()
        assert not _recovery.check_npu_tensor_is_safe(copied)

        copied.copy_(torch.ones(4))
        filled.fill_(1)
        torch.add(copied, 0, out=result)
        dist.broadcast(received if me.rank else copied, 0)
        _recovery.update_npu_tensor_to_safe(vouched)
        assert (copied + filled + result + vouched).tolist() == [4] * 4
        assert _recovery.check_npu_tensor_is_safe(received) == (me.rank == 1)
        stale = None
        fresh = [torch.empty(4, device="npu") for _ in range(8)]  # One takes the stale block.
        assert all(map(_recovery.check_npu_tensor_is_safe, [*fresh, torch.ones(1)]))
        _recovery.mark_all_npu_tensor_unsafe(me.rank)
        assert not any(map(_recovery.check_npu_tensor_is_safe, [*fresh, copied]))

    run_ranks(body, 2)


def test_only_the_elements_that_were_overwritten_become_safe():
    def body(me):
        chance = random.Random(0)

        def any_view():
            cuts = [slice(chance.randrange(n), None, chance.randint(1, 3)) for n in (4, 5, 6)]
            order = chance.sample(range(3), 3)
            return lambda tensor: tensor[tuple(cuts)].permute(order)

        data = torch.empty(4, 5, 6, device="npu")
        for _ in range(10):
            _recovery.mark_all_npu_tensor_unsafe(0)
            is_written = torch.zeros(4, 5, 6, dtype=torch.bool)
            for _ in range(8):
                view = any_view()
                view(data).zero_(), view(is_written).fill_(True)
                for each in (view, *(any_view() for _ in range(10))):
                    assert _recovery.check_npu_tensor_is_safe(each(data)) == each(is_written).all()
        _recovery.mark_all_npu_tensor_unsafe(0)
        data[:2].zero_()
        with pytest.raises(RuntimeError, match="unsafe data"):
            data.sum()
        data[2:].fill_(1)
        return data.sum().item()

    assert run_ranks(body, 1, init=False) == [60]


def test_reloading_uneven_fsdp2_shards_leaves_no_unsafe_padding():
    def body(me):
        model, batch = fully_shard(nn.Linear(4, 3)), torch.ones(4)
        before = model(batch.npu())
        before.sum().backward()
        before = before.tolist()
        shards = [each.detach().to_local() for each in model.parameters()]
        saved = [each.cpu() for each in shards]
        torch.npu.synchronize()
        me.meet("stepped")  # A stop would reach a rank that is still in its step.
        recover(me, rebuild_all_resources=True)
        for shard, copy in zip(shards, saved, strict=True):
            shard.copy_(copy)
        return model(batch.npu()).tolist() == before

    assert run_ranks(body, 2) == [True, True]


@pytest.mark.parametrize("place", ["cache", "outside"])
def test_damage_that_no_tensor_holds(place):
    def body(me):
        plant_memory_error(0)
        matrix = torch.zeros(8, 8, device="npu")
        if place == "outside":  # The allocator gives it back to the driver when it is freed.
            assert torch.npu.memory_reserved() < 1 << 20
        with pytest.raises(RuntimeError, match="UCE ERROR"):
            spin(matrix)
        if ON_HOST:
            assert torch.npu.check_uce_in_memory(0) == 3
        del matrix
        found = torch.npu.check_uce_in_memory(0)
        torch.npu.restart_device(0)  # It stops a failed device by itself.
        assert torch.npu.memory_reserved() == 0 and ones().sum().item() == 4
        return found

    env = {"PYTORCH_NO_NPU_MEMORY_CACHING": int(place == "outside")}
    # The double damages the product's workspace, which the allocator holds until the abort.
    expected = 1 if place == "outside" and ON_HOST else 2
    assert run_ranks(body, 1, env=env, init=False) == [expected]


@pytest.mark.cann_only
def test_an_error_without_an_address_counts_as_live_memory():
    def body(me):
        with pytest.raises(RuntimeError, match="HBM MULTI BIT ECC ERROR"):
            spin(torch.zeros(8, 8, device="npu"))
        torch.npu.stop_device(0)
        assert torch.npu.check_uce_in_memory(0) == 3 and torch.npu._get_uce_addr() == []
        torch.npu.restart_device(0)
        assert ones().sum().item() == 4

    run_ranks(body, 1, env={"CANN_DOUBLE_INJECT": "task:aclnnMm=507054@1"}, init=False)


def final_line(after):
    def plant():
        os.environ["TORCH_NPU_SANITIZER"] = "1"  # No example may have a race.
        if after:  # The double counts only matrix products.
            plant_memory_error(1, after if ON_HOST else after // 40 + 1)

    output = run_example_on_ranks(EXAMPLE, 2, "--steps", 8, prepare=plant)[0]
    return output.splitlines()[-1]


@pytest.mark.parametrize(
    "moments", [[300], pytest.param(range(40, 260, 7), marks=pytest.mark.long)], ids=["one", "many"]
)
def test_the_example_ends_at_the_undisturbed_loss(moments):
    undisturbed = final_line(0)
    assert undisturbed.endswith("recoveries: 0")
    for after in moments:
        assert final_line(after) == undisturbed[:-1] + "1", after
