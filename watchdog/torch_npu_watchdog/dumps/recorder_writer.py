"""Writes a rank's flight recorder in PyTorch's format, which `torchfrtrace` reads."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from torch_npu_watchdog import files
from torch_npu_watchdog.board.records import Trace, TracedGroup, TraceEntry, unpack_ranks
from torch_npu_watchdog.dumps.incident_writer import incident_folder
from torch_npu_watchdog.settings import Settings

_VERSION = "2.10"
_SITE = re.compile(r"(?P<filename>.*):(?P<line>-?\d+) in (?P<name>.*)", re.DOTALL)


def default_path(settings: Settings, job: str, rank: int) -> Path:
    """Where a rank's dump goes after a failure."""
    if settings.dump_prefix:
        return Path(f"{settings.dump_prefix}{rank}")
    return incident_folder(settings) / f"trace-{job}" / f"hccl_trace_rank_{rank}"


def write(path: Path, traces: Sequence[Trace]) -> None:
    """Writes a rank's dump as a pickle."""
    files.create_folders(path.parent)
    files.write_whole(path, pickle.dumps(as_dump(traces), protocol=2))


def as_dump(traces: Sequence[Trace]) -> dict[str, Any]:
    """A dump's content, from the traces of the rank's publishers."""
    configs, entries = {}, []
    statuses: dict[str, Any] = {}
    first_id = 0
    for trace in traces:
        groups = {group.number: (group, unpack_ranks(group.members)) for group in trace.groups}
        for entry in trace.entries:
            group, members = groups[entry.group]
            entries.append(
                _entry(entry, group, members, trace.rank) | {"pg_id": first_id + entry.group}
            )
            status = statuses.setdefault(str(first_id + entry.group), _blank_status())
            if entry.kind == "collective":
                status["last_enqueued_collective"] = entry.call.sequence
                if entry.state != "scheduled":
                    status["last_started_collective"] = entry.call.sequence
                if entry.state == "completed":
                    status["last_completed_collective"] = entry.call.sequence
        for group, members in groups.values():
            description = _description(group)
            configs[group.name] = {"name": group.name, "desc": description, "ranks": str(members)}
        first_id += max(groups, default=-1) + 1
    if len(traces) > 1:
        entries.sort(key=lambda entry: entry["time_created_ns"])
    for record_id, each in enumerate(entries, sum(trace.first for trace in traces)):
        each["record_id"] = record_id
    return {"version": _VERSION, "pg_config": configs, "pg_status": statuses, "entries": entries}


def _blank_status() -> dict[str, int]:
    return {f"last_{stage}_collective": -1 for stage in ("enqueued", "started", "completed")}


def _description(group: TracedGroup) -> str:
    return "default_pg" if group.name == "0" else "undefined"


def _entry(entry: TraceEntry, group: TracedGroup, members: list[int], rank: int) -> dict[str, Any]:
    call, title = entry.call, f"{group.backend}:{entry.call.op}"
    if entry.kind != "collective":
        arrow = "->" if entry.kind == "send" else "<-"
        title += f" {members.index(rank)}{arrow}{members.index(entry.peer)}"
    site = _SITE.fullmatch(call.site)
    return {
        "process_group": (group.name, _description(group)),
        "collective_seq_id": entry.collectives,
        "p2p_seq_id": entry.transfers,
        "op_id": entry.collectives + entry.transfers,
        "is_p2p": entry.kind != "collective",
        "profiling_name": title,
        "input_sizes": [] if entry.input_sizes is None else [entry.input_sizes],
        "output_sizes": [] if entry.output_sizes is None else [entry.output_sizes],
        "input_dtypes": [] if entry.input_sizes is None else [entry.scalar_type],
        "output_dtypes": [] if entry.output_sizes is None else [entry.scalar_type],
        "state": entry.state,
        "retired": entry.state == "completed",
        "time_created_ns": entry.created_ns,
        "time_discovered_started_ns": entry.started_ns or None,
        "time_discovered_completed_ns": entry.ended_ns or None,
        "duration_ms": (entry.ended_ns - entry.started_ns) / 1e6 if entry.ended_ns else None,
        "timeout_ms": int(entry.timeout * 1000),
        "frames": [site.groupdict() | {"line": int(site["line"])}] if site else [],
        # The rest is ours. `call` has what the ranks must agree on, which PyTorch's fields omit.
        "label": call.label,
        "call": msgspec.to_builtins(call) | {"site": ""},
        "awaited": entry.awaited,
        "background": entry.background,
        "listens": entry.listens,
    }
