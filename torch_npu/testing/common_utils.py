"""Test data on both devices, and conditions for skipping a test."""

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

import torch_npu
from torch_npu import npu
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu import _vendor

_Test = TypeVar("_Test", bound=Callable[..., Any])
_Pair = tuple[torch.Tensor, torch.Tensor]


def get_npu_device() -> str:
    """The device that SET_NPU_DEVICE gives the index of, or `npu:0`."""
    index = os.environ.get("SET_NPU_DEVICE", "").strip() or "0"
    if not index.isdecimal():
        raise ValueError(
            f"SET_NPU_DEVICE={index!r} is not valid. Set it to a device index, such as 0, or unset "
            "it." + pta_error(ErrCode.VALUE)
        )
    return f"npu:{int(index)}"


def set_npu_device() -> str:
    """Selects the device that `get_npu_device` names, and returns that name."""
    npu.set_device(device := get_npu_device())
    return device


def freeze_rng_state() -> contextlib.AbstractContextManager[None]:
    """A context that restores the random state of the CPU and of the current device."""
    context: contextlib.AbstractContextManager[None]
    context = torch.random.fork_rng([npu.current_device()], device_type="npu")
    return context


def iter_indices(tensor: torch.Tensor) -> Iterator[int | tuple[int, ...]]:
    """The index of each element: a number in one dimension, and a tuple in more."""
    if tensor.dim() > 0:
        yield from range(len(tensor)) if tensor.dim() == 1 else np.ndindex(*tensor.shape)


def _on_both(tensor: torch.Tensor, npu_format: int, device: str | None) -> _Pair:
    return tensor, torch_npu.npu_format_cast(tensor.to(device or get_npu_device()), npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> _Pair:
    """The same uniform values on the CPU and the NPU. `item` is a NumPy dtype, format and shape."""
    dtype, npu_format, shape = item[:3]
    values = np.random.uniform(minValue, maxValue, shape).astype(dtype)
    return _on_both(torch.from_numpy(values), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: float = -5,
    max_value: float = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> _Pair:
    """The same random values on the CPU and the NPU."""
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    bounds = {} if dtype == torch.bool else {"low": min_value, "high": max_value + is_whole}
    values = torch.testing.make_tensor(
        tuple(shape),
        dtype=dtype,
        device="cpu",
        exclude_zero=no_zero,
        **bounds,  # type: ignore[arg-type]
    )
    return _on_both(values, npu_format, device)


def _skip_unless(condition: Callable[[], bool], reason: str) -> Callable[[_Test], _Test]:
    """Asks when the test runs, since asking on import would open a device before any fork."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def checked(*arguments: Any, **options: Any) -> Any:
            if not condition():
                raise unittest.SkipTest(reason)
            return test(*arguments, **options)

        return checked  # type: ignore[return-value]

    return decorate


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    """Skips unless that many devices are visible."""
    return _skip_unless(
        lambda: npu.device_count() >= npu_number_needed, f"needs {npu_number_needed} NPUs"
    )


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[_Test], _Test]:
    """Skips unless the chip's name starts with one of these. The host driver counts as a 910B."""

    def is_supported() -> bool:
        name = npu.get_device_name()
        chip = name if name.startswith("Ascend") else "Ascend910B"
        return chip.startswith(tuple(supported_devices))

    return _skip_unless(is_supported, f"needs one of {', '.join(supported_devices)}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[_Test], _Test]:
    """Skips unless that part of CANN is installed, in `base_version` or a later one."""
    return _skip_unless(
        lambda: _vendor._is_gte_cann_version(base_version, module),
        f"needs {module} {base_version}",
    )
