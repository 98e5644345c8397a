"""Arguments for each operator that has a kernel on a card.

A sample lists its arguments in the schema's order. It serves each overload that it fits, the
in-place and `out=` forms too.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = torch.float32, torch.bfloat16, torch.float16
INTEGERS = torch.int64, torch.int32
NUMBERS = *FLOATS, *INTEGERS
BITS = *INTEGERS, torch.uint8, torch.bool
USUAL = *FLOATS, *BITS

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
        return self(*sizes).abs() + 1

    def distinct(self, *sizes: int) -> Tensor:
        """Values without ties."""
        order = torch.randperm(torch.Size(sizes).numel(), generator=self._generator)
        return order.view(sizes).to(self.dtype)

    def layouts(self) -> list[Tensor]:
        """Of one size: contiguous, permuted, and with gaps and an offset."""
        return [self(3, 4, 5), self(5, 3, 4).permute(1, 2, 0), self(3, 4, 11)[..., 1::2]]

    def shapes(self) -> list[Tensor]:
        """The layouts, a scalar and an empty tensor."""
        return [*self.layouts(), self(), self(2, 0)]

    def pairs(self) -> list[Sample]:
        """Two operands that broadcast, in several layouts."""
        others = self(4, 1), self(5, 3, 4).permute(1, 2, 0), self()
        return [*zip(self.layouts(), others, strict=True), (self(5), self(2, 5))]


def _unary(r: TensorMaker) -> list[Sample]:
    return [(x,) for x in r.shapes()]


def _special(r: TensorMaker) -> list[Sample]:
    values = [torch.nan, torch.inf, -torch.inf, 0.0, -2.0]
    return [*_unary(r), (torch.tensor(values, dtype=r.dtype),)]


def _arithmetic(r: TensorMaker) -> list[Sample]:
    return [*r.pairs(), (r(3, 4), OnHost(torch.tensor(3))), (r(3, 4), r.index(5, 4))]


def _scalings(r: TensorMaker, power: int) -> list[Sample]:
    """Numbers that fp16 cannot hold, with tensors that bring `x * number**power` near 1."""
    if not r.dtype.is_floating_point:
        return []
    x = r.positive(3, 4) * 1e4**-power
    numbers = torch.tensor(70_000), torch.tensor(1e5)
    return [(x, place(each)) for each in numbers for place in (OnHost, Tensor.clone)]


def _fused_products(r: TensorMaker) -> list[Sample]:
    usual = [(*each, r.positive(5), 0.5) for each in r.pairs()]
    large, small = r.positive(5) * 1e4, r.positive(5) * 1e-4
    # A number that fp16 cannot hold. Each suits one of addcmul and addcdiv.
    return [*usual, (r(5), large, large, 1e-8), (r(5), large, small, 1e-8)]


def _interpolations(r: TensorMaker) -> list[Sample]:
    usual = [(*each, w) for each in r.pairs() for w in (0.25, r(5))]
    return [*usual, (r.positive(5) * 1000, r(5), 0.9999)]  # Half precision rounds this to 1.


def _scaled_products(
    r: TensorMaker, bias: tuple[int, ...], *sizes: tuple[int, ...]
) -> list[Sample]:
    """In the second, the product overflows fp16 unless it is scaled first."""
    factors = [r(*each) for each in sizes]
    return [(r(*bias), *factors, 0.5, 2), (r(*bias), *(x * 4096 for x in factors), 1, 2**-24)]


def _division(r: TensorMaker) -> list[Sample]:
    pairs = [(x, r.positive(4, 1)) for x in r.layouts()] + [(r(3), OnHost(torch.tensor(0.3)))]
    pairs += _scalings(r, -1)
    return [*pairs, *((*pair, None) for pair in pairs)]


def _powers(r: TensorMaker) -> list[Sample]:
    whole: list[Sample] = [(r(3, 4), 2), (r(3, 4).T, 3)]
    if not r.dtype.is_floating_point:
        return whole
    return [*whole, (r.positive(3, 4), -0.5), (r.positive(3, 4), r(4)), (2.0, r(3, 4))]


def _clamps(r: TensorMaker) -> list[Sample]:
    bounds = (-1, 1), (None, 1), (0, None), (r(4), r(3, 1)), (None, r(4)), (r(4), None)
    return [(r(3, 4), *each) for each in bounds]


def _reductions(r: TensorMaker) -> list[Sample]:
    samples: list[Sample] = [(x, [0, -1], keep) for x in r.layouts() for keep in (False, True)]
    return [*samples, (r(3, 4), []), (r(), [0])]


def _sums(r: TensorMaker) -> list[Sample]:
    return [*_reductions(r), (r(2, 0), [1]), (r(3, 4), None, False, torch.float32)]


def _positions(r: TensorMaker) -> list[Sample]:
    x = r.distinct(3, 4, 5)
    return [(x,), (x, 1), (x.mT, -1, True)]


def _truths(r: TensorMaker) -> list[Sample]:
    return [*_unary(r), *((r(6, 2, 2), dim, True) for dim in (1, [1, 2])), (r(2, 0), 1)]


def _scatters(r: TensorMaker) -> list[Sample]:
    index = r.distinct(3, 5).argsort(1)[:, :2]
    return [(r(4, 5), 1, index, r(4, 3)), (r(5, 3), 0, index.T, r(2, 3)), (r(3, 5), -1, index, 1)]


def _lookups(r: TensorMaker) -> list[Sample]:
    x, rows, columns = r(3, 4, 5), torch.tensor([[2], [-3]]), torch.tensor([3, 0, 1])
    choices = [rows], [None, columns], [rows, columns], [rows, None, columns], [None, rows, columns]
    return [(x, each) for each in (*choices, [torch.tensor(1)])]


def _stores(r: TensorMaker) -> Iterator[Sample]:
    for x, indices in _lookups(r):
        yield x, indices, r(*torch.ops.aten.index(x, indices).shape)
    yield r(3, 4), [torch.tensor([1, 1, 0])], r(4), True


def _losses(r: TensorMaker) -> list[Sample]:
    x, target = r(6, 5).log_softmax(1), torch.tensor([0, 4, -100, 2, 2, 1])
    usual = [(x, target, w, mode, -100) for w in (None, r.positive(5)) for mode in range(3)]
    return [*usual, (x, torch.full((6,), -100), None, 1, -100)]  # The mean of no rows.


def _loss_gradients(r: TensorMaker) -> Iterator[Sample]:
    for sample in _losses(r):
        loss, total_weight = torch.ops.aten.nll_loss_forward(*sample)
        yield r(*loss.shape), *sample, total_weight


def _layer_norms(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 16), [16], r(16), r(16), 1e-5), (r(2, 8, 3).mT, [3, 8], None, None, 1e-5)]


def _layer_norm_gradients(r: TensorMaker) -> Iterator[Sample]:
    for x, shape, weight, bias, eps in _layer_norms(r):
        _, mean, rstd = torch.ops.aten.native_layer_norm(x, shape, weight, bias, eps)
        wanted = [True, weight is not None, bias is not None]
        yield r(*x.shape), x, shape, mean, rstd, weight, bias, wanted


def _adamw_steps(r: TensorMaker) -> Iterator[Sample]:
    plain, tensor = 0.1, OnHost(torch.tensor(0.1))
    for rate, unusual, found_inf in (plain, False, None), (tensor, True, 0.0), (plain, False, 1.0):
        values = [[r(4, 5), r(7)] for _ in range(3)]
        squares = [[r.positive(4, 5), r.positive(7)] for _ in range(2)]
        steps = [torch.tensor(1.0), torch.tensor(5.0)]
        state = *values, squares[0], squares[1] if unusual else [], steps
        scaling = () if found_inf is None else (torch.tensor(2.0), torch.tensor(found_inf))
        yield *state, rate, 0.9, 0.99, 0.1, 1e-8, unusual, unusual, *scaling


def _unscalings(r: TensorMaker) -> list[Sample]:
    lasts = r(2), torch.tensor([1, torch.inf], dtype=r.dtype), r(2) * torch.nan
    return [([r(3, 4), last], torch.zeros(1), torch.tensor([0.25])) for last in lasts]


def _scale_updates(_: TensorMaker) -> list[Sample]:
    states = (8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (3e38, 2, 0.0)
    return [
        (torch.tensor(scale), torch.tensor(count).int(), torch.tensor([found]), 2.0, 0.5, 3)
        for scale, count, found in states
    ]


def _rms_norms(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 32), r(32)), (r(32, 3).T, r(3, 32)), (r(3, 32), r(32).float())]


def _rms_norm_gradients(r: TensorMaker) -> list[Sample]:
    norm = torch.ops.npu.npu_rms_norm
    return [(r(*x.shape), x, gamma, norm(x, gamma)[1]) for x, gamma in _rms_norms(r)]


def _rotations(r: TensorMaker) -> list[Sample]:
    angles = (1, 5, 1, 32), (1, 1, 3, 32), (2, 1, 3, 32), (2, 1, 1, 32), (32,)
    samples = [(r(2, 5, 3, 32), r(*each), r(*each)) for each in angles]
    samples += [(r(5, 3, 32), r(5, 1, 32), r(5, 1, 32))]
    return [(*each, mode, None) for each in samples for mode in ("half", "interleave")]


def _attentions(r: TensorMaker) -> Iterator[Sample]:
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu_(1)
    some = r.mask(2, 1, 5, 7).index_fill_(-1, torch.tensor(0), False)
    for layout, query, key, mask, mode in (
        ("BNSD", (2, 4, 5, 16), (2, 2, 7, 16), some, 1),
        ("BSND", (2, 5, 4, 16), (2, 7, 4, 16), triangle, 3),
        ("BSH", (2, 5, 64), (2, 5, 16), triangle, 2),
        ("SBH", (5, 2, 32), (7, 2, 32), None, 0),
        ("TND", (7, 4, 16), (9, 2, 16), triangle, 3),
    ):
        tensors = r(*query), r(*key), r(*key), None, None, mask, None, None
        ends = [2, 7, 4, 9] if layout == "TND" else None
        yield *tensors, ends, layout, 16, 0.25, 1.0, mode, 2**31 - 1, 2**31 - 1, False


def _attention_gradients(r: TensorMaker) -> list[Sample]:
    attend = torch.ops.npu._attention
    return [(*each, r(*each[0].shape), *attend(*each)) for each in _attentions(r)]


Samples = Callable[[TensorMaker], Any]

# Operators by their names without a trailing underscore, their dtypes, and their samples.
_TABLE: list[tuple[str, tuple[torch.dtype, ...], Samples]] = [
    ("add sub rsub", NUMBERS, lambda r: [*_arithmetic(r), (r(3, 4), r(4), 2)]),
    ("mul", USUAL, lambda r: [*_arithmetic(r), *_scalings(r, 1)]),
    ("maximum minimum", USUAL, _arithmetic),
    ("div", NUMBERS, _division),
    ("pow", NUMBERS, _powers),
    ("addcmul addcdiv", FLOATS, _fused_products),
    ("lerp", FLOATS, _interpolations),
    ("clamp", NUMBERS, _clamps),
    ("clamp_min clamp_max", NUMBERS, lambda r: [*r.pairs(), (r(3, 4), 0)]),
    ("abs neg sign sgn relu", NUMBERS, _unary),
    ("floor ceil exp sin cos erf tanh sigmoid silu", FLOATS, _unary),
    ("reciprocal sqrt rsqrt log", NUMBERS, lambda r: [(r.positive(3, 4),), (r.positive(),)]),
    ("isnan isneginf", FLOATS, _special),
    ("gelu", FLOATS, lambda r: [*_unary(r), (r(3, 4), "tanh")]),
    ("gelu_backward", FLOATS, lambda r: [(r(3, 4), r(3, 4), form) for form in ("none", "tanh")]),
    ("tanh_backward sigmoid_backward silu_backward", FLOATS, TensorMaker.pairs),
    ("threshold_backward", FLOATS, lambda r: [(*each, 0.5) for each in r.pairs()]),
    ("eq ne lt le gt ge", USUAL, lambda r: [*_arithmetic(r), (r(3, 4), 1), (r(3, 4), 0.5)]),
    ("bitwise_and bitwise_or bitwise_xor", BITS, TensorMaker.pairs),
    ("bitwise_not", BITS, _unary),
    ("logical_and logical_or logical_xor", USUAL, TensorMaker.pairs),
    ("logical_not zero", USUAL, _unary),
    ("where", USUAL, lambda r: [(r.mask(5), *each) for each in r.pairs()]),
    ("masked_fill", USUAL, lambda r: [(x, r.mask(4, 1), v) for x in r.layouts() for v in (1, r())]),
    ("fill", USUAL, lambda r: [(x, value) for x in r.shapes() for value in (1, r())]),
    ("copy", USUAL, lambda r: [*r.pairs()[:3], *((r(3, 4), r(4).to(to)) for to in NUMBERS)]),
    ("arange", FLOATS[:1], lambda _: [(0, 7, 1), (5, -4, -2), (0.5, 2, 0.25), (3, 3, 1)]),
    ("cat", USUAL, lambda r: [(r.layouts(), -2), ([r(2, 3), r(0), r.index(5, 1, 3)], 0)]),
    ("_local_scalar_dense", USUAL, lambda r: [(r(),), (r(5)[3:4],)]),
    ("equal", USUAL, lambda r: [*r.pairs(), (x := r(3, 4), x.clone()), (r(9), r(9))]),
    ("sum", USUAL, _sums),
    ("mean", FLOATS, _sums),
    ("cumsum", NUMBERS, lambda r: [*((x, 1) for x in r.layouts()), (r(), 0)]),
    (
        "linalg_vector_norm",
        FLOATS,
        lambda r: [(r(0),), *((x, p, *rest) for x, *rest in _reductions(r) for p in (1, 2, 1e999))],
    ),
    ("amax amin", USUAL, _reductions),
    ("max min argmax argmin", NUMBERS, _positions),
    ("all any", USUAL, _truths),
    ("index_select", USUAL, lambda r: [(x, 1, r.index(4, 6)) for x in r.layouts()]),
    ("gather", USUAL, lambda r: [(x, -1, r.index(5, 2, 4, 6)) for x in r.layouts()]),
    ("scatter", USUAL, _scatters),
    ("scatter_add", NUMBERS, lambda r: [(r(3, 2), 1, r.index(2, 3, 4), r(3, 4))]),
    ("index", USUAL, _lookups),
    ("_index_put_impl", NUMBERS, _stores),
    (
        "embedding_dense_backward",
        FLOATS,
        lambda r: [(r(2, 6, 8), r.index(5, 2, 6), 7, *rest) for rest in ((-1, False), (2, True))],
    ),
    ("tril triu", USUAL, lambda r: [(x, k) for x in r.layouts() for k in (-1, 0, 2)]),
    ("mm", FLOATS, lambda r: [(r(3, 8), r(8, 5)), (r(8, 3).T, r(5, 8).T), (r(3, 0), r(0, 5))]),
    ("bmm", FLOATS, lambda r: [(x, r(3, 6, 5).mT) for x in r.layouts()]),
    ("dot", FLOATS, lambda r: [(r(8), r(16)[::2])]),
    (
        "addmm",
        FLOATS,
        lambda r: [
            (r(5), r(3, 8), r(5, 8).T),
            *_scaled_products(r, (3, 5), (3, 8), (8, 5)),
            (r(3, 5) * torch.nan, r(3, 8), r(8, 5), 0, 2),
        ],
    ),
    ("baddbmm", FLOATS, lambda r: _scaled_products(r, (2, 3, 5), (2, 3, 4), (2, 4, 5))),
    ("addmv", FLOATS, lambda r: _scaled_products(r, (3,), (3, 4), (4,))),
    ("_softmax _log_softmax", FLOATS, lambda r: [(x, -1, False) for x in r.shapes()]),
    (
        "_softmax_backward_data _log_softmax_backward_data",
        FLOATS,
        lambda r: [(x, r(3, 4, 5).softmax(1), 1, r.dtype) for x in r.layouts()],
    ),
    ("nll_loss_forward", FLOATS, _losses),
    ("nll_loss_backward", FLOATS, _loss_gradients),
    ("native_layer_norm", FLOATS, _layer_norms),
    ("native_layer_norm_backward", FLOATS, _layer_norm_gradients),
    ("native_dropout_backward", FLOATS, lambda r: [(r(3, 4), r.mask(3, 4), 1.25)]),
    ("_fused_adamw", FLOATS, _adamw_steps),
    ("_amp_foreach_non_finite_check_and_unscale", FLOATS, _unscalings),
    ("_amp_update_scale", FLOATS[:1], _scale_updates),
    ("npu_rms_norm", FLOATS, _rms_norms),
    ("npu_add_rms_norm", FLOATS, lambda r: [(r(*each[0].shape), *each) for each in _rms_norms(r)]),
    ("npu_rms_norm_backward", FLOATS, _rms_norm_gradients),
    ("npu_swiglu", FLOATS, lambda r: [(r(3, 64), -1), (r(32, 4).T, 0)]),
    ("npu_swiglu_backward", FLOATS, lambda r: [(r(3, 32), r(3, 64), -1), (r(2, 32), r(4, 32), 0)]),
    ("npu_rotary_mul _rotary_mul_input_backward", FLOATS, _rotations),
    ("npu_rotary_mul_backward", FLOATS, lambda r: [(r(*x[0].shape), *x) for x in _rotations(r)]),
    ("_attention", FLOATS, _attentions),
    ("_attention_backward", FLOATS, _attention_gradients),
]

SAMPLES = {name: (dtypes, make) for names, dtypes, make in _TABLE for name in names.split()}
