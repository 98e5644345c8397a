"""What a rule of evidence finds, and the words that rules share."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch_npu_watchdog.board.records import Call
from torch_npu_watchdog.diagnosis.index import Wait
from torch_npu_watchdog.text import printable

WARN_AFTER = 5  # For frozen ranks, unreachable nodes and deadlocks.


@dataclass
class Finding:
    kind: str
    fatal: bool = False
    due_in: float = 0
    culprits: set[int] = field(default_factory=set)
    suspects: set[int] = field(default_factory=set)
    cause: str = ""  # Completes "<kind>: culprit rank 3 ...".
    notes: list[str] = field(default_factory=list)  # Evidence that only this rule knows.
    waits: list[Wait] = field(default_factory=list)  # Those that it explains.
    histories_wanted: list[int] = field(default_factory=list)


def in_seconds(seconds: float) -> str:
    """A duration for a verdict, as in "2.5 s"."""
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def agreeing(ranks: Collection[int], one: str, many: str) -> str:
    """The form of a verb that fits the number of ranks."""
    return one if len(ranks) == 1 else many


def describe_call(call: Call) -> str:
    """Text for a verdict, as in "all_reduce(4 x float32, SUM)"."""
    details = f"{'uneven' if call.count < 0 else f'{call.count} x'} {call.dtype}" * bool(call.dtype)
    details += f", {call.reduction}" * bool(call.reduction)
    details += f", root {call.root}" * (call.root >= 0)
    details += f", tag {call.tag}" * (call.tag != 0)
    return f"{call.op}({details})"


def at_site(call: Call) -> str:
    """Text for a verdict, as in " at train.py:12 in step", or empty if that is not known."""
    return f" at {call.site}" if call.site else ""


def describe_with_site(call: Call) -> str:
    """A call with its arguments, its label and where it was made."""
    return describe_call(call) + f" of {call.label}" * bool(call.label) + at_site(call)


def describe_wait(wait: Wait, call: Call | None = None) -> str:
    """Names an operation, as in "all_reduce #6 of group '0'"."""
    group = f"group '{wait.group.name}'"
    if wait.is_joining:
        return printable(f"the creation of {group}")
    call = call or wait.waiters[0].call
    direction = "to" if wait.kind == "send" else "from"
    peer = "" if wait.owner < 0 else f" {direction} rank {wait.peers[0]}"
    if call and call.label:
        return printable(f"{call.op} of {call.label} (#{wait.sequence}{peer} in {group})")
    op = call.op if call else wait.kind
    return printable(f"{op} #{wait.sequence}{peer} {'of' if wait.owner < 0 else 'in'} {group}")
