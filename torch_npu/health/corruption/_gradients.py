"""Samples gradients as backward computes them, before any reduction mixes the ranks' values."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_npu.distributed import _doubt
from torch_npu.health.corruption._rules import Rule, Sample
from torch_npu.npu import is_current_stream_capturing

loss_scale = 1.0


@dataclasses.dataclass
class _WatchedTensor:
    name: str
    rule: Rule
    samples: int = 0
    is_half: bool = False  # Whether its latest forward pass ran under fp16 autocast.


@dataclasses.dataclass
class _Reading:
    watched: _WatchedTensor
    number: int
    device: torch.device
    scale: float
    peak: Tensor  # On the host, once `copied` is reached.
    copied: torch.Event


class GradientMonitor:
    """Applies a rule to every `interval`-th parameter.

    A reading is judged at the end of the first backward pass by which the device has delivered it,
    so that nothing waits for the device; with `waits`, at the end of its own.
    """

    def __init__(
        self,
        make_rule: Callable[[], Rule],
        interval: int,
        waits: bool = False,
        takes_scaled_half: bool = False,
    ) -> None:
        self._make_rule = make_rule
        self._interval = interval
        self._waits = waits
        self._takes_scaled_half = takes_scaled_half
        # By module and name, since FSDP swaps the tensors.
        self._watched: weakref.WeakKeyDictionary[nn.Module, dict[str, _WatchedTensor]]
        self._watched = weakref.WeakKeyDictionary()
        self._parameters_seen = 0
        self._activations = WeakIdKeyDictionary()
        self._hooked = WeakIdKeyDictionary()
        self._readings: collections.deque[_Reading] = collections.deque()
        self._judging = threading.Lock()
        atexit.register(self._judge_the_rest)
        _doubt.pending_checks.append(lambda: self._after_backward(must_wait=True))

    def follow_modules(self) -> None:
        """Watches the parameters of every module that runs from now on."""
        nn.modules.module.register_module_forward_pre_hook(self._discover)
        # This one runs before the module's own hooks, so FSDP2's parameters are still gathered.
        nn.modules.module.register_module_forward_hook(self._after_forward)

    def watch_activation(self, activation: Tensor, weight: Tensor) -> None:
        """The weight stands for the layer, whose history goes on from step to step."""
        if weight not in self._activations:
            name = f"hooked activation {len(self._activations) + 1}"
            self._activations[weight] = _WatchedTensor(name, self._make_rule())
        self._attach(activation, self._activations[weight])

    def _discover(self, root: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or root in self._watched:
            return
        for path, module in root.named_modules(prefix=type(root).__name__):
            if module in self._watched:
                continue
            by_name = self._watched[module] = {}
            for name, parameter in module.named_parameters(recurse=False):
                if self._parameters_seen % self._interval == 0:
                    by_name[name] = _WatchedTensor(f"{path}.{name}", self._make_rule())
                self._parameters_seen += parameter.requires_grad
            # Compiled code runs no hook of the modules inside it.
            self._after_forward(module)

    def _after_forward(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        for name, watched in self._watched.get(module, {}).items():
            self._attach(getattr(module, name, None), watched)

    def _attach(self, tensor: Tensor | None, watched: _WatchedTensor) -> None:
        if tensor is None or nn.parameter.is_lazy(tensor) or not tensor.requires_grad:
            return
        watched.is_half = (
            torch.is_autocast_enabled("npu") and torch.get_autocast_dtype("npu") == torch.float16
        )
        if tensor not in self._hooked:
            self._hooked[tensor] = tensor.register_hook(functools.partial(self._read, watched))

    @torch.no_grad()
    def _read(self, watched: _WatchedTensor, gradient: Any) -> None:
        if hasattr(gradient, "to_local"):
            gradient = gradient.to_local()
        if type(gradient) is not Tensor or not self._can_judge(watched, gradient):
            return
        # It stays zero, which counts as no sample, if a recovery drops the copy.
        peak = torch.zeros((), dtype=gradient.dtype, device="cpu", pin_memory=True)
        peak.copy_(torch.linalg.vector_norm(gradient, math.inf), non_blocking=True)
        copied = torch.accelerator.current_stream(gradient.device).record_event()
        watched.samples += 1
        self._readings.append(
            _Reading(watched, watched.samples, gradient.device, loss_scale, peak, copied)
        )
        torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _can_judge(self, watched: _WatchedTensor, gradient: Tensor) -> bool:
        if gradient.device.type != "npu" or gradient.layout != torch.strided:
            return False
        if gradient.numel() == 0 or is_current_stream_capturing():
            return False
        # Loss scaling makes these large, and infinite now and then.
        if watched.is_half or gradient.dtype == torch.float16:
            return self._takes_scaled_half and loss_scale != 1
        return gradient.dtype in (torch.float32, torch.bfloat16)

    def _after_backward(self, must_wait: bool = False) -> None:
        """Raises the first error, once every reading of the pass has been judged."""
        first_error, must_wait = None, must_wait or self._waits
        with self._judging:
            while self._readings and (must_wait or self._readings[0].copied.query()):
                reading = self._readings.popleft()
                if must_wait:
                    reading.copied.synchronize()
                peak = reading.peak.item() / reading.scale
                if reading.scale != 1 and not math.isfinite(peak):
                    continue
                sample = Sample(reading.watched.name, reading.number, reading.device, peak)
                try:
                    reading.watched.rule.judge(sample)
                except RuntimeError as error:
                    first_error = first_error or error
        if first_error:
            raise first_error

    def _judge_the_rest(self) -> None:
        with contextlib.suppress(RuntimeError):  # Of a failed device, or in a forked child.
            self._after_backward()
