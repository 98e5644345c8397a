"""The layout of a profile's folder, and the step from its raw trace to its tables."""

import csv
import json
from pathlib import Path

from torch_npu._errors import ErrCode, prof_error
from torch_npu._warnings import warn
from torch_npu.profiler import _chrome, _clocks, _tables, _trace, _view, _waiting
from torch_npu.profiler._communication import Communication
from torch_npu.profiler._job import Job, MixedRunsError
from torch_npu.profiler._operators import Host
from torch_npu_watchdog.files import read_bounded

VERSION = 1  # Of the folder and its tables.
SUFFIX = "_ascend_pt"
RAW_TRACE = "FRAMEWORK/trace.json"
_INFO = "profiler_info.json"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_VIEW = f"{_OUTPUT}/trace_view.json"


def write_info(folder: Path, keeps_raw_trace: bool) -> None:
    _write_json(folder / _INFO, {"version": VERSION, "data_simplification": not keeps_raw_trace})


def trace_of(folder: Path) -> Path:
    return folder / (RAW_TRACE if (folder / RAW_TRACE).exists() else _VIEW)


def analyse(path: Path) -> None:
    """A folder that cannot be read costs no other its tables."""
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
            communications[folder] = Communication(trace)
            job.add(trace)
        except MixedRunsError:
            is_one_run = False
        except _chrome.TraceError as error:
            failures.append(f"The profile in {folder} {error}.")
    if not is_one_run:
        warn(f"{path} holds several runs, so communication.json will not give waiting times.")
    elif len(job.ranks) > 1:
        meetings = job.match()
        _waiting.find_waits(job, meetings, _clocks.align(job, meetings))
    for problem in job.problems:
        warn(f"Profile: {problem}.")
    for folder, communication in communications.items():
        _write_json(folder / _OUTPUT / "communication.json", communication.times())
        _write_json(folder / _OUTPUT / "communication_matrix.json", communication.matrix())
    if failures:
        raise ValueError("\n".join(failures) + prof_error(ErrCode.VALUE))


def _write_tables(folder: Path) -> _trace.Trace:
    simplifies = _read_info(folder).get("data_simplification") is True
    raw, host = folder / RAW_TRACE, Host()
    (folder / _OUTPUT).mkdir(exist_ok=True)
    if raw.exists():
        _view.write(raw, folder / _VIEW)
    trace = _trace.load(folder / _VIEW, visit=host.visit)
    host.finish(trace.work)
    for table in _tables.TABLES:
        with _chrome.replacing(folder / _OUTPUT / f"{table.__name__}.csv") as file:
            rows = ([_cell(value) for value in row] for row in table(trace, host))
            csv.writer(file, lineterminator="\n").writerows(rows)
    if simplifies and raw.exists():
        raw.unlink()  # The view holds all of it.
        if not any(raw.parent.iterdir()):
            raw.parent.rmdir()
    return trace


def _read_info(folder: Path) -> dict[str, object]:
    try:
        info = json.loads(read_bounded(folder / _INFO, 1 << 20))
        version = info["version"]
    except (OSError, ValueError, RecursionError, TypeError, KeyError):
        raise _chrome.TraceError(
            f"has no usable {_INFO}; only this package's profiles can be analysed"
        ) from None
    if version not in range(1, VERSION + 1):
        raise _chrome.TraceError(f"has version {version!r}, and this release reads {VERSION}")
    return dict(info)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.3f}"
    # A spreadsheet would run it as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value


def _write_json(path: Path, content: object) -> None:
    with _chrome.replacing(path) as file:
        json.dump(content, file, indent=1)
        file.write("\n")
