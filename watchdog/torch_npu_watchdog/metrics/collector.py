"""Turns what the boards say into Prometheus series."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from torch_npu_watchdog.board.reading import Job, RankSlot, read_jobs
from torch_npu_watchdog.board.records import (
    DURATION_BOUNDS,
    KINDS,
    Incident,
    Membership,
    Totals,
)
from torch_npu_watchdog.text import printable

MAX_GROUPS = 64
MAX_OPS = 32
MAX_SUSPECTS = 1024
MAX_LABEL_LENGTH = 200

_OTHER = "other"
_BUCKETS = (*map(floatToGoString, DURATION_BOUNDS), "+Inf")

_Sums = dict[tuple[str, str], Totals]  # By group and operation.


class BoardCollector:
    """A prometheus-client collector. What it remembers keeps labels few and counters rising."""

    def __init__(
        self,
        boards: Callable[[], list[Path]],
        kept_verdicts: Callable[[], Sequence[Incident]] = list,
    ) -> None:
        self._boards, self._kept_verdicts = boards, kept_verdicts
        self._series: dict[str, _JobSeries] = {}
        self._lock = threading.Lock()  # Guards `_series`.

    def describe(self) -> Iterator[Metric]:
        """The families without samples, so that registering reads no board."""
        return _Families().collect()

    def collect(self) -> Iterator[Metric]:
        """One scrape, with all that the ranks had done when it was asked for."""
        asked_at = time.monotonic()
        with self._lock:
            return self._collect(read_jobs(self._boards(), asked_at), self._kept_verdicts())

    def _collect(self, jobs: list[Job], kept_verdicts: Sequence[Incident]) -> Iterator[Metric]:
        self._series = {j.info.job: self._series[j.info.job] for j in jobs if self._knows(j)}
        families = _Families()
        for job in jobs:
            if not self._knows(job):
                self._series[job.info.job] = _JobSeries(self._free_run_id(job))
            series = self._series[job.info.job]
            for slot in job.slots:
                families.add_rank(series, slot)
            if job.incident:
                families.add_incident(series.run_id, job.incident)
        for verdict in kept_verdicts:
            series_of_job = self._series.get(verdict.job)
            run_id = series_of_job.run_id if series_of_job else _label(verdict.run_id)
            families.add_incident(run_id, verdict)
        return families.collect()

    def _knows(self, job: Job) -> bool:
        return job.info.job in self._series

    def _free_run_id(self, job: Job) -> str:
        # Two jobs may be given one name, and their series must still differ.
        run_id = _label(job.info.run_id)
        taken = any(series.run_id == run_id for series in self._series.values())
        return f"{run_id}/{_label(job.info.job)}" if taken else run_id


def _label(text: str) -> str:
    return printable(text[:MAX_LABEL_LENGTH], keep_newlines=True)


@dataclass
class _LabelValues:
    """The values of one label. Those that come after the first `limit` share one."""

    limit: int
    admitted: set[str] = field(default_factory=set)

    def label(self, name: str) -> str:
        label = _label(name)
        if len(self.admitted) < self.limit:
            self.admitted.add(label)
        return label if label in self.admitted else _OTHER


class _JobSeries:
    """One job's labels, and the totals of groups that its ranks no longer list."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.groups = _LabelValues(MAX_GROUPS)
        self._ops = _LabelValues(MAX_OPS)
        self._listed: dict[int, dict[str, Membership]] = {}
        self._retired: dict[int, _Sums] = {}

    def totals(self, rank: int, groups: list[Membership]) -> _Sums:
        listed = {group.id: group for group in groups}
        retired = self._retired.setdefault(rank, {})
        for group in self._listed.get(rank, {}).values():
            if group.id not in listed:
                self._add(retired, group)
        self._listed[rank] = listed
        sums = dict(retired)
        for group in groups:
            self._add(sums, group)
        return sums

    def _add(self, sums: _Sums, group: Membership) -> None:
        for more in group.totals:
            key = self.groups.label(group.name), self._ops.label(more.op)
            old = sums.get(key, Totals())
            buckets = itertools.zip_longest(old.buckets, more.buckets, fillvalue=0)
            sums[key] = Totals(
                count=old.count + more.count,
                bytes=old.bytes + more.bytes,
                seconds=old.seconds + more.seconds,
                buckets=[a + b for a, b in buckets],
            )


class _Families:
    """The series of one scrape."""

    def __init__(self) -> None:
        rank = ["run_id", "rank"]
        op = [*rank, "group", "op"]
        self._calls = CounterMetricFamily(
            "torch_npu_collectives", "Completed collectives and transfers.", labels=op
        )
        self._bytes = CounterMetricFamily(
            "torch_npu_collective_bytes", "Input bytes of completed operations.", labels=op
        )
        self._duration = HistogramMetricFamily(
            "torch_npu_collective_duration_seconds", "Time that operations took.", labels=op
        )
        self._pending = GaugeMetricFamily(
            "torch_npu_collective_pending_seconds",
            "Age of the oldest unfinished operation, or 0.",
            labels=[*rank, "group"],
        )
        self._up = GaugeMetricFamily(
            "torch_npu_rank_up", "1 if the rank lives and had a heartbeat within 5 s.", labels=rank
        )
        self._finished = GaugeMetricFamily(
            "torch_npu_rank_finished", "1 if the rank has left its job in good order.", labels=rank
        )
        self._memory = GaugeMetricFamily(
            "torch_npu_memory_allocated_bytes", "Device memory held by tensors.", labels=rank
        )
        self._suspect = GaugeMetricFamily(
            "torch_npu_rank_suspect", "1 while a verdict names the rank.", labels=[*rank, "kind"]
        )
        self._incident = GaugeMetricFamily(
            "torch_npu_incident",
            "1 while the job has a warning or a fatal verdict.",
            labels=["run_id", "kind", "fatal"],
        )
        self._added: set[tuple[str, ...]] = set()

    def add_rank(self, series: _JobSeries, slot: RankSlot) -> None:
        labels = [series.run_id, str(slot.rank)]
        self._up.add_metric(labels, slot.up)
        self._finished.add_metric(labels, slot.finished)
        if slot.state is None:
            return
        self._memory.add_metric(labels, slot.state.memory if slot.alive else 0)

        pending: dict[str, float] = {}
        for group in slot.state.groups:
            name = series.groups.label(group.name)
            ages = (slot.pending(group, queue) or 0.0 for queue in group.queues)
            pending[name] = max([pending.get(name, 0.0), *ages])
        for name, seconds in pending.items():
            self._pending.add_metric([*labels, name], seconds)

        for key, totals in series.totals(slot.rank, slot.state.groups).items():
            self._calls.add_metric([*labels, *key], totals.count)
            self._bytes.add_metric([*labels, *key], totals.bytes)
            counts = [sum(totals.buckets[: i + 1]) for i in range(len(DURATION_BOUNDS))]
            buckets = list(zip(_BUCKETS, [*counts, totals.count], strict=True))
            self._duration.add_metric([*labels, *key], buckets, totals.seconds)

    def add_incident(self, run_id: str, incident: Incident) -> None:
        """A rank keeps the kind of the first incident that names it."""
        kind = incident.kind if incident.kind in KINDS else _OTHER
        labels = run_id, kind, str(incident.fatal).lower()
        if labels not in self._added:
            self._added.add(labels)
            self._incident.add_metric(labels, 1)
        # Also ranks of other nodes: a node that has vanished cannot report itself.
        for rank in map(str, incident.named_ranks[:MAX_SUSPECTS]):
            if (run_id, rank) not in self._added:
                self._added.add((run_id, rank))
                self._suspect.add_metric([run_id, rank, kind], 1)

    def collect(self) -> Iterator[Metric]:
        yield from (self._calls, self._bytes, self._duration, self._pending)
        yield from (self._up, self._finished, self._memory, self._suspect, self._incident)
