"""What PyTorch gets wrong for a backend that it does not know, and the package makes up for."""

import random
import threading
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from programs import be_late
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from multiproc.verdicts import error_of, gist, ones
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.distributed import _make_hccl_premul_sum

NPU = torch.device("npu")


def bind(me, backend="hccl"):
    torch.npu.set_device(me.rank)
    me.init(backend, device_id=torch.device("npu", me.rank))


def test_a_coalescing_block_that_fails_runs_nothing_and_holds_nothing_back():
    def body(me):
        def assert_calls_run():
            data = ones() * me.rank
            dist.broadcast(data, 1)
            dist.all_reduce(data)
            assert data.tolist() == [2] * 4

        data = ones()
        for device in NPU, None:
            for error in ValueError, KeyboardInterrupt:
                with pytest.raises(error), dist._coalescing_manager(device=device):
                    dist.all_reduce(data)
                    raise error
                assert_calls_run()

        with pytest.raises(RuntimeError, match="same type"), dist._coalescing_manager(device=NPU):
            dist.broadcast(data, 0)
            dist.all_reduce(data)
            dist.all_gather_single(ones(8), data)
        assert_calls_run()

        with pytest.raises(RuntimeError, match="nested"), dist._coalescing_manager(device=NPU):
            work = dist.broadcast(data, 0, async_op=True)
            dist.batch_isend_irecv([dist.P2POp(dist.isend, data, 1 - me.rank)])
        with pytest.raises(RuntimeError, match="has not run"):
            work.wait()
        assert_calls_run()

        for reductions in (
            [dist.ReduceOp.SUM, dist.ReduceOp.MAX],
            [_make_hccl_premul_sum(2.0), _make_hccl_premul_sum(3.0)],
        ):
            with pytest.raises(RuntimeError, match="one reduction"), dist._coalescing_manager():
                for reduction in reductions:
                    dist.all_reduce(data, reduction)
        assert data.tolist() == [1] * 4
        with dist._coalescing_manager():
            dist.all_reduce(data, dist.ReduceOp.SUM)
            dist.all_reduce(data, dist.ReduceOp(dist.ReduceOp.SUM))
        assert data.tolist() == [4] * 4

        def sum_on_another_thread():
            dist.all_reduce(data)
            seen.extend(data.tolist())

        seen = []
        with dist._coalescing_manager(device=NPU):
            thread = threading.Thread(target=sum_on_another_thread)
            thread.start()
            thread.join()
        assert seen == [8] * 4

    run_ranks(body, 2)


@pytest.mark.both_drivers
@pytest.mark.parametrize("way", ["set_timeout", "op_timeout"])
def test_a_shorter_timeout_acts(way):
    def body(me):
        limit = timedelta(seconds=0.5)
        options = ProcessGroupHCCL.Options()
        with pytest.raises(RuntimeError, match="at least 1 ms"):
            options.op_timeout = timedelta(0)
        if way == "op_timeout":
            options.op_timeout = limit
        group = dist.new_group(pg_options=options)
        if way == "set_timeout":
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                dist.set_timeout(limit, group)
        assert group._get_backend(NPU).options.op_timeout == limit
        me.meet("ready")
        if me.rank == 0:
            assert gist(error_of(lambda: dist.all_reduce(ones(), group=group))) == ("stalled", [1])
        me.meet("over")

    run_ranks(body, 2, timeout=3600)


def test_timeouts_reach_both_backends_of_a_group_and_can_be_extended():
    def body(me):
        torch.npu.set_device(me.rank)
        me.init("cpu:gloo,npu:hccl")
        limit = timedelta(seconds=0.05)
        c10d._set_pg_timeout(limit)
        for device in "cpu", "npu":
            assert dist.group.WORLD._get_backend(torch.device(device)).options._timeout == limit
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(minutes=2))
        me.meet("ready")
        be_late(0.5 * me.rank)
        dist.all_reduce(data := ones())
        assert data.tolist() == [2] * 4

    run_ranks(body, 2, init=False)


@pytest.mark.parametrize("backend", ["hccl", "cpu:gloo,npu:hccl"])
def test_groups_that_leave_ranks_out_can_be_made_in_any_order(backend):
    def body(me):
        bind(me, backend)
        choices = random.Random(0)
        # By the global ranks of their members. None on the ranks that they leave out.
        made = [([0, 1, 2], dist.group.WORLD)]
        plan = [("split", 0, [0, 1]), ("split", 0, [0, 1, 2])]
        for step in range(16):
            way = choices.choice(["split", "split", "local", "global", "destroy"])
            parent = choices.randrange(len(made)) if way in ("split", "destroy") else 0
            size = len(made[parent][0])
            ranks = sorted(choices.sample(range(size), choices.randint(min(2, size), size)))
            way, parent, ranks = plan[step] if step < len(plan) else (way, parent, ranks)
            members, group = [made[parent][0][rank] for rank in ranks], made[parent][1]
            if way == "destroy":
                if parent and made.pop(parent)[1] is not None:
                    dist.destroy_process_group(group)
                continue
            if way != "split":
                group = dist.new_group(ranks, use_local_synchronization=way == "local")
            elif group is not None:
                group = dist.split_group(group, [ranks])
            made.append((members, group if me.rank in members else None))
            if me.rank in members:
                dist.all_reduce(data := ones() * 10**me.rank, group=group)
                assert data.tolist() == [sum(10**rank for rank in members)] * 4

    run_ranks(body, 3, init=False)


def test_a_gloo_group_beside_a_bound_one():
    def body(me):
        bind(me)
        for backend in "gloo", "GLOO", "cpu:gloo", "cpu:gloo,npu:hccl":
            group = dist.new_group(backend=backend)
            dist.all_reduce(data := torch.ones(2), group=group)
            assert data.tolist() == [2, 2]
            dist.barrier(group)
            dist.all_gather_object(ranks := [None, None], me.rank, group)
            assert ranks == [0, 1]
        assert group.bound_device_id == torch.device("npu", me.rank)
        assert group.name() == dist.group.WORLD.name()
        assert_group_works(group)

    run_ranks(body, 2, init=False)


def test_ddp_takes_its_bf16_hooks_and_still_checks_others():
    def body(me):
        def annotated_wrongly(state, bucket: int):
            pass

        wrapped = default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook)
        for hook in default_hooks.bf16_compress_hook, wrapped:
            model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device="npu"))
            with pytest.raises(ValueError, match="bucket annotation"):
                model.register_comm_hook(None, annotated_wrongly)
            model.register_comm_hook(None, hook)
            model(ones(1) * (1.001 + 2 * me.rank)).backward()
            assert model.module.weight.grad.item() == 2  # Rounded to bf16.

    run_ranks(body, 2)
