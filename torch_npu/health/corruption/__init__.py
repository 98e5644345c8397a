"""Checks for silent data corruption. Loaded only when one is asked for."""

import functools
import math

import torch

from torch_npu._errors import ErrCode, pta_error
from torch_npu.health.corruption import _gradients, _settings
from torch_npu.health.corruption._gradients import GradientMonitor
from torch_npu.health.corruption._rules import SpikeRule, StrikeCounter, ThresholdRule


@functools.cache
def start() -> None:
    """Turns on what the environment asks for."""
    config, older = _settings.read_config(), _threshold_monitor()
    if older:
        older.follow_modules()
    if not config.enable:
        return
    checksums = None
    if config.with_checksum:
        from torch_npu.health.corruption._products import MatmulChecker

        checksums = MatmulChecker(config.cooldown * 60, config.checksum_cooldown * 60)
    strikes = StrikeCounter(config, checksums.request if checksums else None)
    GradientMonitor(
        lambda: SpikeRule(config, strikes), config.grad_sample_interval
    ).follow_modules()


@functools.cache
def _threshold_monitor() -> GradientMonitor | None:
    limits = _settings.read_limits()
    if limits is None:
        return None
    return GradientMonitor(
        lambda: ThresholdRule(limits), interval=3, waits=limits.raises, takes_scaled_half=True
    )


def set_loss_scale(scale: float) -> None:
    """Tells the checks what the loss is multiplied by, so that they can divide it out."""
    if not 0 < float(scale) < math.inf:
        raise ValueError(
            f"The loss scale must be positive and finite, but is {scale}."
            + pta_error(ErrCode.VALUE)
        )
    _gradients.loss_scale = float(scale)


def watch_activation(activation: torch.Tensor, weight: torch.Tensor) -> None:
    """Checks the gradient of `activation` too, if NPU_ASD_ENABLE is set."""
    if not isinstance(activation, torch.Tensor) or not isinstance(weight, torch.Tensor):
        raise TypeError(
            f"Expected two tensors, but got {type(activation)} and {type(weight)}."
            + pta_error(ErrCode.TYPE)
        )
    if monitor := _threshold_monitor():
        monitor.watch_activation(activation, weight)
