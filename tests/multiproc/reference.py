"""What each collective must give, worked out on the CPU from every rank's input."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven

# How ranks are spread over nodes: alone, on one node, evenly, unevenly and interleaved.
LAYOUTS = ["a", "aaa", "aabb", "abacb"]


def values(rank, count, dtype=torch.float32, salt=0):
    """Small whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    pattern = torch.randint(
        0 if dtype == torch.bool else 1, 4, (min(count, 4099),), generator=generator
    )
    data = pattern.repeat(count // 4099 + 1)[:count].to(dtype)
    return data + 1j * data.flip(0) if dtype.is_complex else data


def reduced(tensors, op):
    if tensors[0].dtype == torch.bool:
        stacked = torch.stack(tensors)
        return stacked.any(0) if op in (ReduceOp.SUM, ReduceOp.MAX) else stacked.all(0)
    dtype = tensors[0].dtype
    wide = [t.to(torch.complex128 if dtype.is_complex else torch.float64) for t in tensors]
    combine = {
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    total = functools.reduce(combine.get(op, torch.add), wide)
    if op == ReduceOp.AVG:
        total = total / len(tensors)
    return (
        total.to(dtype) if dtype.is_floating_point or dtype.is_complex else total.long().to(dtype)
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


class Calls:
    """Each method starts a collective, and returns its work, its output and the right output."""

    NAMES = (
        "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_single", "gather", "scatter",
        "reduce_scatter", "reduce_scatter_single", "all_to_all", "all_to_all_single",
        "all_to_all_uneven", "all_gather_uneven", "reduce_scatter_uneven",
    )  # fmt: skip

    def __init__(self, count, dtype=torch.float32, salt=0, group=None, async_op=False):
        self.count, self.dtype, self.salt = count, dtype, salt
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.root = salt % self.size
        self.how = {"group": group, "async_op": async_op}

    def _each(self, count):
        return [values(rank, count, self.dtype, self.salt) for rank in range(self.size)]

    def _blank(self, count):
        return torch.zeros(count, dtype=self.dtype, device="npu")

    def _share(self, *ranks):
        """An uneven count, which is sometimes zero."""
        return self.count * ((self.salt + sum((i + 1) * r for i, r in enumerate(ranks))) % 3)

    def all_reduce(self):
        inputs = self._each(self.count)
        data = inputs[self.rank].npu()
        return dist.all_reduce(data, **self.how), data, reduced(inputs, ReduceOp.SUM)

    def reduce(self):
        inputs = self._each(self.count)
        data = inputs[self.rank].npu()
        expected = reduced(inputs, ReduceOp.SUM) if self.rank == self.root else inputs[self.rank]
        return dist.reduce(data, group_dst=self.root, **self.how), data, expected

    def broadcast(self):
        inputs = self._each(self.count)
        data = inputs[self.rank].npu()
        return dist.broadcast(data, group_src=self.root, **self.how), data, inputs[self.root]

    def _gathered(self, call):
        inputs, output = self._each(self.count), self._blank(self.count * self.size)
        return call(output, inputs[self.rank].npu()), output, torch.cat(inputs)

    def _rows(self, tensor):
        return list(tensor.view(self.size, self.count))

    def all_gather(self):
        return self._gathered(lambda out, mine: dist.all_gather(self._rows(out), mine, **self.how))

    def all_gather_single(self):
        return self._gathered(lambda out, mine: dist.all_gather_single(out, mine, **self.how))

    def gather(self):
        is_root = self.rank == self.root
        work, output, expected = self._gathered(
            lambda out, mine: dist.gather(
                mine, self._rows(out) if is_root else None, group_dst=self.root, **self.how
            )
        )
        return work, output, expected if is_root else torch.zeros_like(expected)

    def scatter(self):
        parts, output = self._each(self.count), self._blank(self.count)
        given = [part.npu() for part in parts] if self.rank == self.root else None
        return (
            dist.scatter(output, given, group_src=self.root, **self.how),
            output,
            parts[self.rank],
        )

    def _scattered_sum(self, call):
        inputs, output = self._each(self.count * self.size), self._blank(self.count)
        expected = self._rows(reduced(inputs, ReduceOp.SUM))[self.rank]
        return call(output, inputs[self.rank].npu()), output, expected

    def reduce_scatter(self):
        return self._scattered_sum(
            lambda out, mine: dist.reduce_scatter(out, self._rows(mine), **self.how)
        )

    def reduce_scatter_single(self):
        return self._scattered_sum(
            lambda out, mine: dist.reduce_scatter_single(out, mine, **self.how)
        )

    def _transposed(self, call):
        inputs, output = self._each(self.count * self.size), self._blank(self.count * self.size)
        expected = torch.cat([self._rows(each)[self.rank] for each in inputs])
        return call(output, inputs[self.rank].npu()), output, expected

    def all_to_all(self):
        return self._transposed(
            lambda out, mine: dist.all_to_all(self._rows(out), self._rows(mine), **self.how)
        )

    def all_to_all_single(self):
        return self._transposed(lambda out, mine: dist.all_to_all_single(out, mine, **self.how))

    def all_to_all_uneven(self):
        def piece(source, destination):
            count = self._share(source, destination)
            return values(source * self.size + destination, count, self.dtype, self.salt)

        sent = [piece(self.rank, other) for other in range(self.size)]
        received = [piece(other, self.rank) for other in range(self.size)]
        output = self._blank(sum(map(len, received)))
        splits = [list(map(len, received)), list(map(len, sent))]
        work = dist.all_to_all_single(output, torch.cat(sent).npu(), *splits, **self.how)
        return work, output, torch.cat(received)

    def all_gather_uneven(self):
        shares = [self._share(rank) for rank in range(self.size)]
        inputs = [values(rank, share, self.dtype, self.salt) for rank, share in enumerate(shares)]
        output = self._blank(sum(shares))
        work = all_gather_into_tensor_uneven(output, inputs[self.rank].npu(), shares, **self.how)
        return work, output, torch.cat(inputs)

    def reduce_scatter_uneven(self):
        shares = [self._share(rank) for rank in range(self.size)]
        inputs, output = self._each(sum(shares)), self._blank(shares[self.rank])
        work = reduce_scatter_tensor_uneven(output, inputs[self.rank].npu(), shares, **self.how)
        return work, output, reduced(inputs, ReduceOp.SUM).split(shares)[self.rank]


def connect(peer):
    """On a card, the first transfer between two ranks blocks until both make one."""
    data = torch.zeros(2, device="npu")
    for work in dist.isend(data[:1], peer), dist.irecv(data[1:], peer):
        work.wait()
    torch.npu.synchronize()


def assert_group_works(group=None):
    _, output, expected = Calls(5, group=group).all_reduce()
    assert_equal(output, expected)
