"""What a pre-flight check has found. Its JSON form is a format that users keep."""

from collections import defaultdict
from typing import Any

import msgspec

from torch_npu.health.checks._links import Pair

SCHEMA = 1
VERDICTS = ("healthy", "incomplete", "faulty")  # By exit status.

_VERDICT_OF = {
    "healthy": "healthy",
    "skipped": "healthy",  # A link, whose device has the status that counts.
    "busy": "incomplete",
    "not_run": "incomplete",
    **dict.fromkeys(("wrong", "slow", "hung", "error", "broken"), "faulty"),
}


class Part(msgspec.Struct, kw_only=True):
    """What can be at fault: a device, a link or the node."""

    status: str = "healthy"
    reason: str = ""

    @property
    def verdict(self) -> str:
        """The one of `VERDICTS` that its status amounts to."""
        return _VERDICT_OF[self.status]

    def mark(self, status: str, reason: str) -> None:
        """The first of the gravest findings stands."""
        is_graver = VERDICTS.index(_VERDICT_OF[status]) > VERDICTS.index(self.verdict)
        if is_graver or self.status == "healthy":
            self.status, self.reason = status, reason


class Device(Part, kw_only=True):
    """One device's results, under its physical id."""

    id: int
    name: str = ""
    operations: int = 0
    memory_tested_bytes: int = 0
    speeds: dict[str, float] = msgspec.field(default_factory=dict)
    """By kind of work: operations or bytes per second."""
    vendor_test: str | None = None


class Link(Part, kw_only=True):
    """One link's results. The bandwidth is its slower direction's, in bytes per second."""

    devices: Pair
    transfers: int = 0
    wrong: int = 0
    bandwidth: float | None = None


class HostCheck(msgspec.Struct):
    """One check of the host, which never changes the verdict."""

    name: str
    ok: bool
    detail: str


class Report(msgspec.Struct, kw_only=True):
    """One run's results. It is read back as a baseline."""

    host: str
    driver: str | None
    started_at: float
    seconds: float = 0
    sizes: dict[str, int]
    node: Part = msgspec.field(default_factory=Part)
    """Findings that belong to no one device or link."""
    devices: list[Device]
    links: list[Link]
    vendor_link_test: str | None = None
    host_checks: list[HostCheck] = msgspec.field(default_factory=list)
    notes: list[str] = msgspec.field(default_factory=list)
    """What the verdict cannot tell."""

    @property
    def verdict(self) -> str:
        """The gravest of its parts' verdicts."""
        parts = (self.node, *self.devices, *self.links)
        return max((part.verdict for part in parts), key=VERDICTS.index)

    def findings(self) -> list[str]:
        """The faults first. Parts with the same reason share a line."""
        named = [(self.node, "node", "")]
        named += [(each, "device", str(each.id)) for each in self.devices]
        named += [(each, "link", "{}-{}".format(*each.devices)) for each in self.links]
        names = defaultdict(list)
        for part, kind, name in sorted(named, key=lambda each: each[0].verdict != "faulty"):
            if part.verdict != "healthy":
                names[kind, part.reason].append(name)
        return [
            f"{kind}{'s' * (len(each) > 1)} {', '.join(each)}: {reason}" if each[0] else reason
            for (kind, reason), each in names.items()
        ]

    def as_json(self) -> dict[str, Any]:
        """The stored form: a summary that follows from the fields, then the fields."""
        return {
            "schema": SCHEMA,
            "verdict": self.verdict,
            "summary": "; ".join(self.findings()) or "no fault was found",
            "faulty_devices": [each.id for each in self.devices if each.verdict == "faulty"],
            "faulty_links": [list(each.devices) for each in self.links if each.verdict == "faulty"],
            **msgspec.to_builtins(self),
        }
