"""Calls at the edges of dtypes and of aliasing, where the vendor's kernels alone would be wrong."""

import pytest
import torch
from torch import bfloat16, float64, half, inf, int8, int32, nan, uint8

pytestmark = [pytest.mark.cann_only, pytest.mark.filterwarnings("ignore:The operator")]


def listed_twice(t):
    torch._foreach_add_([x := t([1.0]), x], 1)
    return x


def shifted(t):
    rows = list(t([[1.0], [2], [3]]))
    torch._foreach_copy_(rows[1:], rows[:2])
    return torch.cat(rows)


def by_own_element(t):
    x = t([1.0, -2, 3])
    x[x > 0] = x[2]
    return x


def versions(t):
    torch.split_with_sizes_copy(t([1.0]), [1], out=[out := t([0.0])])
    return t(out._version)


def outcome(compute, device):
    try:
        return compute(lambda values, dtype=None: torch.tensor(values, dtype=dtype).to(device))
    except RuntimeError as error:
        return str(error).partition("\n")[0]


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: torch.isin(t([1.0, 5, 9, inf, nan]), t([1.0, 5, 9, inf] + [nan] * 20)),
        lambda t: t([1, 2], int8).clamp(max=1000),
        lambda t: t([1, 2], int32).clamp(max=2**40),
        lambda t: t([1, 2], int8).add(t([1, 2], int8), alpha=300),
        lambda t: t([2], int32) ** 2**33,
        lambda t: torch.where(t([True, False]), -1e9, t([1, 2], half)),
        lambda t: t([1, 2], half).fill_(torch.tensor(1e9)),
        lambda t: torch.searchsorted(t([1, 2, 3], int8), 300),
        lambda t: t([1000, 3], half) % 0.1,
        lambda t: t([1000, 3], bfloat16).fmod(0.1),
        lambda t: t([3, 4], uint8) // -2,
        lambda t: t([3, 4], int8) // 256,
        lambda t: t([1e-60, 0], float64).multinomial(1),
        lambda t: t([0, 1e60], float64).multinomial(1),
        lambda t: t([-6e4], half).addmv(t([[300, 300]], half), t([150, 150], half)),
        lambda t: t([-256], bfloat16).addmv(t([[256, 1]], bfloat16), t([1, 1], bfloat16)),
        lambda t: t([1e5, -99999]).mean(dtype=half),
        lambda t: torch.linspace(0, 1e5, 5, out=t([], half)),
        listed_twice,
        shifted,
        by_own_element,
        versions,
    ],
)
def test_the_result_or_the_error_is_the_cpus(compute):
    found, expected = outcome(compute, "npu"), outcome(compute, "cpu")
    if isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found.cpu(), expected)
