"""A healthy node's report, as the standard for another node's speeds."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_npu.health.checks._links import Pair
from torch_npu.health.checks._timing import REFERENCE_SPEEDS
from torch_npu.health.preflight._report import SCHEMA
from torch_npu_watchdog.files import read_bounded

_LARGEST_FILE = 4 << 20


@dataclass
class Baseline:
    names: set[str]
    sizes: dict[str, int]
    speeds: dict[str, float]
    bandwidths: dict[Pair, float]

    def bandwidths_for(self, pairs: list[Pair]) -> dict[Pair, float]:
        """A pair that it lacks is held to its typical link."""
        if not self.bandwidths:
            return {}
        typical = statistics.median_low(self.bandwidths.values())
        return {pair: self.bandwidths.get(pair, typical) for pair in pairs}


def read_baseline(path: Path) -> Baseline:
    """Raises ValueError with the reason."""
    try:
        report = json.loads(read_bounded(path, _LARGEST_FILE))
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}). Make it with --json") from None
    if not isinstance(report, dict) or not {"schema", "verdict"} <= report.keys():
        raise ValueError("it is not a report of `torch-npu preflight --json`")
    if report["schema"] != SCHEMA:
        raise ValueError(f"its schema is {report['schema']!r}, and this release reads {SCHEMA}")
    if report["verdict"] != "healthy":
        raise ValueError(f"its verdict is {report['verdict']!r}. Use a healthy node's report")
    try:
        return _parse(report)
    except KeyError as error:
        raise ValueError(f"it lacks the field {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"its measurements are damaged: {error}") from None


def _parse(report: dict[str, Any]) -> Baseline:
    sizes, devices = report["sizes"], report["devices"]
    for name, yardstick in REFERENCE_SPEEDS.items():
        if sizes[name] not in yardstick.sizes:
            raise ValueError(f"{sizes[name]!r} is no size of the {name} test")
    return Baseline(
        {str(device["name"]) for device in devices},
        {name: int(sizes[name]) for name in REFERENCE_SPEEDS},
        {
            name: statistics.median_low([_speed(device["speeds"][name]) for device in devices])
            for name in REFERENCE_SPEEDS
        },
        {_pair(*link["devices"]): _speed(link["bandwidth"]) for link in report["links"]},
    )


def _pair(one: Any, other: Any) -> Pair:
    if not isinstance(one, int) or not isinstance(other, int):
        raise ValueError(f"{one!r} and {other!r} are no pair of devices")
    return min(one, other), max(one, other)


def _speed(value: Any) -> float:
    if not isinstance(value, int | float) or not 1 < value < 1e30:
        raise ValueError(f"{value!r} is no speed")
    return float(value)
