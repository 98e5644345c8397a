"""The allocator's history, and snapshots for PyTorch's memory viewer."""

import functools
import os
import pickle
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch_npu._C import _memory
from torch_npu._errors import ErrCode, pta_error
from torch_npu.npu._runtime import Device, index_of

_CONTEXTS = (None, "state", "alloc", "all")  # In the order of c10's RecordContext.


def _choice(name: str, value: object, accepted: Sequence[str | None]) -> int:
    if value not in accepted:
        raise ValueError(
            f"{name} must be one of {list(accepted)}, but got {value!r}." + pta_error(ErrCode.VALUE)
        )
    return accepted.index(value)


def _record(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
    clear_history: bool = False,
    skip_actions: Iterable[str] | None = None,
) -> None:
    _choice("enabled", enabled, (None, "state", "all"))
    stacks_for = _choice("context", context, _CONTEXTS)
    with_native_frames = bool(_choice("stacks", stacks, ("python", "all")))
    actions = _memory.trace_actions()
    skipped = {_choice("Each of skip_actions", name, actions) for name in skip_actions or ()}
    if not isinstance(max_entries, int) or max_entries < 1:
        raise ValueError(
            f"max_entries must be a whole number from 1, but got {max_entries!r}."
            + pta_error(ErrCode.VALUE)
        )
    index_of(device)
    _memory.record_history(
        min(max_entries, sys.maxsize) if enabled == "all" else 0,
        stacks_for if enabled else 0,
        with_native_frames,
        sum(1 << action for action in skipped),
        bool(clear_history),
    )


def _record_legacy(
    enabled: bool,
    record_context: bool = True,
    trace_alloc_max_entries: int = 1,
    trace_alloc_record_context: bool = False,
    device: Device = None,
    record_context_cpp: bool = False,
) -> None:
    _record(
        "all" if enabled else None,
        "alloc" if trace_alloc_record_context else "state" if record_context else None,
        "all" if record_context_cpp else "python",
        trace_alloc_max_entries,
        device,
    )


@functools.wraps(_record, assigned=())  # For callers that look at the signature.
def _record_memory_history(enabled: str | bool | None = "all", *args: Any, **kwargs: Any) -> None:
    """Starts or, with None, stops recording, on all devices. The arguments are PyTorch's."""
    if isinstance(enabled, bool):
        _record_legacy(enabled, *args, **kwargs)
    else:
        _record(enabled, *args, **kwargs)


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """The segments of all devices with their blocks, or only those of one pool."""
    index_of(None)
    segments = _memory.snapshot(False)["segments"]
    if mempool_id is None or tuple(mempool_id) == (0, 0):
        return segments
    return [each for each in segments if each["segment_pool_id"] == tuple(mempool_id)]


def _snapshot(device: Device = None) -> dict[str, Any]:
    """The segments and the recorded history of all devices, as `torch.cuda` gives them."""
    index_of(device)
    return {**_memory.snapshot(True), "allocator_settings": _memory.settings()}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    """Writes `_snapshot()` to a file for https://pytorch.org/memory_viz."""
    _write_snapshot(filename, os.O_TRUNC)


def _write_snapshot(path: str | os.PathLike[str], flags: int) -> None:
    content = pickle.dumps(_snapshot(), protocol=4)  # The viewer reads no other protocol.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb") as file:
        file.write(content)


def write_oom_snapshot() -> None:
    """Called by the allocator just before it raises. That error matters more than one here."""
    folder = Path(os.environ.get("OOM_SNAPSHOT_PATH", "").strip() or ".").expanduser()
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    moment = time.strftime("%Y%m%d%H%M%S", time.localtime(seconds))
    path = folder / f"oom_snapshot_{os.getpid()}_{moment}{microseconds:06}.pickle"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_snapshot(path, os.O_EXCL)
        outcome = f"the snapshot is in {path}"
    except OSError as error:
        outcome = f"no snapshot could be written to OOM_SNAPSHOT_PATH: {error}"
    print(f"torch_npu: out of memory; {outcome}", file=sys.stderr, flush=True)
