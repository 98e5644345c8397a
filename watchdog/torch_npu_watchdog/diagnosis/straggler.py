"""A rank that keeps its group waiting.

All ranks leave a collective together, so the one that spent least time in it came last, and no
clocks are compared.
"""

from typing import NamedTuple

from torch_npu_watchdog.board.records import Membership
from torch_npu_watchdog.diagnosis.finding import Finding, in_seconds
from torch_npu_watchdog.diagnosis.index import Group, JobIndex
from torch_npu_watchdog.text import printable

_WINDOWS = 16, 24, 32, 48, 64  # The latest blocks are judged in windows of these lengths.
# A straggler is late again and again, so a checkpoint now and then does not make one.
_LATE_BLOCKS = 14
_LEAST_MARGIN_US = 500
_LEAST_LOSS_US = 200_000
# Every peer must have waited this share of the straggler's work. Working twice as long as the
# others gives 0.5.
_LATE_SHARE = 0.3
_LEAST_IDLE_SECONDS = 3


class _Window(NamedTuple):
    """One rank's times in the same blocks as the other members'."""

    total_work: int
    rank: int
    waits: list[int]


def find_straggler(job: JobIndex) -> Finding | None:
    """A rank for which all its peers in some group wait again and again."""
    for group in job.groups.values():
        if len(group.members) > 1 and all(rank in group.views for rank in group.members):
            for scale in range(min(len(view.timings) for view in group.views.values())):
                if found := _find_at_scale(job, group, scale):
                    return found
    return None


def is_kept_waiting(group: Membership) -> bool:
    """Whether one rank's own timings leave room for a straggler among its peers."""
    for timings in group.timings:
        if len(timings.wait_us) < _LATE_BLOCKS or sum(timings.wait_us) < _LEAST_LOSS_US:
            continue
        for length in _WINDOWS:
            waits = timings.wait_us[-length:]
            waited = sum(waits)
            whole = waited + sum(timings.work_us[-length:])
            if (
                waited >= max(_LEAST_LOSS_US, _LATE_SHARE * whole)
                and sorted(waits)[-_LATE_BLOCKS] >= _LEAST_MARGIN_US
                and _is_recent(group, whole)
            ):
                return True
    return False


def _is_recent(group: Membership, window_us: int) -> bool:
    """What a group did long ago says nothing about the job now."""
    calls = group.queues[0].calls if group.queues else []
    return bool(calls) and calls[-1].age <= max(_LEAST_IDLE_SECONDS, window_us / 4e6)


def _find_at_scale(job: JobIndex, group: Group, scale: int) -> Finding | None:
    timings = {rank: group.views[rank].timings[scale] for rank in group.members}
    if any(len(each.work_us) != len(each.wait_us) for each in timings.values()):
        return None
    end = min(each.blocks for each in timings.values())
    shared = end - max(each.blocks - len(each.work_us) for each in timings.values())
    for length in sorted({min(length, shared) for length in _WINDOWS if shared >= _LATE_BLOCKS}):
        windows = []
        for rank, each in timings.items():
            last = len(each.work_us) - (each.blocks - end)
            blocks = slice(last - length, last)
            windows.append(_Window(sum(each.work_us[blocks]), rank, each.wait_us[blocks]))
        if found := _find_in_window(job, group, sorted(windows)):
            return found
    return None


def _regular_loss(peer_waits: list[int], own_waits: list[int]) -> int:
    """How much longer a peer waited than the suspect, or 0 if a few blocks explain it."""
    margins = sorted(theirs - own for theirs, own in zip(peer_waits, own_waits, strict=True))
    loss, typical = sum(margins), margins[-_LATE_BLOCKS]
    without_outliers = sum(min(margin, 3 * typical) for margin in margins)
    return loss if typical >= _LEAST_MARGIN_US and 2 * without_outliers >= loss else 0


def _find_in_window(job: JobIndex, group: Group, windows: list[_Window]) -> Finding | None:
    *others, (work, rank, waits) = windows
    # One that is late without having worked longer was kept waiting elsewhere.
    if others[-1].total_work > (1 - _LATE_SHARE) * work or not _is_recent(group.views[rank], work):
        return None
    # Peer by peer, since on busy cores each block has another peer that happens to be late too.
    loss = min(_regular_loss(other.waits, waits) for other in others)
    if loss < max(_LEAST_LOSS_US, _LATE_SHARE * work):
        return None
    # The stages of a pipeline differ, and wait for each other, by design.
    for view in job.ranks[rank].groups:
        if sum(queue.enqueued for queue in view.queues if queue.peer >= 0) >= _LATE_BLOCKS:
            return None
    return Finding(
        "straggler",
        culprits={rank},
        cause=f"keeps coming last in group '{printable(group.name)}': the others waited for "
        f"{in_seconds(loss / 1e6)} of its latest {in_seconds(work / 1e6)} of work",
    )
