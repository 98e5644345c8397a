"""Writes all ranks' traces as one timeline."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from torch_npu.profiler.analysis import chrome, schema, view
from torch_npu.profiler.analysis.chrome import Event
from torch_npu.profiler.analysis.clocks import Clock
from torch_npu.profiler.analysis.job import Job, Rank
from torch_npu.profiler.analysis.waiting import Wait

_WAITING = "waiting"


def write(path: Path, job: Job, clocks: dict[int, Clock], waits: dict[int, list[Wait]]) -> None:
    """Writes a Chrome trace of all ranks on one clock, with a row for each one's waits."""
    header = {
        "torch_npu": {"version": schema.TRACE_VERSION, "merged": sorted(job.ranks)},
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": 1000 * job.ranks[min(job.ranks)].base,
    }
    ids = itertools.count(1)
    events = (
        event
        for number, rank in sorted(job.ranks.items())
        for event in _RankEvents(rank, clocks[number], ids).events(waits[number])
    )
    chrome.write(path, header, events)


class _RankEvents:
    """One rank's events. Ranks may have the same ids for processes and arrows, so all are new."""

    def __init__(self, rank: Rank, clock: Clock, ids: Iterator[int]) -> None:
        self._rank, self._clock, self._ids = rank, clock, ids
        self._processes: dict[str, int] = {}
        self._names = {_WAITING: _WAITING}

    def events(self, waits: list[Wait]) -> Iterator[Event]:
        for path, shift in self._rank.files.items():
            arrows: dict[str, int] = {}
            # That was reported when the file was first read.
            with contextlib.suppress(chrome.CutShortError):
                for event in view.with_memory(chrome.read(path, {})):
                    if self._is_shown(event):
                        yield self._move(event, shift, arrows)
        for start, end, awaited, kind in waits:
            event = {"ph": "X", "cat": _WAITING, "name": f"waiting for rank {awaited}"}
            where = {"pid": _WAITING, "tid": 0, "args": {"rank": awaited, "in": kind}}
            yield self._move({**event, **where, "ts": start, "dur": end - start}, 0, {})
        for key, process in self._processes.items():
            name = f"rank {self._rank.number}: {self._names.get(key, key)}"
            about = {"ph": "M", "pid": process, "tid": 0}
            yield about | {"name": "process_name", "args": {"name": name}}
            yield about | {"name": "process_sort_index", "args": {"sort_index": process}}

    def _is_shown(self, event: Event) -> bool:
        if event.get("pid") in ("", "Spans", "Traces"):
            return False  # Kineto's marks of the recording's start and end.
        if event.get("ph") != "M" or not str(event.get("name")).startswith("process_"):
            return True
        if event["name"] == "process_name" and isinstance(event.get("args"), dict):
            self._names[str(event.get("pid"))] = str(event["args"].get("name"))
        return False

    def _move(self, event: Event, shift: int, arrows: dict[str, int]) -> Event:
        event = dict(event, pid=self._renumber(self._processes, str(event.get("pid"))))
        if "id" in event:
            event["id"] = self._renumber(arrows, f"{event.get('cat')} {event['id']}")
        timing = schema.parse(event, schema.Timing)
        if "ts" in event:
            event["ts"] = round(self._clock(timing.ts + shift), 3)
        if "dur" in event:
            event["dur"] = round(timing.dur * (1 + self._clock.drift), 3)
        return event

    def _renumber(self, numbers: dict[str, int], old: str) -> int:
        return numbers.get(old) or numbers.setdefault(old, next(self._ids))
