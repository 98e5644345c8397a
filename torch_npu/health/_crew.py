"""The devices under test, each with its process and its entry in the report."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch_npu.health._baseline import Baseline
from torch_npu.health._failures import Failure
from torch_npu.health._report import Device
from torch_npu.health._tester import Tester
from torch_npu.health._workers import Workers

SAMPLING_SECONDS = 10.0  # After which no further pass of speed samples starts.
VENDOR_TIMEOUTS = 20  # The vendor's tests may take this many times as long as a step of ours.


@dataclass
class Plan:
    indices: Mapping[int, int]
    """This process's index of each physical device to test."""
    duration: float
    timeout: float
    baseline: Baseline | None
    progress: Callable[[str], None]


class Crew:
    def __init__(self, plan: Plan, devices: Iterable[Device]) -> None:
        self.plan = plan
        self.devices = {device.id: device for device in devices}
        self.workers = Workers()
        self.ports: dict[int, int] = {}
        self._secret = secrets.token_hex()  # Other users can reach the stores at these ports.

    @property
    def present(self) -> list[int]:
        return [each for each in self.devices if each in self.workers]

    def start(self, ids: list[int]) -> dict[int, float]:
        """Gives these devices new processes, and returns the share of their memory in use."""
        self.workers.stop(*ids)
        for each in ids:
            tester = Tester(
                each, self.plan.indices[each], len(ids), self.plan.timeout, self._secret
            )
            self.workers.start(each, tester)
        used = {}
        for each, answer in self.ask(ids, "open", extra=self.plan.timeout).items():
            self.devices[each].name, used[each], self.ports[each] = answer
        return used

    def ask(self, ids: list[int], *call: Any, extra: float = 0) -> dict[int, Any]:
        """The answers of the devices that took the step. The others are marked and dismissed."""
        answers = self.workers.ask(dict.fromkeys(ids, call), self.plan.timeout + extra)
        for each in ids:
            if isinstance(answers[each], Failure):
                failure = answers.pop(each)
                self.dismiss(each, failure.status, failure.reason)
        return answers

    def dismiss(self, device: int, status: str, reason: str) -> None:
        self.devices[device].mark(status, reason)
        self.workers.stop(device)
