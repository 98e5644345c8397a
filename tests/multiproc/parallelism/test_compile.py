"""`torch.compile` with collectives, FSDP2, DDP and DTensor."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from inductor.compiling import chain, start
from programs import be_late
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.testing import assert_close

from torch_npu.testing import run_ranks

pytestmark = [pytest.mark.both_drivers, pytest.mark.slow]

PATIENT = {"timeout": 500, "deadline": 550}  # A rank may wait while the other runs a C++ compiler.


def count_replays():
    replays, replay = [], torch.npu.NPUGraph.replay
    torch.npu.NPUGraph.replay = lambda self: replays.append(self) or replay(self)
    warnings.filterwarnings("error", ".*cannot be captured")
    return replays


def collectives_in_the_graph(rank):
    def function(x):
        total = functional.all_reduce(x, "sum", dist.group.WORLD)
        gathered = functional.all_gather_tensor(total + x, 0, dist.group.WORLD)
        return functional.reduce_scatter_tensor(gathered, "sum", 0, dist.group.WORLD)

    replays = count_replays()
    for mode in (None, "reduce-overhead"):
        compiled = torch.compile(function, mode=mode, fullgraph=True)
        for step in range(4):
            x = torch.full((8,), float(step + rank.rank), device="npu")
            assert compiled(x).tolist() == [2 * (3 * step + 1 + rank.rank)] * 8
    assert len(replays) == 3


def a_kernel_waits_for_its_stream(rank):
    compiled = torch.compile(chain, dynamic=True, fullgraph=True)
    x, y = torch.ones(2, 5, device="npu").clone().unbind()
    dist.all_reduce(compiled(x, y))  # The first collective waits for its peers, to connect.
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        if rank.rank == 1:
            rank.wait_for("queued")
            be_late(0.2)  # Only so that a kernel which does not wait reads the old value.
        dist.all_reduce(y)
        if rank.rank == 0:
            rank.announce("queued")
        assert compiled(x, y).tolist() == [2] * 5


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):  # Beneath FSDP2's hooks, Dynamo would skip that of a built-in module.
        return self[2](self[1](self[0](x)))


def train(rank, distribute, steps=3):
    """Every rank has the same batch, so one process's gradients are the right ones."""
    torch.manual_seed(0)
    reference = nn.Sequential(Block(), Block()).to("npu")
    model = distribute(copy.deepcopy(reference), init_device_mesh("npu", (rank.size,)))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for _ in range(steps):
        x, losses = torch.randn(4, 8).to("npu").requires_grad_(), []
        for module, optimizer in zip((model, reference), optimizers, strict=True):
            optimizer.zero_grad()
            losses.append(module(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert_close(*losses)
    assert has_compiled_backward(losses[0].grad_fn)


def has_compiled_backward(node):
    earlier = (each for each, _ in node.next_functions if each is not None)
    return node.name() == "CompiledFunctionBackward" or any(map(has_compiled_backward, earlier))


def sharded_blocks(model, mesh, mode=None):
    for block in model:
        block.compile(mode=mode)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def test_collectives_streams_and_fsdp2():
    def job(rank):
        start()
        a_kernel_waits_for_its_stream(rank)
        train(rank, sharded_blocks)
        collectives_in_the_graph(rank)

    run_ranks(job, 2, **PATIENT)


@pytest.mark.long
def test_whole_models_ddp_tensor_parallelism_and_replayed_fsdp2():
    def tensor_parallel(model, mesh):
        for block in model:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh, plan)
        return torch.compile(model, fullgraph=True)

    def job(rank):
        start()
        for distribute in (
            lambda model, mesh: torch.compile(fully_shard(model, mesh=mesh)),
            lambda model, mesh: torch.compile(nn.parallel.DistributedDataParallel(model)),
            tensor_parallel,
        ):
            train(rank, distribute)
            torch.compiler.reset()
        replays = count_replays()
        train(rank, lambda model, mesh: sharded_blocks(model, mesh, "reduce-overhead"), steps=8)
        assert len(replays) >= 8

    run_ranks(job, 2, **PATIENT)
