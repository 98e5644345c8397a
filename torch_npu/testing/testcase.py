"""The base class of Ascend projects' tests."""

import random
import unittest
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu.testing.common_utils import set_npu_device

_SEED = 666
_NUMERIC = (torch.Tensor, np.ndarray, np.generic, Number)


def run_tests() -> None:
    """Runs the tests of the main module."""
    unittest.main()


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.from_numpy(np.array(value))
    return value.detach().cpu().to_dense()


def _distances(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """0 between equal values and between two NaNs; infinite between a NaN and a number."""
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    if x.dtype == y.dtype == torch.int64:  # Large neighbours are one float64.
        return (x.to(wide) - y.to(wide)).abs().maximum(x != y)
    x, y = x.to(wide), y.to(wide)
    apart = (x - y).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return apart.masked_fill((x == y) | (x.isnan() & y.isnan()), 0)


class TestCase(unittest.TestCase):
    """Compares tensors of any device, arrays and numbers, also inside lists and dicts."""

    precision = 1e-5
    exact_dtype = False

    @classmethod
    def setUpClass(cls) -> None:
        """Selects the device that SET_NPU_DEVICE names."""
        set_npu_device()

    def setUp(self) -> None:
        """Seeds Python, NumPy and PyTorch."""
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch.manual_seed(_SEED)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        *,
        msg: str = "",
    ) -> None:
        """No element differs by more than `prec`. Equal infinities always agree."""
        if isinstance(prec, str):
            message = prec
        limit = self.precision if prec is None or isinstance(prec, str) else prec
        checks_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        for left, right in self._tensor_pairs(x, y, message or msg):
            if checks_dtype:
                super().assertEqual(left.dtype, right.dtype, message or msg)
            self._assert_mismatches_at_most(
                _distances(left, right) > limit, 0, left, right, message or msg
            )

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: float | str | None = None, message: str = "", *, msg: str = ""
    ) -> None:
        """Fails where `assertEqual` would pass."""
        try:
            self.assertEqual(x, y, prec)
        except self.failureException:
            return
        self.fail(f"{x!r} equals {y!r}. {prec if isinstance(prec, str) else message or msg}")

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Shapes and dtypes match, and the values do within `prec`, or `prec16` in half precision.

        That holds absolutely or relatively, for all elements but a fraction of that same size.
        """
        for left, right in self._tensor_pairs(x, y, message or ""):
            if auto_trans_dtype:
                left = left.to(right.dtype)
            super().assertEqual(left.dtype, right.dtype, message)
            limit = prec16 if left.dtype in (torch.float16, torch.bfloat16) else prec
            apart = _distances(left, right)
            zero = torch.zeros(())
            size = torch.maximum(_distances(left, zero), _distances(right, zero))
            misses = min(apart > limit, apart > limit * size, key=torch.count_nonzero)
            spare = 0 if left.dtype == torch.bool else limit * left.numel()
            self._assert_mismatches_at_most(apart.isinf(), 0, left, right, message or "")
            self._assert_mismatches_at_most(misses, spare, left, right, message or "")

    def _tensor_pairs(
        self, x: Any, y: Any, message: str
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The numeric leaves, on the CPU and of equal shapes. All else must be equal as it is."""

        def is_list(value: object) -> bool:
            return isinstance(value, Sequence) and not isinstance(value, (str, bytes))

        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                yield from self._tensor_pairs(x[key], y[key], message)
        elif is_list(x) and is_list(y):
            super().assertEqual(len(x), len(y), message)
            for left, right in zip(x, y, strict=True):
                yield from self._tensor_pairs(left, right, message)
        elif isinstance(x, int) and isinstance(y, int):
            super().assertEqual(x, y, message)  # Of any size, and exactly.
        elif all(isinstance(each, _NUMERIC) or is_list(each) for each in (x, y)):
            left, right = _as_tensor(x), _as_tensor(y)
            # A plain number or list takes the other's floating-point type.
            if (is_list(x) or type(x) is float) and right.is_floating_point():
                left = left.to(right.dtype)
            if (is_list(y) or type(y) is float) and left.is_floating_point():
                right = right.to(left.dtype)
            if (isinstance(x, Number) or isinstance(y, Number)) and left.numel() == right.numel():
                left, right = left.reshape(()), right.reshape(())
            super().assertEqual(left.shape, right.shape, message)
            yield left, right
        else:
            super().assertEqual(x, y, message)

    def _assert_mismatches_at_most(
        self, misses: torch.Tensor, spare: float, x: torch.Tensor, y: torch.Tensor, message: str
    ) -> None:
        if (count := int(misses.sum())) > spare:
            first = tuple(misses.nonzero()[0].tolist())
            self.fail(
                f"{count} of {x.numel()} elements differ, the first at {first}: "
                f"{x[first].item()} and {y[first].item()}. {message}".rstrip()
            )
