"""The figures that hccl must reach, from the times of all cases."""

import contextlib
import math
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.distributed.collectives.contenders import MPIS, TWO_NODES
from benchmarks.outcome import against
from torch_npu.cli._bench.cases import Case

# Microseconds per call, by case and contender.
Times = dict[Case, dict[str, float]]
_Row = dict[str, float]
KIB, MIB = 1 << 10, 1 << 20


class Floor(NamedTuple):
    """`of` gives a case's figure, and raises KeyError if it lacks a contender."""

    name: str
    selects: Callable[[Case], bool]
    of: Callable[[_Row], float]
    combine: Callable[[list[float]], float]
    bound: float
    is_upper: bool = False
    limit: str = ""  # A contender that does less than a backend must, and shows what is possible.


def with_fastest_mpi(row: _Row) -> _Row:
    """Adds it as "mpi", if one has run."""
    times = [row[name] for name in MPIS if name in row]
    return row | {"mpi": min(times)} if times else row


def _ratio(slower: str, faster: str) -> Callable[[_Row], float]:
    return lambda row: row[slower] / row[faster]


def _cases(least: int = 0, most: float = math.inf, ranks: int = 0) -> Callable[[Case], bool]:
    return lambda case: least <= case.size <= most and ranks in (0, case.ranks)


def _over_mpi(sizes: str, least: int, most: float, ranks: int, bound: float) -> Floor:
    name = f"{sizes}, {ranks} ranks: speed over MPI, geometric mean"
    return Floor(
        name, _cases(least, most, ranks), _ratio("mpi", "hccl"), geometric_mean, bound, limit="bare"
    )


FLOORS = (
    _over_mpi("From 1 MiB", MIB, math.inf, 2, 2.5),
    _over_mpi("From 1 MiB", MIB, math.inf, 8, 3.5),
    Floor("From 1 MiB: speed over MPI, lowest", _cases(MIB), _ratio("mpi", "hccl"), min, 1),
    Floor(
        "From 1 MiB: time over the bare loop's, highest",
        _cases(MIB),
        _ratio("hccl", "bare"),
        max,
        1.5,
        is_upper=True,
    ),
    _over_mpi("64 KiB", 64 * KIB, 64 * KIB, 2, 1),
    _over_mpi("64 KiB", 64 * KIB, 64 * KIB, 8, 2),
    Floor(
        "64 B, 2 ranks: µs over the null backend, highest",
        _cases(64, 64, 2),
        lambda row: row["hccl"] - row["null"],
        max,
        5,
        is_upper=True,
    ),
    Floor(
        "64 B, 8 ranks: µs over that plus MPI, highest",
        _cases(64, 64, 8),
        lambda row: row["hccl"] - row["null"] - row["mpi"],
        max,
        0,
        is_upper=True,
        limit="null-yield",
    ),
    Floor("Speed over Gloo, geometric mean", _cases(), _ratio("gloo", "hccl"), geometric_mean, 60),
    Floor("Two nodes: speed over flat Gloo, lowest", _cases(), _ratio("gloo", TWO_NODES), min, 1.5),
)


def _figure(floor: Floor, times: Times, contender: str) -> tuple[float, int] | None:
    """With that contender in hccl's place, and the number of cases. None if there are none."""
    values = []
    for case in filter(floor.selects, times):
        with contextlib.suppress(KeyError):
            values.append(
                floor.of(with_fastest_mpi(times[case]) | {"hccl": times[case][contender]})
            )
    return (floor.combine(values), len(values)) if values else None


def report(times: Times) -> dict[str, float]:
    """Prints and returns the figures whose contenders have run."""
    found = {}
    for floor in FLOORS:
        if not (figure := _figure(floor, times, "hccl")):
            continue
        value, cases = figure
        found[floor.name] = value
        is_met = value <= floor.bound if floor.is_upper else value >= floor.bound
        note = against(f"at {'most' if floor.is_upper else 'least'} {floor.bound:g}", is_met)
        if limit := _figure(floor, times, floor.limit):
            note += f"  {floor.limit}: {limit[0]:.2f}"
        print(f"{floor.name:<54}{value:7.2f} of {cases:2} cases", note)
    return found
