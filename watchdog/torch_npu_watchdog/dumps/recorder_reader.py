"""Reads flight-recorder dumps: ours, PyTorch's, and those of Huawei's package."""

import re
from pathlib import Path
from typing import Any

from torch_npu_watchdog.board.names import SCALAR_TYPES, operation_name
from torch_npu_watchdog.dumps.loading import (
    UnreadableError,
    checked,
    checked_rank,
    field,
)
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


def read(path: Path, content: dict[Any, Any]) -> Dump:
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

    dump = Dump(path, checked_rank(name["rank"], "the file's name"), [])
    groups = {}
    for key, config in field(content, "pg_config", dict, {}).items():
        members = checked(config, dict, "pg_config").get("ranks", "")
        if isinstance(members, list):
            members = " ".join(str(checked_rank(rank, "ranks")) for rank in members)
        ranks = parse_members(checked(members, str, "ranks"), "ranks")
        dump.world_size = max(dump.world_size, max(ranks, default=0) + 1)
        # Gloo lists only its latest group, and under no name.
        if checked(key, str, "pg_config"):
            groups[key] = Group(key, ranks)

    entries = [checked(each, dict, "entries") for each in field(content, "entries", list, [])]
    dump.is_whole = all(entry.get("record_id") == index for index, entry in enumerate(entries))
    times = [field(entry, "time_created_ns", int, 0) / 1e9 for entry in entries]
    for entry, state, time in zip(entries, _states(entries), times, strict=True):
        group_name = _group_name(entry)
        group = groups.setdefault(group_name, Group(group_name, ()))
        _add(dump, group, entry, state, age=max(times[-1] - time, 0))
    dump.groups = list(groups.values())
    return dump


def _group_name(entry: dict[Any, Any]) -> str:
    names = field(entry, "process_group", list)
    return checked(names[0] if names else None, str, "process_group")


def _states(entries: list[dict[Any, Any]]) -> list[str]:
    states = []
    batches: dict[tuple[str, int, int], str] = {}
    for entry in reversed(entries):
        title = field(entry, "profiling_name", str)
        state = field(entry, "state", str)
        # Gloo's entries stay "scheduled". They are retired when they end, well or badly.
        if title.startswith("gloo:") and field(entry, "retired", bool, False):
            state = "ended"
        # The parts of a batch have no state of their own. An entry after them has it.
        numbers = field(entry, "collective_seq_id", int), field(entry, "p2p_seq_id", int, 0)
        batch = _group_name(entry), *numbers
        if title.endswith(":coalesced"):
            batches[batch] = state
        states.append(state if state == "completed" else batches.get(batch, state))
    return states[::-1]


def _add(dump: Dump, group: Group, entry: dict[Any, Any], state: str, age: float) -> None:
    title = entry["profiling_name"].rpartition(":")[2]
    if title == "coalesced":
        return
    call = Call(operation_name(title), age=age, state=state)
    call.timeout = field(entry, "timeout_ms", int, 0) / 1000
    call.site = _site(field(entry, "frames", list, []))
    if "call" in entry:
        dump.has_arguments = True
        _read_own_fields(call, entry)
    else:
        _describe_data(call, entry, len(group.members))
    if transfer := _TRANSFER.fullmatch(title):
        group.transfers.setdefault((transfer[1], int(transfer[2])), []).append(call)
    elif call.op in ("send", "recv") or field(entry, "is_p2p", bool, False):
        dump.waits_elsewhere |= state not in ("completed", "ended")
    else:
        call.sequence = field(entry, "collective_seq_id", int)
        # A lower number: the group was destroyed, and another took its name.
        if group.collectives and call.sequence < group.collectives[-1].sequence:
            group.collectives.clear()
        if not group.collectives or call.sequence > group.collectives[-1].sequence:
            group.collectives.append(call)


def _read_own_fields(call: Call, entry: dict[Any, Any]) -> None:
    arguments = field(entry, "call", dict)
    for name, kind in {
        "count": int,
        "dtype": str,
        "reduction": str,
        "root": int,
        "tag": int,
    }.items():
        setattr(call, name, field(arguments, name, kind))
    for name in "sends", "expects":
        setattr(call, name, [checked(each, int, name) for each in field(arguments, name, list)])
    for name in "awaited", "background", "listens":
        setattr(call, name, field(entry, name, bool))


def _describe_data(call: Call, entry: dict[Any, Any], group_size: int) -> None:
    """Set only what all ranks must agree on, so that uneven collectives are no mismatch."""
    if call.op == "barrier":
        call.count = 0
        return
    sides = ("output", "input") if call.op in ("all_gather", "scatter") else ("input", "output")
    side = next((each for each in sides if entry.get(f"{each}_sizes")), sides[0])
    if dtypes := field(entry, f"{side}_dtypes", list, []):
        dtype = checked(dtypes[0], str, f"{side}_dtypes")
        call.dtype = SCALAR_TYPES.get(dtype, dtype)
    shapes = field(entry, f"{side}_sizes", list, [])
    total = sum(_elements(shape, f"{side}_sizes") for shape in shapes)
    if call.op in ("all_gather", "reduce_scatter"):
        # Only the whole is sure to be equal, since the parts may be uneven.
        if side == sides[0] and shapes:
            call.count = total // group_size if group_size and not total % group_size else total
    elif call.op in ("all_reduce", "broadcast", "reduce", "gather", "scatter", "send", "recv"):
        call.count = total if shapes else -1


def _elements(shape: object, name: str) -> int:
    count = 1
    for size in checked(shape, list, name):
        count = checked(count * checked(size, int, name), int, name)
    return count


def _site(frames: list[Any]) -> str:
    """The innermost Python frame that is neither PyTorch's nor a wrapper's."""
    framework: tuple[str, ...] = ()
    for frame in frames:
        file = field(checked(frame, dict, "frames"), "filename", str, "")
        if not framework and (found := _TORCH_FILE.match(file)):
            framework = found[1] + "torch/", found[1] + "torch_npu/"
        is_python = file.endswith((".py", ">"))
        if is_python and not file.startswith(framework) and not _WRAPPER_FILE.search(file):
            return f"{file}:{field(frame, 'line', int, 0)} in {field(frame, 'name', str, '?')}"
    return ""
