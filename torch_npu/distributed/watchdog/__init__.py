"""The watchdog of this rank: what it sees, and what it decides."""

from torch_npu_watchdog import dump, on_incident, status

__all__ = ["dump", "on_incident", "status"]
