"""Arguments for the operators that have a kernel on a card, which the rows of their table name.

A sample lists its arguments in the schema's order. It serves each overload that it fits, the
in-place and `out=` forms too.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

COPIED_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
TWO_FLAGS = (False, False), (True, False), (False, True), (True, True)

Sample = tuple[Any, ...]


class OnHost(NamedTuple):
    """A number in a tensor that stays on the CPU."""

    tensor: Tensor


class TensorMaker:
    """Random tensors on the CPU, the same in each run."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *sizes: int) -> Tensor:
        if self.dtype.is_complex:
            return torch.randn(sizes, generator=self._generator, dtype=self.dtype)
        if self.dtype.is_floating_point:
            return torch.randn(sizes, generator=self._generator).to(self.dtype)
        lowest = -4 if self.dtype.is_signed else 0
        return (self.index(2 if self.dtype == torch.bool else 9, *sizes) + lowest).to(self.dtype)

    def index(self, limit: int, *sizes: int) -> Tensor:
        """Whole numbers from 0 to below `limit`."""
        return torch.randint(limit, sizes, generator=self._generator)

    def mask(self, *sizes: int) -> Tensor:
        """Random booleans."""
        return self.index(2, *sizes).bool()

    def positive(self, *sizes: int) -> Tensor:
        """Values of 1 or more."""
        return (self(*sizes).double().abs() + 1).to(self.dtype)

    def distinct(self, *sizes: int) -> Tensor:
        """Values without ties."""
        order = torch.randperm(torch.Size(sizes).numel(), generator=self._generator)
        return order.view(sizes).to(self.dtype)

    def extremes(self) -> Tensor:
        """The ends of the dtype's range, and what lies beyond."""
        if self.dtype == torch.bool:
            return torch.tensor([False, True])
        if not self.dtype.is_floating_point:
            whole = torch.iinfo(self.dtype)
            return torch.tensor([whole.max, whole.min + 1, 0, 1], dtype=self.dtype)
        real = torch.finfo(self.dtype)
        values = real.max, real.min, real.tiny, 0.0, -2.0, torch.inf, -torch.inf, torch.nan
        return torch.tensor(values, dtype=self.dtype)

    def layouts(self) -> list[Tensor]:
        """Of one size: contiguous, permuted, and with gaps and an offset."""
        return [self(3, 4, 5), self(5, 3, 4).permute(1, 2, 0), self(3, 4, 11)[..., 1::2]]

    def shapes(self) -> list[Tensor]:
        """The layouts, a scalar and an empty tensor."""
        return [*self.layouts(), self(), self(2, 0)]

    def pairs(self) -> list[Sample]:
        """Two operands that broadcast, in several layouts."""
        others = self(4, 1), self(5, 3, 4).permute(1, 2, 0), self()
        return [
            *zip(self.layouts(), others, strict=True),
            (self(5), self(2, 5)),
            (self(0, 5), self(5)),
        ]


Maker = Callable[[TensorMaker], Iterable[Sample] | None]
Cases = dict[str, tuple[list[torch.dtype], Maker]]


def by_family(rows: list[tuple[list[str], list[torch.dtype], Maker]]) -> Cases:
    """For each operator, the dtypes of all its rows, and what those rows make for each."""

    def joined(family: str) -> tuple[list[torch.dtype], Maker]:
        own = [(dtypes, make) for families, dtypes, make in rows if family in families]

        def make_all(r: TensorMaker) -> list[Sample]:
            return [each for dtypes, make in own if r.dtype in dtypes for each in make(r) or ()]

        return list(dict.fromkeys(dtype for dtypes, _ in own for dtype in dtypes)), make_all

    return {family: joined(family) for families, _, _ in rows for family in families}


def unary(r: TensorMaker) -> list[Sample]:
    return [(x,) for x in (*r.shapes(), r.extremes())]


def positives(r: TensorMaker) -> list[Sample]:
    return [(r.positive(3, 4),), (r.positive(),), (r(2, 0),), (r.extremes(),)]


def finite(r: TensorMaker) -> list[Sample]:
    """For functions that multiply an infinity by 0, or whose argument overflows on the way."""
    return [(x,) for x in (*r.shapes(), r(5) * 1e4)]


def angles(r: TensorMaker) -> list[Sample]:
    return [(x,) for x in (*r.shapes(), r(5) * 1e3, r.extremes()[2:])]


def arithmetic(r: TensorMaker) -> list[Sample]:
    mixed = (r(3, 4), OnHost(torch.tensor(3))), (r(3, 4), r.index(5, 4))
    return [*r.pairs(), *mixed, (r.extremes(), r.extremes().flip(0))]


def sums_of_two(r: TensorMaker) -> list[Sample]:
    return r.pairs() if r.dtype == torch.bool else [*arithmetic(r), (r(3, 4), r(4), 2)]


def comparisons(r: TensorMaker) -> list[Sample]:
    return [*arithmetic(r), (r(3, 4), 1), (r(3, 4), 0.5), (r.extremes(), 0)]


def copies(r: TensorMaker) -> list[Sample]:
    return [*r.pairs()[:3], *((r(3, 4), r.positive(4).to(dtype)) for dtype in COPIED_DTYPES)]


def scalings(r: TensorMaker, power: int) -> list[Sample]:
    """Numbers that fp16 cannot hold, with tensors that bring `x * number**power` near 1."""
    if not r.dtype.is_floating_point:
        return []
    x = r.positive(3, 4) * 1e4**-power
    numbers = torch.tensor(70_000), torch.tensor(1e5)
    return [(x, place(each)) for each in numbers for place in (OnHost, Tensor.clone)]


def fused_products(r: TensorMaker) -> list[Sample]:
    usual = [(*each, r.positive(5), 0.5) for each in r.pairs()]
    large, small = r.positive(5) * 1e4, r.positive(5) * 1e-4
    # A number that fp16 cannot hold. Each suits one of addcmul and addcdiv.
    return [*usual, (r(5), large, large, 1e-8), (r(5), large, small, 1e-8)]


def scaled_products(r: TensorMaker, bias: tuple[int, ...], *sizes: tuple[int, ...]) -> list[Sample]:
    factors = [r(*each) for each in sizes]
    return [
        (r(*bias), *factors),
        (r(*(factors[0] @ factors[1]).shape), *factors),
        (r(*bias), *factors, 0.5, 2),
        (r(*bias) * torch.nan, *factors, 0, 2),
        # The product overflows fp16 unless it is scaled first.
        (r(*bias), *(x * 4096 for x in factors), 1, 2**-24),
    ]


def divisions(r: TensorMaker) -> list[Sample]:
    pairs = [(x, r.positive(4, 1)) for x in r.layouts()] + [(r(3), OnHost(torch.tensor(0.3)))]
    pairs += scalings(r, -1)
    return [*pairs, *((*pair, None) for pair in pairs)]


def whole_divisions(r: TensorMaker) -> list[Sample]:
    """With both signs, and for integers beyond what fp32 holds."""
    signs = torch.tensor([1, -1, 1, -1, 1]).to(r.dtype) if r.dtype.is_signed else 1
    samples: list[Sample] = [(x * 7, r.positive(4, 1) * signs) for x in r.layouts()]
    samples += [(r(5) * 7, OnHost(torch.tensor(3))), (r(2, 0), r.positive())]
    if not r.dtype.is_floating_point:
        samples.append((r(5) * 7, OnHost(torch.tensor(300))))  # In a byte, that is 44.
    return samples if r.dtype.is_floating_point else [*samples, (r.extremes(), r.positive(4) + 2)]


def reductions(r: TensorMaker) -> list[Sample]:
    samples: list[Sample] = [(x, [0, -1], keep) for x in r.layouts() for keep in (False, True)]
    return [*samples, (r(3, 4), []), (r(), [0])]


def sums(r: TensorMaker) -> list[Sample]:
    return [*reductions(r), (r(2, 0), [1]), (r(3, 4), None, False, torch.float32)]


def scans(r: TensorMaker) -> list[Sample]:
    return [*((x, 1) for x in r.layouts()), (r(), 0), (r(2, 0), 1)]


def searches(r: TensorMaker) -> list[Sample]:
    unsorted = r.distinct(2, 6)
    rows, order = unsorted.sort()
    return [
        (rows[0], r(3, 4)),
        (rows[0], 2),
        (rows[0], r(0)),
        (rows, unsorted, True, True),
        (unsorted, rows, False, False, "right", order),
    ]


def triangles(r: TensorMaker) -> list[Sample]:
    return [*((x, k) for x in r.layouts() for k in (-1, 0, 2)), (r(2, 0), 0), (r(2, 3), 99)]


def positions(r: TensorMaker) -> list[Sample]:
    x = r.distinct(3, 4, 5)
    return [(x,), (x, 1), (x.mT, -1, True)]


def truths(r: TensorMaker) -> list[Sample]:
    return [*unary(r), *((r(6, 2, 2), dim, True) for dim in (1, [1, 2])), (r(2, 0), 1)]


def scatters(r: TensorMaker) -> list[Sample]:
    index = r.distinct(3, 5).argsort(1)[:, :2]
    return [(r(4, 5), 1, index, r(4, 3)), (r(5, 3), 0, index.T, r(2, 3)), (r(3, 5), -1, index, 1)]


def scatter_reductions(r: TensorMaker) -> list[Sample]:
    ways = ("sum", "mean") if r.dtype.is_floating_point else ("sum",)
    index = r.index(3, 3, 4)
    return [(r(3, 5), 1, index, r(3, 4), way, own) for way in ways for own in (False, True)]


def lookups(r: TensorMaker) -> list[Sample]:
    x, rows, columns = r(3, 4, 5), torch.tensor([[2], [-3]]), torch.tensor([3, 0, 1])
    choices = [rows], [None, columns], [rows, columns], [rows, None, columns], [None, rows, columns]
    two = torch.tensor([True, False, True])
    masks = [r.mask(3, 4)], [None, r.mask(4)], [two, columns[:2]], [two & False]
    return [(x, each) for each in (*choices, *masks, [torch.tensor(1)])]


def stores(r: TensorMaker) -> Iterator[Sample]:
    for x, indices in lookups(r):
        yield x, indices, r(*torch.ops.aten.index(x, indices).shape)
    yield r(3, 4), [torch.tensor([1, 1, 0])], r(4), True
    yield r(3, 4), [r.mask(3)], r()
