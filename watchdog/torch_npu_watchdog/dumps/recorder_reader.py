"""Reads flight-recorder dumps: ours, PyTorch's, and those of Huawei's package."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from torch_npu_watchdog.board.names import SCALAR_TYPES, operation_name
from torch_npu_watchdog.dumps.loading import Int, Rank, UnreadableError, convert
from torch_npu_watchdog.dumps.model import Call, Dump, Group, parse_members

# A dump does not say whose it is, except by its name.
NAME = re.compile(r"(?P<prefix>.*?)(?P<rank>\d+)(?P<suffix>\.json|\.pkl|\.pickle)?", re.DOTALL)
_MAJOR_VERSION = 2
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,9})")
# The innermost frame of PyTorch's shows where that is installed.
_TORCH_FILE = re.compile(r"(.*/|)torch/(distributed/|autograd/|nn/|_ops\.py)")
_WRAPPER_FILE = re.compile(
    r"^<frozen |^<eval_with_key>|/torchinductor_[^/]*/|/lib(64)?/python3[.\dt]*/(?!.*-packages/)"
    r"|-packages/(torch/|torch_npu(_watchdog)?/|optree/|typing_extensions\.py)"
)


class _Frame(Struct, gc=False):
    filename: str | None = None
    line: Int | None = None
    name: str | None = None


class _Arguments(Struct):
    count: Int
    dtype: str
    reduction: str
    root: Int
    tag: Int
    sends: list[Int]
    expects: list[Int]


class _Entry(Struct):
    process_group: Annotated[list[str], Meta(min_length=1)]  # Its name comes first.
    profiling_name: str
    state: str
    collective_seq_id: Int
    p2p_seq_id: Int | None = None
    record_id: Int | None = None
    is_p2p: bool | None = None
    retired: bool | None = None
    time_created_ns: Int | None = None
    timeout_ms: Int | None = None
    input_sizes: list[list[Int]] | None = None
    input_dtypes: list[str] | None = None
    output_sizes: list[list[Int]] | None = None
    output_dtypes: list[str] | None = None
    frames: list[_Frame] | None = None
    # Only this package's dumps have the rest.
    call: _Arguments | None = None
    awaited: bool = True
    background: bool = False
    listens: bool = False


class _GroupConfig(Struct):
    ranks: str | list[Rank] = ""


class _DumpFile(Struct):
    pg_config: dict[str, _GroupConfig] | None = None
    entries: list[_Entry] | None = None


def read(path: Path, content: dict[Any, Any]) -> Dump:
    """Check a loaded dump, and sort its calls by group."""
    version = content.get("version")
    major = re.match(r"\d{1,9}", str(version)) if isinstance(version, str | float) else None
    if major and int(major[0]) != _MAJOR_VERSION:
        raise UnreadableError(
            f"is a dump of format {version}, and this torch-npu reads {_MAJOR_VERSION}.x"
        )
    name = NAME.fullmatch(path.name)
    if not name:
        raise UnreadableError("is a dump, whose name must end in its rank, as in trace_rank_3")
    # The JSON form leaves out an empty list, but then no group has counted an operation either.
    if "entries" not in content and content.get("pg_status"):
        raise UnreadableError("is a dump without operations: write it with includeCollectives on")

    stored = convert(content, _DumpFile)
    dump = Dump(path, convert(int(name["rank"]), Rank, "the file's name"), [])
    groups = {}
    for key, config in (stored.pg_config or {}).items():
        ranks = parse_members(str(config.ranks), "ranks")
        dump.world_size = max(dump.world_size, max(ranks, default=0) + 1)
        if key:  # Gloo lists only its latest group, and under no name.
            groups[key] = Group(key, ranks)

    entries = stored.entries or []
    dump.is_whole = all(entry.record_id == index for index, entry in enumerate(entries))
    times = [(entry.time_created_ns or 0) / 1e9 for entry in entries]
    for entry, state, time in zip(entries, _states(entries), times, strict=True):
        group = groups.setdefault(entry.process_group[0], Group(entry.process_group[0], ()))
        _add(dump, group, entry, state, age=max(times[-1] - time, 0))
    dump.groups = list(groups.values())
    return dump


def _states(entries: list[_Entry]) -> list[str]:
    states = []
    batches: dict[tuple[str, int, int], str] = {}
    for entry in reversed(entries):
        # Gloo's entries stay "scheduled". They are retired when they end, well or badly.
        has_ended = entry.profiling_name.startswith("gloo:") and entry.retired
        state = "ended" if has_ended else entry.state
        # The parts of a batch have no state of their own. An entry after them has it.
        batch = entry.process_group[0], entry.collective_seq_id, entry.p2p_seq_id or 0
        if entry.profiling_name.endswith(":coalesced"):
            batches[batch] = state
        states.append(state if state == "completed" else batches.get(batch, state))
    return states[::-1]


def _add(dump: Dump, group: Group, entry: _Entry, state: str, age: float) -> None:
    title = entry.profiling_name.rpartition(":")[2]
    if title == "coalesced":
        return
    call = Call(operation_name(title), age=age, state=state, site=_site(entry.frames or []))
    call.timeout = (entry.timeout_ms or 0) / 1000
    if entry.call:
        dump.has_arguments = True
        call = dataclasses.replace(call, **structs.asdict(entry.call))
        call.awaited, call.background, call.listens = entry.awaited, entry.background, entry.listens
    else:
        _describe_data(call, entry, len(group.members))
    if transfer := _TRANSFER.fullmatch(title):
        group.transfers.setdefault((transfer[1], int(transfer[2])), []).append(call)
    elif call.op in ("send", "recv") or entry.is_p2p:
        dump.waits_elsewhere |= state not in ("completed", "ended")
    else:
        call.sequence = entry.collective_seq_id
        # A lower number: the group was destroyed, and another took its name.
        if group.collectives and call.sequence < group.collectives[-1].sequence:
            group.collectives.clear()
        if not group.collectives or call.sequence > group.collectives[-1].sequence:
            group.collectives.append(call)


def _describe_data(call: Call, entry: _Entry, group_size: int) -> None:
    """Set only what all ranks must agree on, so that uneven collectives are no mismatch."""
    if call.op == "barrier":
        call.count = 0
        return
    sides = [(entry.input_sizes, entry.input_dtypes), (entry.output_sizes, entry.output_dtypes)]
    whole, other = reversed(sides) if call.op in ("all_gather", "scatter") else sides
    shapes, dtypes = other if other[0] and not whole[0] else whole
    if dtypes:
        call.dtype = SCALAR_TYPES.get(dtypes[0], dtypes[0])
    total = sum(map(_elements, shapes or ()))
    if call.op in ("all_gather", "reduce_scatter"):
        # Only the whole is sure to be equal, since the parts may be uneven.
        if whole[0]:
            call.count = total // group_size if group_size and not total % group_size else total
    elif call.op in ("all_reduce", "broadcast", "reduce", "gather", "scatter", "send", "recv"):
        call.count = total if shapes else -1


def _elements(shape: list[int]) -> int:
    count = 1
    for size in shape:  # Checked at each step, since a huge product would take long.
        count = convert(count * size, Int, "input_sizes or output_sizes")
    return count


def _site(frames: list[_Frame]) -> str:
    """The innermost Python frame that is neither PyTorch's nor a wrapper's."""
    framework: tuple[str, ...] = ()
    for frame in frames:
        file = frame.filename or ""
        if not framework and (found := _TORCH_FILE.match(file)):
            framework = found[1] + "torch/", found[1] + "torch_npu/"
        is_python = file.endswith((".py", ">"))
        if is_python and not file.startswith(framework) and not _WRAPPER_FILE.search(file):
            return f"{file}:{frame.line or 0} in {frame.name or '?'}"
    return ""
