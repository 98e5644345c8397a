"""Finds out which calls have ended, and keeps the accounts. It needs the recorder's lock."""

import re
import time
from collections.abc import Callable, Iterable

import torch.distributed as dist

from torch_npu_watchdog.board.records import Membership, Queue
from torch_npu_watchdog.recorder import streams
from torch_npu_watchdog.recorder.groups import COLLECTIVES, CallQueue, Group, Operation

# A call that is refused for its arguments is over sooner, and must never be seen.
_LAUNCH_SECONDS = 0.05
# NCCL and HCCL abort the process at the timeout, so the verdict has to come a moment before.
_TIMEOUT_LEAD = 1
_TRANSPORT_ERROR = re.compile(r"gloo/transport|Connection (closed|reset)|[Tt]imed? ?out|ERR02200")

plain_wait = dist.Work.wait


def failure_of(error: BaseException) -> str:
    """ "timeout" or "error" if it ends the group. Empty if the backend merely refused the call."""
    text = str(error)
    if not (isinstance(error, dist.DistError) or _TRANSPORT_ERROR.search(text)):
        return ""
    return "timeout" if re.search("timed out|timeout", text.partition("\n")[0], re.I) else "error"


class _WorkClock:
    """Time in which the foreground had no call under way, on the host or on one device."""

    def __init__(self) -> None:
        self._covered = 0.0
        self._covered_until = float("-inf")
        self._checkpoint_began: float | None = None

    def add(self, start: float, end: float, is_checkpoint: bool) -> float:
        """Returns its reading at `start`."""
        start = max(start, self._covered_until)
        worked = start - self._covered
        # What is done between two calls of a checkpoint is no work of the training.
        if is_checkpoint and self._checkpoint_began is not None:
            self._covered, worked = start - self._checkpoint_began, self._checkpoint_began
        self._checkpoint_began = worked if is_checkpoint else None
        self._covered_until = max(start, end)
        self._covered += self._covered_until - start
        return worked


class Progress:
    def __init__(self, forget: Callable[[Operation], None]) -> None:
        """`forget` drops what holds an operation's work object, and so its tensors."""
        self.device: streams.Device | None = None
        self.device_error = ""
        self._forget = forget
        self._heads: list[Operation] = []  # Of the queues on a device, during an update.
        self._clocks = {False: _WorkClock(), True: _WorkClock()}
        self._worked: dict[Group, float] = {}  # At each group's latest collective.

    def update(self, groups: Iterable[Group], elapsed: float) -> None:
        """Retires the calls that have ended, and adds `elapsed` seconds to the others' waits."""
        ended = []
        with streams.capture_lock:
            for group in groups:
                if group.failure:
                    group.failed_for += elapsed
                if group.joining:
                    group.joining.waited += elapsed
                if group.state == "open" and not (
                    group.is_stream_ordered and streams.captures_under_way
                ):
                    for queue in group.active_queues():
                        ended += self._advance(queue, elapsed)
            self._check_timeouts()
            # Across groups, since time spent waiting in one is no work in another.
            for operation, previous in sorted(ended, key=lambda each: each[0].created):
                self._account(operation, previous)

    def describe(self, group: Group) -> Membership:
        """A group as the board shows it."""
        now = time.monotonic()
        if joining := group.joining:
            calls = [joining.as_call(now)]
            return group.describe([Queue(awaited=True, waited=joining.waited, calls=calls)])
        return group.describe(
            [
                queue.describe(
                    [
                        o
                        for o in list(queue.open)
                        if o.is_launched or now - o.created > _LAUNCH_SECONDS
                    ],
                    now,
                )
                for queue in group.active_queues()
            ]
        )

    def _advance(
        self, queue: CallQueue, elapsed: float
    ) -> list[tuple[Operation, Operation | None]]:
        ended = []
        while queue.open and (head := queue.open[0]).is_launched:
            if head.ended is None:
                self._poll(head)
                if head.ended is None:
                    break
            queue.sign(head)
            ended.append((head, queue.last_completed))
            queue.last_completed, queue.completed = queue.open.popleft(), head.sequence
        if not (operations := list(queue.open)):
            return ended
        head, group = operations[0], queue.group
        for operation in operations:
            if operation.is_launched:
                queue.sign(operation)
        if not group.is_stream_ordered:
            queue.started = operations[-1].sequence
        elif not head.is_launched or self._has_happened(head, 0):
            queue.started = head.sequence  # A first call blocks while it connects.
        # A transfer's time runs only once it is awaited: a receive may be posted at any time.
        if queue.key is COLLECTIVES or any(each.awaited for each in operations):
            now = time.monotonic()
            for operation in operations:
                operation.waited = min(operation.waited + elapsed, now - operation.created)
        if group.is_stream_ordered:
            self._heads.append(head)
        return ended

    def _check_timeouts(self) -> None:
        # A call that has ended looks unfinished if the event behind it waits for another group's.
        timeout = max((head.timeout for head in self._heads), default=0)
        for head in self._heads:
            if head.waited >= max(timeout - _TIMEOUT_LEAD, 0.9 * timeout) > 0:
                group = head.template.queue.group
                group.failure = group.failure or "timeout"
        self._heads.clear()

    def _poll(self, operation: Operation) -> None:
        template, work = operation.template, operation.work
        group = template.queue.group
        if group.is_stream_ordered:
            leader = operation.leader or operation
            operation.awaited |= leader.awaited
            has_end = len(leader.events) > 1
            if leader.ended or (
                self._has_happened(leader, 1) if has_end else self._is_completed(leader.work)
            ):
                operation.ended = time.monotonic()
        elif operation.is_waited_on or group.failure:
            return
        elif not template.is_pollable:
            later = (each for each in list(template.queue.open) if each.template.is_pollable)
            if template.queue.key is COLLECTIVES and any(each.ended for each in later):
                operation.ended = operation.created
        elif work is not None and work.is_completed():
            try:
                plain_wait(work)
            except RuntimeError as error:
                group.failure = failure_of(error)
            if not group.failure and operation.ended is None:
                operation.ended = operation.created  # Nobody was seen to wait for it.
        if operation.ended is not None:
            self._forget(operation)

    def _is_completed(self, work: dist.Work | None) -> bool:
        try:
            return work is not None and work.is_completed()
        except RuntimeError as error:
            self.device_error = self.device_error or str(error)
            return False

    def _has_happened(self, operation: Operation, event: int) -> bool:
        try:
            return bool(operation.events[event].query())
        except RuntimeError as error:
            if not failure_of(error):
                self.device_error = self.device_error or str(error)
            return False

    def _account(self, operation: Operation, previous: Operation | None) -> None:
        template, start, end = operation.template, operation.created, operation.ended or 0.0
        group = template.queue.group
        if group.is_stream_ordered and self.device and operation.events:
            events, operation.events = operation.events, []
            try:
                # Asking for the time of one that has not happened could block.
                times = [self.device.seconds_at(event) for event in events if event.query()]
            except RuntimeError:  # If the device has failed, the next query tells.
                return
            if not times:
                return
            start, end = times[0], times[-1]
        elif operation.work is not None:
            self._forget(operation)
        group.count(operation, end - start)
        if operation.background:  # Training does not wait for it.
            worked = self._worked.get(group)
        else:
            worked = self._clocks[group.is_stream_ordered].add(start, end, template.is_checkpoint)
        if template.queue.key is not COLLECTIVES:
            return
        # One rank that hands out piece after piece, or leads a checkpoint, is awaited by design.
        op = template.call.op
        hands_out = op in ("broadcast", "scatter") and previous and previous.template.call.op == op
        is_aside = hands_out or operation.background or template.is_checkpoint
        work = 0 if worked is None else worked - self._worked.get(group, worked)
        group.time(work, 0 if is_aside else end - start)
        if worked is not None:
            self._worked[group] = worked
