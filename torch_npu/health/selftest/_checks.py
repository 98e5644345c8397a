"""Checks of the operators that no list of samples can hold, which the rows of their table name."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from torch_npu.health.selftest._comparison import Mismatch, compare, moved
from torch_npu.health.selftest._samples import TensorMaker

_DRAWS = 20_000


def follows_cpu(
    r: TensorMaker, function: Callable[..., Tensor], *inputs: Tensor, backward: bool = True
) -> None:
    """In its result, and in the gradients of those inputs that are floats."""
    grad, results = r(*function(*inputs).shape), []
    for device in "npu", "cpu":
        given = [moved(each, device).requires_grad_(each.is_floating_point()) for each in inputs]
        out, leaves = function(*given), [each for each in given if each.requires_grad]
        results.append(
            [out, *(torch.autograd.grad(out, leaves, grad.to(device)) if backward else ())]
        )
    compare(results[0], results[1], inputs, r.dtype)


def attends(r: TensorMaker, backward: bool) -> None:
    attend = partial(scaled_dot_product_attention, enable_gqa=True)
    blind = r.mask(2, 1, 5, 7).index_fill_(2, torch.tensor(3), False)
    keys = r(2, 2, 7, 16), r(2, 2, 7, 16)
    causally = partial(attend, is_causal=True, scale=0.3)
    # Only what watches the operators, such as a counter, makes attention go through ATen's.
    for mode in nullcontext(), FlopCounterMode(display=False):
        with mode:
            follows_cpu(r, attend, r(2, 4, 5, 16), *keys, backward=backward)
            follows_cpu(r, attend, r(2, 4, 5, 16), *keys, blind, backward=backward)
            follows_cpu(r, causally, r(2, 5, 4, 16).transpose(1, 2), *keys, backward=backward)


def counts_integers(r: TensorMaker) -> None:
    """The CPU's `histc` takes none."""
    routes = r.index(4, 30).to(r.dtype)
    expected = routes.bincount(minlength=4).to(r.dtype)
    compare([routes.to("npu").histc(4, 0, 3)], [expected], routes, r.dtype)


def draws(r: TensorMaker, draw: Callable[[Tensor], Tensor], mean: float, variance: float) -> None:
    """A device has its own random numbers, so only their statistics and their seed can be held."""

    def drawn(seed: int | None) -> Tensor:
        if seed is not None:
            torch.get_device_module("npu").manual_seed(seed)
        return draw(torch.ones(_DRAWS, dtype=r.dtype, device="npu")).cpu().double()

    first, second, again = drawn(1), drawn(None), drawn(1)
    if not torch.equal(first, again) or torch.equal(first, second):
        raise Mismatch(f"its {r.dtype} numbers do not follow the seed")
    found, deviation = (first.mean().item(), first.std().item()), variance**0.5
    if not max(abs(found[0] - mean), abs(found[1] - deviation)) < deviation / 20:
        raise Mismatch(
            f"its {r.dtype} numbers have mean and deviation {found}, not {mean, deviation}"
        )


def draws_integers(r: TensorMaker) -> None:
    draws(r, lambda x: x.random_(2), mean=1 / 2, variance=1 / 4)
    if r.dtype == torch.int64:
        draws(r, lambda x: x.random_(-3, 4), mean=0, variance=4)
        draws(r, lambda x: x.random_(10**12), mean=10**12 / 2, variance=10**24 / 12)
        # Both the highest bits and the lowest are random.
        draws(r, lambda x: x.random_(), mean=2**62, variance=2**126 / 12)
        draws(r, lambda x: x.random_() % 2, mean=1 / 2, variance=1 / 4)


def permutes(r: TensorMaker) -> None:
    def shuffled(like: Tensor) -> Tensor:
        order = torch.randperm(_DRAWS, dtype=like.dtype, device=like.device).cpu()
        if not torch.equal(order.sort().values, torch.arange(_DRAWS)):
            raise Mismatch("its result is not a permutation")
        return order[: _DRAWS // 2]

    draws(r, shuffled, mean=_DRAWS / 2, variance=_DRAWS**2 / 12)


def drops(r: TensorMaker) -> None:
    def with_mask(ones: Tensor) -> Tensor:
        result, mask = torch.native_dropout(ones, 0.2, True)
        if not torch.equal(result.cpu() != 0, mask.cpu()):
            raise Mismatch("its mask is not that of its result")
        return result

    def with_gradient(ones: Tensor) -> Tensor:
        result = dropout(ones.requires_grad_(), 0.2)
        if not torch.equal(torch.autograd.grad(result, ones, ones)[0].cpu(), result.cpu()):
            raise Mismatch("its gradient drops other elements than it does")
        return result.detach()

    for draw in with_mask, with_gradient:
        draws(r, draw, mean=1, variance=0.25)
