"""The layout of a profile's folder, and the step from its raw trace to its tables."""

import csv
import json
from pathlib import Path

import msgspec

from torch_npu._errors import ErrCode, prof_error
from torch_npu._warnings import warn
from torch_npu.profiler.analysis import chrome, clocks, schema, tables, view, waiting
from torch_npu.profiler.analysis.communication import CommunicationReport
from torch_npu.profiler.analysis.host_events import HostEvents
from torch_npu.profiler.analysis.job import Job, MixedRunsError
from torch_npu.profiler.analysis.trace import Trace, load_trace
from torch_npu_watchdog.files import read_bounded

SUFFIX = "_ascend_pt"
RAW_TRACE = "FRAMEWORK/trace.json"
_INFO = "profiler_info.json"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_VIEW = f"{_OUTPUT}/trace_view.json"


def write_info(folder: Path, keeps_raw_trace: bool) -> None:
    """Writes the file that marks `folder` as a profile of this package."""
    info = schema.ProfilerInfo(schema.FOLDER_VERSION, data_simplification=not keeps_raw_trace)
    _write_json(folder / _INFO, msgspec.to_builtins(info))


def trace_of(folder: Path) -> Path:
    """The folder's raw trace, or its view once that has replaced it."""
    return folder / (RAW_TRACE if (folder / RAW_TRACE).exists() else _VIEW)


def analyse_folders(path: Path) -> None:
    """Writes the tables of the profiles at `path`. One that cannot be read spoils no other."""
    folders = [path] if (path / _INFO).exists() else sorted(path.glob(f"*{SUFFIX}"))
    if not folders:
        raise FileNotFoundError(
            f"{path} is not a *{SUFFIX} folder of this package's profiler, and holds none."
            + prof_error(ErrCode.NOT_FOUND)
        )
    job, is_one_run = Job(), True
    failures, communications = [], {}
    for folder in folders:
        try:
            trace = _write_tables(folder)
            communications[folder] = CommunicationReport(trace)
            job.add(trace)
        except MixedRunsError:
            is_one_run = False
        except chrome.TraceError as error:
            failures.append(f"The profile in {folder} {error}.")
    if not is_one_run:
        warn(f"{path} holds several runs, so communication.json will not give waiting times.")
    elif len(job.ranks) > 1:
        collectives = job.match()
        waiting.find_waits(job, collectives, clocks.align_clocks(job, collectives))
    for problem in job.problems:
        warn(f"Profile: {problem}.")
    for folder, communication in communications.items():
        _write_json(folder / _OUTPUT / "communication.json", communication.times())
        _write_json(folder / _OUTPUT / "communication_matrix.json", communication.matrix())
    if failures:
        raise ValueError("\n".join(failures) + prof_error(ErrCode.VALUE))


def _write_tables(folder: Path) -> Trace:
    simplifies = _read_info(folder).data_simplification
    raw, host = folder / RAW_TRACE, HostEvents()
    (folder / _OUTPUT).mkdir(exist_ok=True)
    if raw.exists():
        view.write(raw, folder / _VIEW)
    trace = load_trace(folder / _VIEW, visit=host.visit)
    host.finish(trace.work)
    for table in tables.TABLES:
        with chrome.replacing(folder / _OUTPUT / f"{table.__name__}.csv") as file:
            rows = ([_cell(value) for value in row] for row in table(trace, host))
            csv.writer(file, lineterminator="\n").writerows(rows)
    if simplifies and raw.exists():
        raw.unlink()  # The view holds all of it.
        if not any(raw.parent.iterdir()):
            raw.parent.rmdir()
    return trace


def _read_info(folder: Path) -> schema.ProfilerInfo:
    try:
        # Unlike msgspec, json takes any encoding that an editor may have saved it in.
        content = json.loads(read_bounded(folder / _INFO, 1 << 20))
        info = msgspec.convert(content, schema.ProfilerInfo)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise chrome.TraceError(
            f"has no usable {_INFO} ({cause}); only this package's profiles can be analysed"
        ) from None
    if not 1 <= info.version <= schema.FOLDER_VERSION:
        raise chrome.TraceError(
            f"has version {info.version}, and this release reads {schema.FOLDER_VERSION}"
        )
    return info


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.3f}"
    # A spreadsheet would run it as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value


def _write_json(path: Path, content: object) -> None:
    with chrome.replacing(path) as file:
        json.dump(content, file, indent=1)
        file.write("\n")
