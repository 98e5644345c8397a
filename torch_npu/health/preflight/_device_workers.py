"""The devices under test, each with its process and its entry in the report."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch_npu.health.checks._failures import Failure
from torch_npu.health.preflight._baseline import Baseline
from torch_npu.health.preflight._report import Device
from torch_npu.health.preflight._tester import DeviceTester
from torch_npu.health.preflight._worker_pool import WorkerPool

SAMPLING_SECONDS = 10.0  # After which no further pass of speed samples starts.
VENDOR_TIMEOUTS = 20  # The vendor's tests may take this many times as long as a step of ours.


@dataclass
class Options:
    indices: Mapping[int, int]
    """This process's index of each physical device to test."""
    duration: float
    timeout: float
    baseline: Baseline | None
    progress: Callable[[str], None]


class DeviceWorkers(WorkerPool):
    """A `DeviceTester` for each device, by its physical id."""

    def __init__(self, options: Options, devices: Iterable[Device]) -> None:
        super().__init__()
        self.options = options
        self.devices = {device.id: device for device in devices}
        self.ports: dict[int, int] = {}
        self._secret = secrets.token_hex()  # Other users can reach the stores at these ports.

    @property
    def present(self) -> list[int]:
        return [each for each in self.devices if each in self]

    def start(self, ids: list[int]) -> dict[int, float]:
        """Gives these devices new processes, and returns the share of their memory in use."""
        self.stop(*ids)
        for each in ids:
            tester = DeviceTester(
                each, self.options.indices[each], len(ids), self.options.timeout, self._secret
            )
            self.fork(each, tester)
        used = {}
        for each, answer in self.ask(ids, "open", extra=self.options.timeout).items():
            self.devices[each].name, used[each], self.ports[each] = answer
        return used

    def ask(self, ids: list[int], *call: Any, extra: float = 0) -> dict[int, Any]:
        """The answers of the devices that took the step. The others are marked and excluded."""
        answers = self.call(dict.fromkeys(ids, call), self.options.timeout + extra)
        for each in ids:
            if isinstance(answers[each], Failure):
                failure = answers.pop(each)
                self.exclude(each, failure.status, failure.reason)
        return answers

    def exclude(self, device: int, status: str, reason: str) -> None:
        self.devices[device].mark(status, reason)
        self.stop(device)
