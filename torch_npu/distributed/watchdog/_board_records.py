"""The parts of csrc/distributed/diagnosis/snapshot.h that the board's readers use.

The text is untrusted. Missing and unknown fields are accepted, and one of the wrong type is not.
"""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

DURATION_BOUNDS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)

_T = TypeVar("_T")


@dataclass
class Call:
    op: str = ""
    sequence: int = 0
    site: str = ""
    age: float = 0


@dataclass
class Queue:
    kind: str = "collective"
    enqueued: int = 0
    completed: int = 0
    awaited: bool = False
    waited: float = 0
    calls: list[Call] = field(default_factory=list)

    @property
    def current(self) -> Call:
        """The oldest unfinished call, or else the last one."""
        sequence = min(self.completed + 1, self.enqueued)
        return next((c for c in self.calls if c.sequence == sequence), Call(sequence=sequence))


@dataclass
class Totals:
    op: str = ""
    count: int = 0
    bytes: int = 0
    seconds: float = 0
    buckets: list[int] = field(default_factory=list)


@dataclass
class Membership:
    id: str = ""
    name: str = ""
    state: str = "open"
    queues: list[Queue] = field(default_factory=list)
    totals: list[Totals] = field(default_factory=list)


@dataclass
class RankState:
    host: str = ""
    pid: int = 0
    ending: str = ""
    blocked: bool = False
    memory: int = 0
    groups: list[Membership] = field(default_factory=list)


@dataclass
class Incident:
    kind: str = ""
    fatal: bool = False
    culprit_ranks: list[int] = field(default_factory=list)
    suspect_ranks: list[int] = field(default_factory=list)
    summary: str = ""
    run_id: str = ""
    job: str = ""
    resolved: bool = False

    @property
    def named_ranks(self) -> list[int]:
        return self.culprit_ranks or self.suspect_ranks


@dataclass
class BoardInfo:
    job: str = ""
    run_id: str = ""
    size: int = 0
    ranks: list[int] = field(default_factory=list)


def parse(record: type[_T], text: bytes) -> _T:
    """Read a ``record`` from JSON, or raise ValueError."""
    try:
        result: _T = _convert(record, json.loads(text.decode(errors="replace")))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return result


def _convert(kind: Any, value: Any) -> Any:
    if kind in (int, float):
        if type(value) in (int, kind) and abs(value) < 2**63:  # Also refuses NaN.
            return value
    elif type(value) is kind:
        return value
    elif get_origin(kind) is list and isinstance(value, list):
        (item,) = get_args(kind)
        return [_convert(item, each) for each in value]
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        given = (each for each in fields(kind) if value.get(each.name) is not None)
        return kind(**{each.name: _convert(each.type, value[each.name]) for each in given})
    raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
