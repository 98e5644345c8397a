"""The text of a verdict."""

import textwrap
from collections import defaultdict

from torch_npu_watchdog.diagnosis.finding import (
    Finding,
    agreeing,
    at_site,
    describe_wait,
    describe_with_site,
)
from torch_npu_watchdog.diagnosis.index import JobIndex, Wait, latest_call
from torch_npu_watchdog.text import name_ranks, printable

_MOST_LINES = 8
_MOST_CULPRITS_SHOWN = 3
_ADVICE = {
    "dead": "Read that rank's output. If it has none, check that its node is up, and look for the "
    "out-of-memory killer in dmesg.",
    "mismatch": "Make every rank call the same operations in the same order, with sizes and dtypes "
    "that fit.",
    "device_error": "Take that device out of the job and check it.",
    "nonfinite": "Find where that rank's values became NaN: its data, the loss scale or the "
    "learning rate.",
    "frozen": "Check whether that process is stopped, under a debugger or starved of memory.",
    "unreachable": "Check that node and the network to it.",
    "deadlock": "Make the ranks call these in one order, or put sends and receives in one "
    "batch_isend_irecv.",
    "stalled": "See what that rank is doing. If that is meant to take long, raise "
    "TORCH_HCCL_STALL_WARN_SEC and the group's timeout.",
    "hung": "Check the links between these ranks.",
    "straggler": "Compare that rank's data, device and host load with the others'.",
}


def summarize(finding: Finding) -> str:
    """A verdict's first line: its kind, its culprits and what they did."""
    who = f"culprit {name_ranks(finding.culprits)}" if finding.culprits else "no culprit,"
    return f"{finding.kind}: {who} {finding.cause}."


def write(job: JobIndex, finding: Finding) -> str:
    """The whole verdict: the summary, the evidence and what to do next."""
    waits = [line for wait in finding.waits for line in _describe_waiters(wait)]
    lines = [summarize(finding), *_first_lines(finding.notes), *_first_lines(waits)]
    for rank in sorted(finding.culprits)[:_MOST_CULPRITS_SHOWN]:
        lines += _describe_culprit(job, rank)
    if finding.suspects:
        lines.append(f"  Suspect: {name_ranks(finding.suspects)}.")
    return "\n".join([*lines, f"  Next: {_ADVICE[finding.kind]}"])


def _first_lines(lines: list[str]) -> list[str]:
    more = [f"  ({len(lines) - _MOST_LINES} more.)"] if len(lines) > _MOST_LINES else []
    return [f"  {printable(line)}." for line in lines[:_MOST_LINES]] + more


def _describe_waiters(wait: Wait) -> list[str]:
    by_site = defaultdict(set)
    for rank, _, call in wait.waiters:
        if call:
            by_site[at_site(call)].add(rank.rank)
    return [
        f"{name_ranks(ranks)} {agreeing(ranks, 'waits', 'wait')} in {describe_wait(wait)}{site}"
        + ", on a background thread" * wait.is_background
        for site, ranks in sorted(by_site.items())
    ]


def _describe_culprit(job: JobIndex, number: int) -> list[str]:
    rank = job.ranks.get(number)
    if rank is None:
        return [f"  rank {number} has never registered."]
    line = f"  rank {number}" + (f" is on host {rank.host}, pid {rank.pid}." if rank.host else ":")
    if last := latest_call(rank):
        line += f" Its last known call was {describe_with_site(last)}."
    lines = [printable(line)]
    if rank.detail:
        lines.append(_indented(rank.detail))
    if rank.stack and rank.state == "running":
        lines += "    Its Python stack:", _indented(rank.stack)
    return lines


def _indented(text: str) -> str:
    return textwrap.indent(printable(text, keep_newlines=True).rstrip(), " " * 6, lambda _: True)
