"""Reads the NPU_ASD variables. Spaces and letter case are forgiven."""

import dataclasses
import math
import os
from typing import Any

from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn

_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """NPU_ASD_CONFIG. Times are in minutes."""

    enable: bool = False
    with_checksum: bool = False
    cooldown: float = 5.0
    strikes_num: int = 3
    strikes_window: float = 480.0
    checksum_cooldown: float = 180.0
    upper_thresh1: float = 1e6
    upper_thresh2: float = 100.0
    grad_sample_interval: int = 3


@dataclasses.dataclass(frozen=True)
class Limits:
    """The older check. Each pair is the limit of a fault, then that of a warning."""

    level: int
    upper: tuple[float, float]
    jump: tuple[float, float]

    @property
    def raises(self) -> bool:
        """Whether a fault stops the job."""
        return self.level >= 2


def read_config() -> Config:
    """NPU_ASD_CONFIG, with defaults. An unknown key or a bad number only warns."""
    defaults = dataclasses.asdict(Config())
    given: dict[str, Any] = {}
    for entry in filter(None, _text("NPU_ASD_CONFIG").split(",")):
        key, colon, text = entry.partition(":")
        if not colon:
            raise _refusal("NPU_ASD_CONFIG", "takes key:value pairs, as in enable:true,cooldown:5")
        if key not in defaults:
            warn(f"NPU_ASD_CONFIG has no key {key!r}. Its keys are {', '.join(defaults)}.")
        elif isinstance(defaults[key], bool):
            if text not in _BOOLEANS:
                raise _refusal("NPU_ASD_CONFIG", f"takes true or false for {key}")
            given[key] = _BOOLEANS[text]
        elif (number := _positive(text)) and type(defaults[key])(number) == number:
            given[key] = type(defaults[key])(number)
        else:
            kind = "whole number" if isinstance(defaults[key], int) else "number"
            warn(
                f"NPU_ASD_CONFIG takes a positive {kind} for {key}, not {text!r}. "
                f"It stays {defaults[key]:g}."
            )
    return Config(**given)


def read_limits() -> Limits | None:
    """NPU_ASD_ENABLE and its thresholds, or None if that check is off."""
    level = _text("NPU_ASD_ENABLE") or "0"
    if level not in ("0", "1", "2", "3"):
        raise _refusal("NPU_ASD_ENABLE", "must be from 0 to 3")
    if level == "0":
        return None
    upper = _pair("NPU_ASD_UPPER_THRESH", (1_000_000, 10_000))
    return Limits(int(level), upper, _pair("NPU_ASD_SIGMA_THRESH", (100_000, 5_000)))


def _pair(name: str, default: tuple[int, int]) -> tuple[float, float]:
    if not (text := _text(name)):
        return default
    first, _, second = text.partition(",")
    if (fault := _positive(first)) and (warning := _positive(second)):
        return fault, warning
    warn(f"{name} takes two positive numbers, not {text!r}. It stays {default[0]},{default[1]}.")
    return default


def _text(name: str) -> str:
    return "".join(os.environ.get(name, "").lower().split())


def _positive(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def _refusal(name: str, expectation: str) -> RuntimeError:
    return RuntimeError(
        f"{name}={os.environ[name]!r} is not valid. It {expectation}." + pta_error(ErrCode.VALUE)
    )
