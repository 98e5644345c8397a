"""A healthy node's report, as the standard for another node's speeds."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

from torch_npu.health.checks._links import Pair
from torch_npu.health.checks._timing import REFERENCE_SPEEDS
from torch_npu.health.preflight._report import SCHEMA, Report
from torch_npu_watchdog.files import read_bounded

_LARGEST_FILE = 4 << 20


@dataclass
class Baseline:
    """The devices' names, the sizes of their work, and the speeds that they reached."""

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
    """Reads the file that `--baseline` names. Raises ValueError if it cannot serve."""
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
        return _baseline_of(msgspec.convert(report, Report))
    except KeyError as error:
        raise ValueError(f"it lacks the field {error}") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f"its measurements are damaged: {error}") from None


def _baseline_of(report: Report) -> Baseline:
    for name, reference in REFERENCE_SPEEDS.items():
        if report.sizes[name] not in reference.sizes:
            raise ValueError(f"{report.sizes[name]} is no size of the {name} test")
    return Baseline(
        {device.name for device in report.devices},
        {name: report.sizes[name] for name in REFERENCE_SPEEDS},
        {
            name: statistics.median_low(_speed(device.speeds[name]) for device in report.devices)
            for name in REFERENCE_SPEEDS
        },
        {(min(link.devices), max(link.devices)): _speed(link.bandwidth) for link in report.links},
    )


def _speed(value: float | None) -> float:
    if value is None or not 1 < value < 1e30:
        raise ValueError(f"{value} is no speed")
    return value
