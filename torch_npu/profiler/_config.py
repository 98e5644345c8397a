"""The options of `torch_npu.profiler` that `torch.profiler` does not have."""

import enum
from collections.abc import Sequence
from typing import TypeVar

from torch_npu._errors import ErrCode, prof_error
from torch_npu._warnings import warn

_Choice = TypeVar("_Choice", bound=enum.Enum)


class ProfilerLevel(str, enum.Enum):
    """How much the vendor's profiler would record. Here every level records the same."""

    Level_none = "Level_none"
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"


class AiCMetrics(str, enum.Enum):
    """The counters of the AI cores. Asking for any warns, since they are not recorded."""

    AiCoreNone = "AiCoreNone"
    PipeUtilization = "PipeUtilization"
    ArithmeticUtilization = "ArithmeticUtilization"
    Memory = "Memory"
    MemoryL0 = "MemoryL0"
    MemoryUB = "MemoryUB"
    MemoryAccess = "MemoryAccess"
    ResourceConflictRatio = "ResourceConflictRatio"
    L2Cache = "L2Cache"


class ExportType(str, enum.Enum):
    """The format of a profile's tables. `Db` warns, and gives text too."""

    Text = "text"
    Db = "db"


class HostSystem(str, enum.Enum):
    """The host's resources. Asking for any warns, since they are not sampled."""

    CPU = "cpu"
    MEM = "mem"
    DISK = "disk"
    NETWORK = "network"
    OSRT = "osrt"


class ExperimentalConfig:
    """The options of `profile` that PyTorch's does not have.

    Those that need the vendor's profiling service warn, and the rest is recorded.
    """

    def __init__(
        self,
        profiler_level: ProfilerLevel | str = ProfilerLevel.Level0,
        aic_metrics: AiCMetrics | str | None = None,
        l2_cache: bool = False,
        msprof_tx: bool = False,
        mstx: bool = False,
        data_simplification: bool = True,
        record_op_args: bool = False,
        op_attr: bool = False,
        gc_detect_threshold: float | None = None,
        export_type: ExportType | str | Sequence[ExportType | str] | None = None,
        host_sys: Sequence[HostSystem | str] | None = None,
        sys_io: bool = False,
        sys_interconnection: bool = False,
        mstx_domain_include: Sequence[str] | None = None,
        mstx_domain_exclude: Sequence[str] | None = None,
    ) -> None:
        _choose(ProfilerLevel, "profiler_level", profiler_level)
        metrics = _choose(AiCMetrics, "aic_metrics", aic_metrics or AiCMetrics.AiCoreNone)
        if gc_detect_threshold is not None and not (
            isinstance(gc_detect_threshold, int | float) and gc_detect_threshold >= 0
        ):
            raise _invalid_option(
                "gc_detect_threshold", "milliseconds, 0 or more", gc_detect_threshold
            )
        if mstx_domain_include and mstx_domain_exclude:
            raise ValueError(
                "Give mstx_domain_include or mstx_domain_exclude, not both."
                + prof_error(ErrCode.PARAM)
            )
        self._keeps_raw_trace = not data_simplification
        self._gc_threshold = gc_detect_threshold
        self._included = _domains("mstx_domain_include", mstx_domain_include)
        self._excluded = _domains("mstx_domain_exclude", mstx_domain_exclude)
        check_export_type(export_type)
        asked = {
            "aic_metrics": metrics is not AiCMetrics.AiCoreNone,
            "l2_cache": l2_cache,
            "record_op_args": record_op_args,
            "op_attr": op_attr,
            "host_sys": [_choose(HostSystem, "host_sys", each) for each in _as_list(host_sys)],
            "sys_io": sys_io,
            "sys_interconnection": sys_interconnection,
        }
        if names := [name for name, value in asked.items() if value]:
            warn(
                f"The profile will have no data for {', '.join(names)}: that needs the vendor's "
                "profiling service, which this package does not use."
            )

    def _shows_domain(self, domain: str) -> bool:
        return domain in self._included if self._included else domain not in self._excluded


def check_export_type(given: object) -> None:
    """Refuses an unknown format, and warns of one that is not written."""
    if ExportType.Db in [_choose(ExportType, "export_type", each) for each in _as_list(given)]:
        warn("ExportType.Db is not supported. The profile is written as text.", stacklevel=3)


def _as_list(given: object) -> list[object]:
    if isinstance(given, list | tuple | set | frozenset):
        return list(given)
    return [] if given is None else [given]


def _choose(choices: type[_Choice], option: str, given: object) -> _Choice:
    for choice in choices:
        if isinstance(given, str) and given.strip().lower() == choice.name.lower():
            return choice
    raise _invalid_option(
        option, "one of " + ", ".join(f"{choices.__name__}.{c.name}" for c in choices), given
    )


def _domains(option: str, given: object) -> frozenset[object]:
    if not all(isinstance(each, str) for each in _as_list(given)):
        raise _invalid_option(option, "a list of names", given)
    return frozenset(_as_list(given))


def _invalid_option(option: str, expected: str, given: object) -> ValueError:
    return ValueError(
        f"{option} must be {expected}, but got {given!r}." + prof_error(ErrCode.VALUE)
    )
