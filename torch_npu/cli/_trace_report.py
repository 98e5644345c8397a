"""Finds the traces for ``torch-npu trace``, and words its answer."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_npu.profiler.analysis import timeline
from torch_npu.profiler.analysis.chrome import TraceError
from torch_npu.profiler.analysis.clocks import Clock, align_clocks
from torch_npu.profiler.analysis.folder import SUFFIX, trace_of
from torch_npu.profiler.analysis.job import Job, MixedRunsError
from torch_npu.profiler.analysis.trace import MergedTraceError, load_trace
from torch_npu.profiler.analysis.waiting import Wait, break_down_steps, causes, find_waits
from torch_npu_watchdog.cli.errors import CommandError, UsageError
from torch_npu_watchdog.cli.output import show, warn
from torch_npu_watchdog.text import printable

_VERSION = 1
_TIMES = ("total", "compute", "transfer", "waiting", "idle", "hidden")
_AWAITED_SHOWN = 3


def run(paths: list[Path], step_name: str | None, output: Path | None, as_json: bool) -> None:
    """Analyse the traces, print the report, and write the timeline if ``output`` is given."""
    job = _load(paths, step_name, output)
    collectives = job.match()
    clocks = align_clocks(job, collectives)
    waits = find_waits(job, collectives, clocks)
    if output is not None:
        try:
            timeline.write(output, job, clocks, waits)
        except TraceError as error:
            raise CommandError(printable(f"{output} was not written: a trace {error}")) from None
        except OSError as error:
            raise CommandError(printable(f"cannot write {output}: {error}")) from None
    for problem in job.problems:
        warn("trace", problem)
    report = _report(job, clocks, waits)
    show(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, inner, names in os.walk(path):
        inner.sort()
        if Path(folder).absolute().name.endswith(SUFFIX):
            inner.clear()
            yield trace_of(Path(folder))
        else:
            traces = (name for name in names if name.lower().endswith((".json", ".json.gz")))
            yield from (Path(folder, name) for name in sorted(traces))


def _load(paths: list[Path], step_name: str | None, output: Path | None) -> Job:
    job = Job()
    for file in dict.fromkeys(file for path in paths for file in _files(path)):
        try:
            trace = load_trace(file, step_name)
            if "torch_npu" not in trace.header:
                raise TraceError("has no npu events of this package; record ProfilerActivity.NPU")
            job.add(trace)
        except MixedRunsError as error:
            raise CommandError(printable(f"{file} {error}")) from None
        except MergedTraceError as error:
            job.problems += [f"{file} {error}"] * (file in paths)
            continue
        except TraceError as error:
            job.problems.append(f"{file} {error}")
        if output is not None and output.exists() and file.exists() and output.samefile(file):
            raise UsageError(printable(f"{output} is one of the inputs; choose another name"))
    if not job.ranks:
        nothing = f"there is no .json or .json.gz trace in {', '.join(map(str, paths))}"
        raise CommandError("\n".join(map(printable, job.problems or [nothing])))
    return job


def _ms(microseconds: float) -> float:
    return round(microseconds / 1000, 3)


def _by_rank(times: dict[int, float]) -> list[dict[str, Any]]:
    return [{"rank": rank, "ms": _ms(time)} for rank, time in times.items()]


def _report(job: Job, clocks: dict[int, Clock], waits: dict[int, list[Wait]]) -> dict[str, Any]:
    rows = [row for n, rank in job.ranks.items() for row in break_down_steps(rank, waits[n])]
    rows.sort(key=lambda row: (row.step or 0, row.rank))
    first = job.ranks[min(job.ranks)]
    return {
        "version": _VERSION,
        "ranks": [
            {
                "rank": number,
                "host": rank.host,
                "files": [str(file) for file in rank.files],
                "clock_ahead_ms": _ms(rank.base - first.base - clocks[number].offset),
                "clock_drift_ppm": round(-1e6 * clocks[number].drift, 1) + 0.0,
                "clock_error_ms": None if (error := clocks[number].error) is None else _ms(error),
            }
            for number, rank in sorted(job.ranks.items())
        ],
        "steps": [
            {"step": row.step, "rank": row.rank}
            | {f"{name}_ms": _ms(getattr(row, name)) for name in _TIMES}
            | {"waiting_for": _by_rank(row.waiting_for)}
            for row in rows
        ],
        "causes": _by_rank(causes(job, waits, clocks)),
        "problems": job.problems,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{'step':>6} {'rank':>5}" + "".join(f" {name:>9}" for name in _TIMES) + "  waiting for"
    for row in report["steps"]:
        times = "".join(f" {row[f'{name}_ms']:9.2f}" for name in _TIMES)
        awaited = [each for each in row["waiting_for"] if each["ms"] >= 0.005]
        names = [f"rank {each['rank']} ({each['ms']:.2f})" for each in awaited[:_AWAITED_SHOWN]]
        names += [f"{len(awaited) - _AWAITED_SHOWN} more"] * (len(awaited) > _AWAITED_SHOWN)
        step = "all" if row["step"] is None else row["step"]
        yield f"{step:>6} {row['rank']:>5}{times}  {', '.join(names)}".rstrip()
    yield ""
    yield "Times are in ms. Hidden communication ran beside compute, and is not part of the total."
    if moved := [rank for rank in report["ranks"] if rank["clock_ahead_ms"]]:
        largest = max(abs(rank["clock_ahead_ms"]) for rank in moved)
        errors = [rank["clock_error_ms"] for rank in moved]
        within = "" if None in errors else f", to within {max(errors):.3f} ms"
        yield f"Clocks that differed by up to {largest:.3f} ms were aligned{within}."
    if any(cause["ms"] for cause in report["causes"]):
        yield _verdict(report)


def _verdict(report: dict[str, Any]) -> str:
    """The rank behind the most waiting, and how its own time differs from the others'."""
    worst, rows = report["causes"][0], report["steps"]
    waiting = sum(cause["ms"] for cause in report["causes"])

    def mean(name: str, is_it: bool) -> float:
        times = [row[f"{name}_ms"] for row in rows if (row["rank"] == worst["rank"]) == is_it]
        return float(sum(times) / max(len(times), 1))

    return (
        f"Waiting took {waiting / sum(row['total_ms'] for row in rows):.0%} of all ranks' time, and"
        f" rank {worst['rank']} caused {worst['ms'] / waiting:.0%} of it.\nIn a step it computes"
        f" for {mean('compute', True):.2f} ms and is idle for {mean('idle', True):.2f}; the others"
        f" for {mean('compute', False):.2f} and {mean('idle', False):.2f}."
    )
