"""Holds what a device has computed against what the CPU has."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._torch_private import tree_map
from torch_npu.health.selftest._samples import OnHost

# Of each element, plus as much of the largest. The CPU and a card round at different places.
_TOLERANCES = {
    torch.float64: 1e-6,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# An extreme value must not excuse errors in the others.
_LARGEST_THAT_COUNTS = 100


class Mismatch(Exception):
    """An operator gave a wrong result."""


def moved(value: Any, device: str) -> Any:
    """A copy with the same strides and offset."""
    if isinstance(value, OnHost):
        return value.tensor
    if isinstance(value, list):
        return [moved(each, device) for each in value]
    if not isinstance(value, Tensor):
        return value
    whole = value.new_empty(0).set_(value.untyped_storage()).to(device, copy=True)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def compare(
    found: list[Any], expected: list[Any], sample: Any, dtype: torch.dtype, check_dtype: bool = True
) -> None:
    """Raises Mismatch, with an outline of the sample."""
    for mine, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, Tensor):
            is_close = mine == theirs
            problem = None if is_close else f"Got {mine!r} and not {theirs!r}."
        else:
            problem = _difference(mine.cpu(), theirs, dtype, check_dtype)
        if problem:
            shown = tree_map(_outline, sample)
            raise Mismatch(f"differs from the CPU for {shown}: {' '.join(problem.split())}")


def _difference(mine: Tensor, theirs: Tensor, dtype: torch.dtype, check_dtype: bool) -> str | None:
    tolerance = scale = 0.0
    if theirs.dtype in _TOLERANCES and theirs.numel() > 0:
        tolerance = max(_TOLERANCES.get(each, 0) for each in (dtype, theirs.dtype))
        scale = theirs.detach().abs().nan_to_num(0, 0).max().clamp(1, _LARGEST_THAT_COUNTS).item()
    try:
        torch.testing.assert_close(
            mine,
            theirs,
            rtol=tolerance,
            atol=tolerance * scale,
            equal_nan=True,
            check_dtype=check_dtype,
        )
    except AssertionError as error:
        return str(error)
    return None


def _outline(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
