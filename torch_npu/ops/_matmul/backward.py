"""`aten.matmul_backward`, which Ascend code calls and PyTorch has only for nested tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def _matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    left, right = self, other
    if other.dim() == 1:
        right, grad = other[:, None], grad.unsqueeze(-1)
    if self.dim() == 1:
        left, grad = self[None], grad.unsqueeze(-2)

    def gradient(product: Tensor, factor: Tensor, given: Tensor) -> Tensor:
        return product.sum_to_size(factor.shape).reshape(given.shape).contiguous()

    return (
        gradient(grad @ right.mT, left, self) if mask[0] else None,
        gradient(left.mT @ grad, right, other) if mask[1] else None,
    )


_library.impl("matmul_backward", _matmul_backward, "PrivateUse1")
_library.impl("matmul_backward", _matmul_backward, "Meta")
