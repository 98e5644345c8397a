"""Applies a `score_mod`, its gradient or a `mask_mod`, which take scalars, to a tile of scores."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_npu.ops._common import check
from torch_npu.ops._common.define import widened

OP = "flex_attention"


class _TracedOperators(TorchFunctionMode):
    """Adapts two things that tracing puts in a mod, and that PyTorch leaves to Triton."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.flex_lib.zeros_and_scatter.default:
            args = *args[:2], widened(args[2])  # It adds up a gradient from a whole tile.
        # vmap would call a primitive once for each score.
        if func is torch.ops.prims.convert_element_type.default:
            func = Tensor.to
        return getattr(func, "impl_aten", func)(*args, **(kwargs or {}))


class _WithoutHidden(TorchFunctionMode):
    """Keeps a masked score, for which the mod may give NaN, out of a captured tensor's gradient."""

    def __init__(self, is_hidden: Tensor) -> None:
        self._is_hidden = is_hidden

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.flex_lib.zeros_and_scatter.default:
            args = *args[:2], args[2].masked_fill(self._is_hidden, 0)
        return func(*args, **(kwargs or {}))


def _for_each_score(
    function: Callable[..., Any], indices: Sequence[Tensor], *values: Tensor
) -> Any:
    """Maps `function(b, h, q, k, *values)` over a tile."""
    # Dynamo takes seconds to import, and `flex_attention` has done so by now.
    from torch_npu._torch_private.dynamo_runtime import TransformGetItemToIndex

    for dim in reversed(range(4)):
        in_dims = *(0 if each == dim else None for each in range(4)), *[0] * len(values)
        function = torch.vmap(function, in_dims)
    with _TracedOperators(), TransformGetItemToIndex():
        return function(*indices, *values)


def _without_repeats(tensor: Tensor) -> Tensor:
    """`vmap` expands a result along the indices that it does not depend on."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:4])]


def allowed(
    mask_mod: Callable[..., Tensor], captured: Sequence[Any], indices: Sequence[Tensor]
) -> Tensor:
    """Broadcasts to the tile."""
    answers = _for_each_score(lambda *index: mask_mod(*index, *captured), indices)
    return _without_repeats(answers).bool()


class ScoreMod:
    """A `score_mod`, which adds up the gradients of the tensors that it captures."""

    def __init__(self, function: Callable[..., Tensor], captured: Sequence[Any]) -> None:
        self._function, self._captured = function, captured
        self._totals: dict[int, Tensor] = {}

    def forward(self, indices: Sequence[Tensor], scores: Tensor) -> Tensor:
        """May be `scores` itself."""

        def modify(b: Tensor, h: Tensor, q: Tensor, k: Tensor, score: Tensor) -> Tensor:
            return self._function(score, b, h, q, k, *self._captured)

        modified: Tensor = _for_each_score(modify, indices, scores)
        return modified.to(scores.dtype)

    def backward(
        self,
        joint_graph: Callable[..., Sequence[Tensor | None]],
        indices: Sequence[Tensor],
        scores: Tensor,
        grad: Tensor,
        hidden: Tensor,
    ) -> Tensor:
        """The gradient of `scores`. PyTorch has traced `joint_graph` from the function."""

        def gradients(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *values: Tensor) -> Any:
            score, upstream, is_hidden = values
            with _WithoutHidden(is_hidden):
                results = joint_graph(score, b, h, q, k, upstream, *self._captured)
            dscore, _, _, _, _, *others = results
            found = {place: each for place, each in enumerate(others) if each is not None}
            return torch.zeros_like(score) if dscore is None else dscore, found

        dscores, others = _for_each_score(
            gradients, indices, scores, grad, hidden.expand_as(scores)
        )
        for place, each in others.items():
            self._totals[place] = _summed(each, hidden) + self._totals.get(place, 0)
        return dscores.to(scores.dtype)  # type: ignore[no-any-return]

    def gradients(self) -> tuple[Tensor | None, ...]:
        """Of what it captures, from all calls of `backward`."""
        results = [
            each.new_zeros(each.shape) if isinstance(each, Tensor) else None
            for each in self._captured
        ]
        for place, total in self._totals.items():
            results[place].copy_(total)  # type: ignore[union-attr]
        return tuple(results)


def _summed(gradient: Tensor, hidden: Tensor) -> Tensor:
    """A scalar has a gradient for each score. PyTorch has added up those of an indexed tensor."""
    if gradient.dim() == 4:
        return widened(gradient).masked_fill(hidden, 0).sum()
    total = _without_repeats(gradient)
    if total.shape[:4].numel() > 1:
        raise check.unsupported(OP, "the gradient of a tensor that score_mod uses without indexing")
    return total[0, 0, 0, 0]
