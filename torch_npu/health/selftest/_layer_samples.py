"""The samples of layers, losses, optimizers and fused operators."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torch_npu.health.selftest._samples import OnHost, Sample, TensorMaker

# Three groups of nine rows, by their ends and by their sizes. One is empty, and some rows in none.
GROUPS = (torch.tensor([4, 4, 9]), 0), (torch.tensor([2, 0, 5]), 1)


def gradients(
    r: TensorMaker, forward: Callable[..., Any], samples: Callable[[TensorMaker], Iterable[Sample]]
) -> list[Sample]:
    """For a backward operator that takes the result's gradient, and then the same arguments."""
    return [(r(*forward(*each).shape), *each) for each in samples(r)]


def convolutions(r: TensorMaker) -> list[Sample]:
    """With the stride, padding, dilation, whether transposed, the output's padding, and groups."""
    image = r(2, 6, 7, 4).permute(0, 3, 1, 2)
    return [
        (r(2, 4, 6, 7), r(6, 4, 3, 3), r(6), [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
        (image, r(6, 2, 3, 2), None, [2, 1], [0, 2], [1, 2], False, [0, 0], 2),
        (r(2, 4, 3, 3), r(4, 3, 3, 2), r(6), [2, 2], [1, 0], [1, 1], True, [1, 0], 2),
        (r(2, 4, 9), r(4, 1, 3), r(4), [2], [1], [1], False, [0], 4),
        (r(1, 2, 4, 4, 4), r(3, 2, 2, 2, 2), r(3), [1], [0], [1], False, [0], 1),
        (r(0, 4, 6, 7), r(6, 4, 3, 3), r(6), [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
    ]


def convolution_gradients(r: TensorMaker) -> Iterator[Sample]:
    for grad, x, weight, bias, *options in gradients(r, torch.convolution, convolutions):
        has_bias = bias is not None
        yield grad, x, weight, [grad.shape[1]], *options, [has_bias, True, has_bias]


def max_pools(r: TensorMaker) -> list[Sample]:
    unusual = r.distinct(1, 4, 4)
    unusual[0, 0, 1], unusual[0, 2:, 2:] = torch.nan, -torch.inf
    return [
        (r.distinct(2, 3, 6, 7), [3, 3], [2, 2], [1, 1], [1, 1], False),
        (r.distinct(3, 7, 6).mT, [2], [], [0], [1], True),
        (unusual, [2, 2], [2, 2], [0, 0], [1, 1], False),
        (r(0, 3, 6, 7), [3, 3], [2, 2], [1, 1], [1, 1], False),
    ]


def max_pool_gradients(r: TensorMaker) -> Iterator[Sample]:
    for sample in max_pools(r):
        _, indices = torch.ops.aten.max_pool2d_with_indices(*sample)
        yield r(*indices.shape), *sample, indices


def average_pools(r: TensorMaker) -> list[Sample]:
    return [
        (r(2, 3, 6, 7), [3, 2], [2, 1], [1, 1], False, True, None),
        (r(3, 7, 6).mT, [3], [], [1], True, False, None),
        (r(2, 3, 6, 7), [2, 2], [2, 2], [0, 0], False, True, 3),
        (r(0, 3, 6, 7), [2, 2], [2, 2], [0, 0], False, True, None),
    ]


def adaptive_pools(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 6, 7), [3, 2]), (r(3, 7, 6).mT, [4, 9])]


def resizings(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 4, 5), [8, 10], 2.0, 2.0), (r(2, 3, 5, 4).mT, [3, 7]), (r(0, 3, 4, 5), [2, 2])]


def interpolations(r: TensorMaker) -> list[Sample]:
    return [
        (x, size, aligns, *scales) for x, size, *scales in resizings(r) for aligns in (False, True)
    ]


def resizing_gradients(r: TensorMaker, samples: list[Sample]) -> list[Sample]:
    return [(r(*x.shape[:2], *size), size, [*x.shape], *rest) for x, size, *rest in samples]


def batch_norms(r: TensorMaker) -> Iterator[Sample]:
    for x in r(4, 3, 5, 2), r(3, 6).T, r(2, 3, 2, 2, 2) * 1e-3:
        for dtype, is_training in (r.dtype, True), (torch.float32, True), (r.dtype, False):
            yield x, *(r.positive(3).to(dtype) for _ in range(4)), is_training, 0.1, 1e-5
    yield r(4, 3, 5), None, None, None, None, True, 0.1, 1e-5


def batch_norm_gradients(r: TensorMaker) -> Iterator[Sample]:
    for x, weight, bias, mean, variance, is_training, momentum, eps in batch_norms(r):
        _, *saved = torch.native_batch_norm(
            x, weight, bias, mean, variance, is_training, momentum, eps
        )
        wanted = [True, weight is not None, bias is not None]
        yield r(*x.shape), x, weight, mean, variance, *saved, is_training, eps, wanted


def group_norms(r: TensorMaker) -> list[Sample]:
    return [
        (r(2, 6, 4, 3), r(6), r(6), 2, 6, 12, 3, 1e-5),
        (r(2, 6, 4, 3), r(6).float(), r(6).float(), 2, 6, 12, 1, 1e-5),
        (r(3, 8), None, None, 3, 8, 1, 2, 1e-5),
    ]


def group_norm_gradients(r: TensorMaker) -> Iterator[Sample]:
    for x, weight, bias, *sizes, eps in group_norms(r):
        _, mean, rstd = torch.ops.aten.native_group_norm(x, weight, bias, *sizes, eps)
        wanted = [True, weight is not None, bias is not None]
        yield r(*x.shape), x, mean, rstd, weight, *sizes, wanted


def distances(r: TensorMaker, *more: float) -> list[Sample]:
    return [(x, r(*x.shape), mode, *more) for x in (*r.layouts()[1:], r()) for mode in range(3)]


def binary_losses(r: TensorMaker) -> list[Sample]:
    x, target = r(3, 4).sigmoid(), r(4, 3).sigmoid().T
    return [(x, target, weight, mode) for weight in (None, r.positive(4)) for mode in range(3)]


def cross_entropies(r: TensorMaker) -> list[Sample]:
    target, weights = torch.tensor([0, 4, -100, 2, 2, 1]), (None, r.positive(5))
    return [
        (r(6, 5), target, each, -100, smoothing) for each in weights for smoothing in (0.0, 0.1)
    ]


def unpermutations(r: TensorMaker) -> list[Sample]:
    order = r.distinct(12).int()
    return [(r(12, 8), order, probs) for probs in (None, r(6, 2), r(4, 3).float())]


def lists(r: TensorMaker, count: int, *numbers: float) -> list[Sample]:
    """Lists that match. The first are longer than one launch takes, and the last have gaps."""
    choices = [(2,)] * 50, [(3, 4), (), (0,), (5,)]
    found = [[[r.positive(*sizes) for sizes in each] for _ in range(count)] for each in choices]
    found.append([[r.positive(6)[::2]] for _ in range(count)])
    return [(*each, *numbers) for each in found]


def with_numbers(samples: list[Sample]) -> list[Sample]:
    """Adds a number for each entry of the lists."""
    return [(*each, [0.25 * (1 + i // 3) for i in range(len(each[0]))]) for each in samples]


def _scalings() -> list[Sample]:
    """A GradScaler's scale and `found_inf`: none, a step that counts, and one that is skipped."""
    return [(), *((torch.tensor(2.0), torch.tensor(found)) for found in (0.0, 1.0))]


def sgd_steps(r: TensorMaker) -> Iterator[Sample]:
    for rate, scaling in zip((0.1, OnHost(torch.tensor(0.1)), 0.1), _scalings(), strict=True):
        # The momentum, dampening, and whether Nesterov's, to maximise, and the first step.
        for momentum, *rest in (
            (0.0, 0.0, False, True, False),
            (0.9, 0.0, True, False, False),
            (0.9, 0.5, False, False, True),
            (0.9, 0.5, False, True, False),
        ):
            parameters, grads, buffers = ([r(4, 5), r()] for _ in range(3))
            yield (
                parameters,
                grads,
                buffers if momentum else [],
                0.1,
                momentum,
                rate,
                *rest,
                *scaling,
            )


def class_losses(r: TensorMaker, batch: int, *image: int) -> list[Sample]:
    x = r(batch, 5, *image).log_softmax(1)
    target = torch.tensor([0, 4, -100, 2, 2, 1]).view(batch, *image)
    usual = [(x, target, w, mode, -100) for w in (None, r.positive(5)) for mode in range(3)]
    return [*usual, (x, torch.full_like(target, -100), None, 1, -100)]  # The mean of no rows.


def class_loss_gradients(
    r: TensorMaker, forward: Callable[..., Any], *sizes: int
) -> Iterator[Sample]:
    for sample in class_losses(r, *sizes):
        loss, total_weight = forward(*sample)
        yield r(*loss.shape), *sample, total_weight


def layer_norms(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 16), [16], r(16), r(16), 1e-5), (r(2, 8, 3).mT, [3, 8], None, None, 1e-5)]


def layer_norm_gradients(r: TensorMaker) -> Iterator[Sample]:
    for x, shape, weight, bias, eps in layer_norms(r):
        _, mean, rstd = torch.ops.aten.native_layer_norm(x, shape, weight, bias, eps)
        wanted = [True, weight is not None, bias is not None]
        yield r(*x.shape), x, shape, mean, rstd, weight, bias, wanted


def adam_steps(r: TensorMaker) -> Iterator[Sample]:
    for unusual, scaling in zip((False, True, False), _scalings(), strict=True):
        parameters, grads, means = ([r(4, 5), r(7), r(0)] for _ in range(3))
        if scaling and scaling[1]:
            grads = [each * 0 for each in grads]  # A card may zero those of a step that it skips.
        squares, largest = ([r.positive(4, 5), r.positive(7), r(0)] for _ in range(2))
        steps = [torch.tensor(each) for each in (1.0, 5.0, 1.0)]
        state = parameters, grads, means, squares, largest if unusual else [], steps
        rate = OnHost(torch.tensor(0.1)) if unusual else 0.1
        yield *state, rate, 0.9, 0.99, 0.1, 1e-8, unusual, unusual, *scaling


def unscalings(r: TensorMaker) -> list[Sample]:
    lasts = r(2), torch.tensor([1, torch.inf], dtype=r.dtype), r(2) * torch.nan
    return [([r(3, 4), r(0), last], torch.zeros(1), torch.tensor([0.25])) for last in lasts]


def scale_updates(_: TensorMaker) -> list[Sample]:
    states = (8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (3e38, 2, 0.0)
    return [
        (torch.tensor(scale), torch.tensor(count).int(), torch.tensor([found]), 2.0, 0.5, 3)
        for scale, count, found in states
    ]


def rms_norms(r: TensorMaker) -> list[Sample]:
    return [(r(2, 3, 32), r(32)), (r(32, 3).T, r(3, 32)), (r(3, 32), r(32).float())]


def rms_norm_gradients(r: TensorMaker) -> list[Sample]:
    norm = torch.ops.npu.npu_rms_norm
    return [(r(*x.shape), x, gamma, norm(x, gamma)[1]) for x, gamma in rms_norms(r)]


def rotations(r: TensorMaker) -> list[Sample]:
    angles = (1, 5, 1, 32), (1, 1, 3, 32), (2, 1, 3, 32), (2, 1, 1, 32), (32,)
    samples = [(r(2, 5, 3, 32), r(*each), r(*each)) for each in angles]
    samples += [(r(5, 3, 32), r(5, 1, 32), r(5, 1, 32))]
    return [(*each, mode, None) for each in samples for mode in ("half", "interleave")]


def attentions(r: TensorMaker) -> Iterator[Sample]:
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
        for by_token in (False, True) if ends else (False,):
            yield *tensors, ends, layout, 16, 0.25, 1.0, mode, 2**31 - 1, 2**31 - 1, by_token


def attention_gradients(r: TensorMaker) -> list[Sample]:
    attend = torch.ops.npu._attention
    return [(*each, r(*each[0].shape), *attend(*each)) for each in attentions(r)]
