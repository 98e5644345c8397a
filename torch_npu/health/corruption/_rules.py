"""Decides whether a gradient is too large to be honest. A rule keeps one gradient's history."""

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from torch_npu._errors import ErrCode, pta_error
from torch_npu.distributed import _doubt
from torch_npu.health.corruption._report import logger, this_rank
from torch_npu.health.corruption._settings import Config, Limits

_WARM_UP_SAMPLES = 10
_DECAY = 0.99


class Sample(NamedTuple):
    """One gradient's size in one backward pass."""

    name: str
    number: int  # Of this gradient's samples, from 1.
    device: torch.device
    peak: float  # The largest absolute element, without the loss scale.

    def __str__(self) -> str:
        return (
            f"{this_rank(self.device)}: the gradient of {self.name} reached {self.peak:.3g} "
            f"in its backward pass {self.number}"
        )


class Rule(Protocol):
    """What a `GradientMonitor` applies to the samples of one gradient."""

    def judge(self, sample: Sample) -> None:
        """Takes the next sample, and logs or raises if it is an anomaly."""


class StrikeCounter:
    """Counts a process's anomalies. Those within the cooldown of the last strike are part of it."""

    def __init__(self, config: Config, escalate: Callable[[], None] | None) -> None:
        self._config = config
        self._escalate = escalate
        self._times: collections.deque[float] = collections.deque()
        self._quiet_until = -math.inf

    def add(self, sample: Sample, usual: float | None) -> None:
        """Logs an anomaly as a strike, and escalates at the configured number."""
        config, now = self._config, time.monotonic()
        _doubt.note(config.cooldown * 60)
        if now < self._quiet_until:
            return
        self._quiet_until = now + config.cooldown * 60
        while self._times and now - self._times[0] > config.strikes_window * 60:
            self._times.popleft()
        self._times.append(now)
        logger.warning(
            "Gradient spike on %s%s. Strike %d of %d.",
            sample,
            "" if usual is None else f", where {usual:.3g} is usual",
            len(self._times),
            config.strikes_num,
        )
        if len(self._times) < config.strikes_num:
            return
        self._times.clear()
        logger.warning(
            "Suspected silent data corruption on %s: %d gradient spikes within %g minutes.",
            this_rank(sample.device),
            config.strikes_num,
            config.strikes_window,
        )
        if self._escalate:
            self._escalate()


class SpikeRule:
    """Compares the square of the peak with its moving average."""

    def __init__(self, config: Config, strikes: StrikeCounter) -> None:
        self._config = config
        self._strikes = strikes
        self._accepted = 0
        self._average = 0.0
        self._previous = 0.0

    def judge(self, sample: Sample) -> None:
        """Counts a strike for a peak that is not finite, or far above the average."""
        value = sample.peak * sample.peak
        if value == 0:
            return
        is_warm = self._accepted >= _WARM_UP_SAMPLES
        mean = self._average / (1 - _DECAY**self._accepted) if is_warm else math.inf
        usual = math.sqrt(mean) if is_warm else None
        if not math.isfinite(value):
            self._strikes.add(sample, usual)
            return
        if min(value, abs(value - self._previous)) > mean * self._config.upper_thresh1:
            self._strikes.add(sample, usual)
        if value <= mean * self._config.upper_thresh2:
            self._average = _DECAY * self._average + (1 - _DECAY) * value
            self._accepted += 1
        self._previous = value


class ThresholdRule:
    """The older check: limits on the peak itself, and on its jump over all earlier ones."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._accepted = 0
        self._highest = 0.0
        self._was_faulty = False

    def judge(self, sample: Sample) -> None:
        """Logs a peak beyond a limit, and raises for a fault if the level says so."""
        limits = self._limits
        if limits.level == 3:
            logger.info("On %s; the highest so far is %.3g.", sample, self._highest)
        if sample.peak == 0:
            return
        jump = sample.peak / self._highest if self._accepted >= _WARM_UP_SAMPLES else 0
        is_faulty = not sample.peak <= limits.upper[0] or jump > limits.jump[0]
        was_faulty, self._was_faulty = self._was_faulty, is_faulty
        if is_faulty:
            message = f"Suspected silent data corruption on {sample}."
            if not was_faulty:  # Once NaN is in the weights, every step would say so.
                logger.error("%s", message)
            if limits.raises:
                raise RuntimeError(message + pta_error(ErrCode.VALUE))
            _doubt.note()  # The optimizer is about to use it.
            return
        if sample.peak > limits.upper[1] or jump > limits.jump[1]:
            logger.warning("Gradient spike on %s.", sample)
        self._highest = max(self._highest, sample.peak)
        self._accepted += 1
