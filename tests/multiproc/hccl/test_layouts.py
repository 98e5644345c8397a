"""Tensors that are not contiguous travel by their values, whatever each rank's layout is."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers

SIZE = (4, 3, 2, 2)
FILLER = -7


def values(rank, dtype=torch.float32):
    return (torch.arange(48).view(SIZE) + 20 * rank).to(dtype)


def laid_out(tensor, choices):
    """On the device, with its dimensions in a random order, and perhaps gaps and an offset."""
    order = choices.sample(range(tensor.dim()), tensor.dim())
    gap = choices.choice([1, 1, 2])
    sizes = [tensor.size(dim) for dim in order]
    memory = torch.full((*sizes[:-1], sizes[-1] * gap), FILLER, dtype=tensor.dtype, device="npu")
    view = memory[..., gap - 1 :: gap].permute([order.index(dim) for dim in range(tensor.dim())])
    return view.copy_(tensor)


def check(actual, expected):
    assert torch.equal(actual.cpu(), expected)
    if actual._base is not None:
        gaps = actual._base.numel() - actual.numel()
        assert (actual._base.cpu() == FILLER).sum() == gaps


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_every_operation_takes_any_layout(nodes):
    def body(me):
        choices = random.Random(me.rank)
        peer = 1 - me.rank

        def once(dtype, async_op):
            both = [values(rank, dtype) for rank in range(2)]
            total, joined = both[0] + both[1], torch.cat(both)

            def mine():
                return laid_out(both[me.rank], choices)

            def blank(like=total):
                return laid_out(torch.zeros_like(like), choices)

            def run(call, *arguments):
                work = call(*arguments, async_op=async_op)
                assert not async_op or work.wait()

            run(dist.all_reduce, data := mine())
            check(data, total)
            run(dist.broadcast, data := mine(), 1)
            check(data, both[1])
            run(dist.reduce, data := mine(), 0)
            check(data, both[1] if me.rank else total)
            pieces = [blank(), blank()]
            pieces[me.rank] = mine()
            run(dist.all_gather, pieces, pieces[me.rank])
            for piece, expected in zip(pieces, both, strict=True):
                check(piece, expected)
            run(dist.all_gather_single, data := blank(joined), mine())
            check(data, joined)
            run(dist.reduce_scatter, data := blank(), [mine(), mine()])
            check(data, total)
            run(dist.scatter, data := blank(), [mine(), mine()] if me.rank else None, 1)
            check(data, both[1])
            run(dist.all_to_all_single, data := mine(), data)
            check(data, torch.cat([each.chunk(2)[me.rank] for each in both]))
            data = blank()
            batch = [dist.P2POp(dist.irecv, data, peer), dist.P2POp(dist.isend, mine(), peer)]
            dist.batch_isend_irecv(batch)[0].wait()
            check(data, both[peer])

        for dtype in torch.float32, torch.bfloat16, torch.int64, torch.int8:
            once(dtype, async_op=dtype in (torch.float32, torch.int8))

        # The second collective of a block sees the result of the first.
        data = laid_out(values(me.rank), choices).transpose(0, 3)
        with dist._coalescing_manager(device=data.device):
            dist.broadcast(data, 1)
            dist.reduce(data, 0)
        check(data, values(1).transpose(0, 3) * (2 - me.rank))

        source = torch.tensor(3.0, device="npu").expand(2, 2)
        dist.broadcast(data := source if me.rank else torch.zeros(2, 2, device="npu"), 1)
        assert data.tolist() == [[3, 3], [3, 3]]

    run_ranks(body, 2, nodes=nodes)


def test_an_asynchronous_call_does_not_wait_for_its_peer_and_gives_the_callers_tensor():
    def body(me):
        def channels_last():
            return values(me.rank).npu().contiguous(memory_format=torch.channels_last)

        dist.all_reduce(channels_last())  # Connects, which may wait.
        data = channels_last()
        if me.rank:
            me.wait_for("launched")
        work = dist.all_reduce(data, async_op=True)
        me.announce("launched")
        (result,) = work.get_future().wait()
        assert result.data_ptr() == data.data_ptr() and result.stride() == data.stride()
        check(data, values(0) + values(1))

        graph, received = torch.npu.NPUGraph(), channels_last()
        gathered = torch.ones(3, 2, 2, 8, device="npu").permute(3, 0, 1, 2)
        with torch.npu.graph(graph):
            dist.all_reduce(received)
            dist.all_gather_single(gathered, received)
        assert gathered.cpu().eq(1).all()
        for times in 1, 2:
            graph.replay()
            check(gathered, torch.cat([(values(0) + values(1)) * times] * 2))

    run_ranks(body, 2)


def test_a_channels_last_convolution_is_loaded_and_trained():
    def body(me):
        def convolution(seed):
            torch.manual_seed(seed)
            return nn.Conv2d(3, 4, 2)

        model = convolution(me.rank + 1).to("npu", memory_format=torch.channels_last)
        expected = convolution(0)
        saved = convolution(0).to(memory_format=torch.channels_last).state_dict()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if me.rank else saved, options=options)
        assert torch.equal(model.weight.cpu(), expected.weight)

        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        sharded.step()
        assert not model.weight.is_contiguous()
        assert torch.equal(model.weight.cpu(), expected.weight / 2)
        assert torch.equal(model.bias.cpu(), expected.bias / 2)

    run_ranks(body, 2)
