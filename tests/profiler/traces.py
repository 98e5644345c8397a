"""Traces for tests: those that a profiler wrote, and made-up ones whose right answer is known."""

import contextlib
import io
import json
from dataclasses import dataclass, field

from torch_npu.cli import main

BASE_NS = 1_700_000_000 * 10**9


def events_of(path, *categories):
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") in categories]


def end_of(event):
    return event["ts"] + event["dur"]


def run_trace(*arguments):
    """The exit status, output and error output of `torch-npu trace`."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(["trace", *map(str, arguments)])
    return status, output.getvalue(), errors.getvalue()


def report_on(*arguments):
    status, output, errors = run_trace("--json", *arguments)
    assert status == 0, errors
    return json.loads(output)


@dataclass
class SyntheticTrace:
    """One rank's trace. Its methods take true times in ms, and write them by the rank's clock."""

    rank: int
    size: int
    ahead_ms: float = 0
    drift: float = 0
    host: str = ""
    events: list = field(default_factory=list)
    groups: dict = field(default_factory=dict)
    counts: dict = field(default_factory=dict)

    def add(self, category, name, start, end, **args):
        ts, until = (1000 * (time * (1 + self.drift) + self.ahead_ms) for time in (start, end))
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 0}
        self.events.append(event | {"ts": ts, "dur": until - ts, "args": args})

    def step(self, number, start, end):
        self.add("user_annotation", f"ProfilerStep#{number}", start, end)

    def kernel(self, start, end, name="host::mm", launched=None, **args):
        correlation = len(self.events)
        if launched is not None:
            self.add("privateuse1_runtime", "npuLaunch", *[launched] * 2, correlation=correlation)
        self.add("kernel", name, start, end, device=0, stream=0, correlation=correlation, **args)

    def call(self, kind, start, end, ranks=None, **args):
        ranks = list(ranks or range(self.size))
        group = self.groups.setdefault(str(ranks), (len(self.groups), ranks))[0]
        queue = (group, kind, args["peer"]) if kind in ("send", "recv") else group
        self.counts[queue] = self.counts.get(queue, 0) + 1
        args |= {"Collective name": kind, "In msg nelems": 8, "element size": 4, "group": group}
        self.kernel(start, end, f"hccl::{kind}", sequence=self.counts[queue], **args)

    def write(self, folder):
        groups = {
            number: {"name": name, "rank": self.rank, "ranks": ranks}
            for name, (number, ranks) in self.groups.items()
        }
        content = {
            "torch_npu": {"version": 1, "dropped": 0, "groups": groups},
            "distributedInfo": {"rank": self.rank, "world_size": self.size},
            "host_name": self.host or f"node{self.rank}",
            "baseTimeNanoseconds": BASE_NS,
            "traceEvents": self.events,
        }
        path = folder / f"rank{self.rank}.json"
        path.write_text(json.dumps(content, indent=1))
        return path
