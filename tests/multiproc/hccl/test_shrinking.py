import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch.nn.parallel import DistributedDataParallel

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers


def total(value, group=None):
    dist.all_reduce(data := torch.tensor([float(value)], device="npu"), group=group)
    return data.item()


@pytest.mark.parametrize("nodes", ["aaaa", "aabb"])
def test_data_parallel_ranks_go_on_without_one_culprit_after_another(nodes, env):
    def body(me):
        layer, gradients = torch.nn.Linear(1, 1, bias=False).npu(), []
        for victim in (0, 2, None):
            model = DistributedDataParallel(layer)
            model(torch.tensor([float(me.rank)], device="npu")).sum().backward()
            gradients.append((dist.get_rank(), layer.weight.grad.item()))
            model = layer.weight.grad = None
            if victim is None:
                return gradients
            me.announce(f"{me.rank} is ready for {victim}")
            if me.rank == victim:
                for rank in range(victim > 0, me.size):
                    me.wait_for(f"{rank} is ready for {victim}")
                os.kill(os.getpid(), signal.SIGKILL)
            place = max(victim - 1, 0)
            with pytest.raises(dist.DistBackendError, match=f"dead: culprit rank {place} "):
                total(1)
            assert dist.shrink_group([place], shrink_flags=SHRINK_ABORT) is dist.group.WORLD

    assert run_ranks(body, 4, nodes=nodes, killed=[0, 2], env=env) == [
        None,
        [(1, 1.5), (0, pytest.approx(2)), (0, 2)],
        None,
        [(3, 1.5), (2, pytest.approx(2)), (1, 2)],
    ]


def test_a_subgroup_shrinks_by_its_own_ranks_and_the_others_go_on():
    def body(me):
        group = dist.new_group([1, 2, 3])
        dist.new_group([0, 1])  # So that the members are in different numbers of groups.
        if me.rank in (1, 3):
            for ranks, error in ([], ValueError), ([3], ValueError), ([me.rank - 1], RuntimeError):
                with pytest.raises(error):
                    dist.shrink_group(ranks, group)
            group = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(group) == [1, 3]
            assert (dist.get_backend(group), total(me.rank, group)) == ("hccl", 4)
        return total(me.rank, dist.new_group())

    assert run_ranks(body, 4) == [6] * 4
