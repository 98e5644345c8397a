"""What a node puts into its digest: how its own ranks are doing, and some signatures."""

from hashlib import blake2s

from torch_npu_watchdog.board.records import RankState
from torch_npu_watchdog.diagnosis.index import is_current
from torch_npu_watchdog.diagnosis.signatures import Signatures
from torch_npu_watchdog.diagnosis.straggler import is_kept_waiting
from torch_npu_watchdog.monitor.messages import Severity

# A transport may abort all its ranks over a mismatch, and leave nobody to wait.
_FRESH_CRASH_SECONDS = 0.4
_CHANNELS_IN_DIGEST = 16
_MARKS_IN_DIGEST = 24


def severity_of(states: list[RankState], nodes: int) -> Severity:
    """Whether a node's ranks have failed or wait for long. `nodes` is the job's number of them."""
    # Across nodes a look costs every node's state, so large jobs let a pipeline's bubbles pass.
    long_wait = 0.2 if nodes == 1 else min(max(nodes / 8, 0.5), 2)
    is_being_stopped = any(state.ending == "signal" for state in states)
    severity = Severity.NONE
    for state in states:
        has_failed = state.fault or (state.has_failed_group and not state.paused)
        crash_matters = is_being_stopped or state.silent < _FRESH_CRASH_SECONDS
        if has_failed or (state.has_crashed and crash_matters):
            severity |= Severity.FAILED
        for group in state.groups if is_current(state) else ():
            if group.state == "left":
                continue
            if any(queue.waited >= long_wait and not queue.listens for queue in group.queues):
                severity |= Severity.WAITING
    return severity


def suspects_straggler(states: list[RankState]) -> bool:
    """Whether some rank's timings leave room for a straggler among its peers."""
    groups = (group for state in states if is_current(state) for group in state.groups)
    return any(map(is_kept_waiting, groups))


def sample(signatures: Signatures, epoch: int) -> Signatures:
    """A bounded part: the same channels on all nodes, and others in later epochs."""
    channels = list(signatures)
    if len(channels) > _CHANNELS_IN_DIGEST:
        channels.sort(key=lambda channel: blake2s(f"{epoch} {channel}".encode()).digest())
    return {
        channel: dict(sorted(signatures[channel].items())[-_MARKS_IN_DIGEST:])
        for channel in channels[:_CHANNELS_IN_DIGEST]
    }
