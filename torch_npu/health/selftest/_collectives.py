"""Every collective on the default group. Each check raises if this rank gets a wrong result."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven
from torch_npu.health.selftest._runtime import expect

_COUNT = 1001


def _part(source: int, destination: int = 0, count: int = _COUNT) -> torch.Tensor:
    """Small whole numbers, whose sums are exact in any order."""
    return ((torch.arange(count) + 3 * source + 5 * destination) % 7).float()


def _ranks() -> range:
    return range(dist.get_world_size())


def _sum(destination: int = 0, count: int = _COUNT) -> torch.Tensor:
    return torch.stack([_part(rank, destination, count) for rank in _ranks()]).sum(0)


def _blank(count: int = _COUNT) -> torch.Tensor:
    return torch.zeros(count).to("npu")


def barrier() -> None:
    """A barrier returns."""
    dist.barrier()


def all_reduce() -> None:
    """Sums are right in each common dtype."""
    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64:
        dist.all_reduce(data := _part(dist.get_rank()).to(dtype).to("npu"))
        expect(data, _sum().to(dtype), f"a sum of {dtype}")


def made_up_reductions() -> None:
    """Averages, and reductions of booleans and bytes, are right."""
    mine, everyone = _part(dist.get_rank()), torch.stack([_part(rank) for rank in _ranks()])
    dist.all_reduce(data := mine.to("npu"), dist.ReduceOp.AVG)
    expect(data, everyone.mean(0), "an average")
    dist.all_reduce(data := (mine > 4).to("npu"))
    expect(data, (everyone > 4).any(0), "a sum of booleans")
    dist.all_reduce(data := mine.byte().to("npu"), dist.ReduceOp.MAX)
    expect(data, everyone.amax(0).byte(), "a maximum of bytes")


def reduce_and_broadcast() -> None:
    """Both work with a root other than rank 0."""
    dist.reduce(data := _part(dist.get_rank()).to("npu"), 1)
    dist.broadcast(data, 1)
    expect(data, _sum(), "a sum from rank 1")


def gather_and_scatter() -> None:
    """A part that goes to rank 1 comes back unchanged."""
    parts = [_blank() for _ in _ranks()] if dist.get_rank() == 1 else None
    dist.gather(_part(dist.get_rank()).to("npu"), parts, 1)
    dist.scatter(data := _blank(), parts, 1)
    expect(data, _part(dist.get_rank()), "a part that came back from rank 1")


def all_gather() -> None:
    """The parts arrive in rank order."""
    dist.all_gather_single(data := _blank(_COUNT * len(_ranks())), _part(dist.get_rank()).to("npu"))
    expect(data, torch.cat([_part(rank) for rank in _ranks()]), "the gathered tensor")


def reduce_scatter() -> None:
    """Each rank gets the sum of its own share."""
    mine = torch.cat([_part(dist.get_rank(), rank) for rank in _ranks()])
    dist.reduce_scatter_single(data := _blank(), mine.to("npu"))
    expect(data, _sum(dist.get_rank()), "this rank's share")


def all_to_all() -> None:
    """Each rank gets what each other meant for it."""
    mine = torch.cat([_part(dist.get_rank(), rank) for rank in _ranks()])
    dist.all_to_all_single(data := _blank(len(mine)), mine.to("npu"))
    expect(data, torch.cat([_part(rank, dist.get_rank()) for rank in _ranks()]), "the result")


def uneven_collectives() -> None:
    """Shares of different sizes work, and one of them is empty."""
    shares = [100 * rank for rank in _ranks()]
    data, share = _part(dist.get_rank(), count=sum(shares)).to("npu"), _blank(100 * dist.get_rank())
    reduce_scatter_tensor_uneven(share, data, shares)
    all_gather_into_tensor_uneven(data, share, shares)
    expect(data, _sum(count=sum(shares)), "the gathered shares")


def send_and_receive() -> None:
    """A batch of sends and receives passes tensors round a ring."""
    rank, size, data = dist.get_rank(), dist.get_world_size(), _blank()
    send = dist.P2POp(dist.isend, _part(rank).to("npu"), (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, data, (rank - 1) % size)]):
        work.wait()
    expect(data, _part((rank - 1) % size), "the neighbour's tensor")


def subgroup() -> None:
    """A group of two can be made, used and destroyed."""
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        dist.all_reduce(data := _part(dist.get_rank()).to("npu"), group=pair, async_op=True).wait()
        expect(data, _part(0) + _part(1), "a sum over ranks 0 and 1")
        dist.destroy_process_group(pair)


CHECKS: list[Callable[[], None]] = [
    barrier, all_reduce, made_up_reductions, reduce_and_broadcast, gather_and_scatter, all_gather,
    reduce_scatter, all_to_all, uneven_collectives, send_and_receive, subgroup,
]  # fmt: skip
