"""Checks a matrix product by its row sums, in time that grows with the matrices' sizes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu._errors import ErrCode, pta_error

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MARGIN = 5  # Times the estimated rounding error.


def matmul_checksum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Whether `c`, which `a @ b` gave, is faulty: a bool scalar on their device.

    If the row sums disagree, the product is computed again. True means that this gave another
    result, which is then in `c`. The call waits for the device.
    """
    for name, tensor in zip("abc", (a, b, c), strict=True):
        if not isinstance(tensor, Tensor) or tensor.device.type != "npu":
            got = f"on {tensor.device}" if isinstance(tensor, Tensor) else type(tensor)
            raise TypeError(
                f"matmul_checksum takes npu tensors, but {name} is {got}."
                + pta_error(ErrCode.PARAM)
            )
    if not a.dtype == b.dtype == c.dtype or c.dtype not in DTYPES:
        raise TypeError(
            "matmul_checksum takes bfloat16, float16 or float32, the same for all three, but got "
            f"{a.dtype}, {b.dtype} and {c.dtype}." + pta_error(ErrCode.TYPE)
        )
    if c.shape != _product_shape(a, b):
        raise ValueError(
            "matmul_checksum takes two matrices, or batches of them, and their product, but got "
            f"sizes {list(a.shape)}, {list(b.shape)} and {list(c.shape)}."
            + pta_error(ErrCode.VALUE)
        )
    with torch.autocast("npu", enabled=False):
        return torch.tensor(repair_product(a, b, c, lambda: a @ b), device=c.device)


@torch.no_grad()
def repair_product(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    compute: Callable[[], Tensor],
    addend: Tensor | None = None,
    alpha: float = 1,
) -> bool:
    """True if `c` was not `alpha * a @ b + addend`, and now is what `compute` gave instead."""
    if c.numel() == 0:
        return False
    wide_a, wide_b, wide_c = a.float(), b.float(), c.float()
    # Without a matrix product, which is what is in doubt.
    expected = alpha * (wide_a * wide_b.sum(-1).unsqueeze(-2)).sum(-1)
    size = abs(alpha) * _row_norms(wide_a) * _row_norms(wide_b.flatten(-2)).unsqueeze(-1)
    if addend is not None:
        addend = addend.float().expand_as(c)
        expected, size = expected + addend.sum(-1), size + _row_norms(addend)
    # Roundings are independent, so they add up as a norm: those of the sums, and of the results.
    summing = _MARGIN * torch.finfo(torch.float32).eps * size
    rounding = torch.finfo(c.dtype).eps / 2
    allowed = summing + _MARGIN * rounding / math.sqrt(3) * _row_norms(wide_c)
    if ((wide_c.sum(-1) - expected).abs() <= allowed).logical_and(allowed < math.inf).all():
        return False
    again = compute()
    wide_again = again.float()
    # Another kernel may have made `c`, and rounded differently.
    allowed = summing.unsqueeze(-1) + 4 * rounding * wide_again.abs()
    is_close = ((wide_again - wide_c).abs() <= allowed) & (wide_again.abs() < math.inf)
    if (is_close | (again == c) | (again.isnan() & c.isnan())).all():
        return False
    c.data.copy_(again)  # Autograd may have saved `c`, and should see the right values.
    return True


def _row_norms(matrix: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrix, dim=-1)
    return norms


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        return None
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        return None
    return (*batch, a.shape[-2], b.shape[-1])
