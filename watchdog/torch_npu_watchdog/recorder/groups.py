"""The calls of one group on one backend: those under way, and the account of those that are over.

Callers append to `CallQueue.open` and fill in their own `Operation`, under the GIL. All else here
needs the recorder's lock.
"""

import bisect
import contextlib
import hashlib
import zlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec

from torch_npu_watchdog.board.records import (
    DURATION_BOUNDS,
    Call,
    Launch,
    Mark,
    Membership,
    Queue,
    Timings,
    Totals,
    pack_ranks,
)
from torch_npu_watchdog.recorder import torch_private
from torch_npu_watchdog.recorder.arguments import Arguments, signed_part
from torch_npu_watchdog.recorder.call_site import CallSite
from torch_npu_watchdog.text import encodable

_OPEN_CALLS_SHOWN = 8
_IDLE_TRANSFER_QUEUES_SHOWN = 64
_BLOCKS = 1, 4, 16, 64  # A training step may have one collective or hundreds.
_BLOCKS_KEPT = 64
_LONGEST_SITE = 512

QueueKey = tuple[str, int, int]  # Kind, peer and tag.
COLLECTIVES: QueueKey = "collective", -1, 0


@dataclass(slots=True)
class Template:
    """What all calls with the same arguments from the same line share."""

    queue: "CallQueue"
    call: Call
    arguments: Arguments | None
    signed: bytes
    launch: bytes  # A Launch, with a `%d` for its sequence.
    input_bytes: int
    is_from_api: bool
    is_checkpoint: bool
    receives: bool  # Whether it only waits to be sent something.
    is_pollable: bool  # Whether its work object can tell that it has ended.


class Operation:
    """One call. Times are `time.monotonic()`'s."""

    __slots__ = (
        *("awaited", "background", "created", "ended", "events", "is_launched", "is_waited_on"),
        *("launch", "leader", "sequence", "storages", "template", "timeout", "waited", "work"),
    )

    def __init__(self, template: Template, sequence: int, created: float, background: bool) -> None:
        self.template, self.sequence = template, sequence
        self.created, self.background = created, background
        self.ended: float | None = None
        self.is_launched = self.is_waited_on = False
        self.awaited = True  # While the call itself lasts.
        self.waited = 0.0
        self.timeout = 0.0  # On a device: as it was at the launch.
        self.launch = 0
        self.work: Any = None
        self.leader: Operation | None = None  # Of its batch: the one that has the work object.
        self.events: list[Any] = []  # On a device: where it starts, and then where it has ended.
        self.storages: tuple[int, ...] = ()  # By which `wait_tensor` finds it.

    @property
    def listens(self) -> bool:
        """Whether a background thread waits to be sent something, which may rightly never come."""
        return self.background and self.template.receives and not self.template.is_checkpoint

    def as_call(self, now: float) -> Call:
        """The call as the board shows it at `now`."""
        return msgspec.structs.replace(
            self.template.call, sequence=self.sequence, age=now - self.created, waited=self.waited
        )


class CallQueue:
    def __init__(self, group: "Group", key: QueueKey) -> None:
        self.group, self.key = group, key
        self.enqueued = self.started = self.completed = 0
        self.open: deque[Operation] = deque()  # A failed one stays, as evidence.
        self.last_completed: Operation | None = None
        self._marks: list[Mark] = []

    def sign(self, operation: Operation) -> None:
        """Adds a call to the rolling signature, if it is the next."""
        count, signature = self._marks[-1] if self._marks else (0, 0)
        if operation.sequence == (count := count + 1):
            if not count & 1:
                del self._marks[1 - (count & -count).bit_length() :]
            self._marks.append((count, zlib.crc32(operation.template.signed, signature)))

    def describe(self, operations: list[Operation], now: float) -> Queue:
        """The queue as the board shows it, with `operations` as its open calls."""
        shown = Queue(*self.key, self.completed + len(operations), completed=self.completed)
        shown.started = min(max(self.started, self.completed), shown.enqueued)
        last = [self.last_completed] if self.last_completed else []
        listed = last + operations[:_OPEN_CALLS_SHOWN] + operations[_OPEN_CALLS_SHOWN:][-1:]
        shown.calls = [operation.as_call(now) for operation in listed]
        shown.background = bool(listed) and all(each.background for each in operations or last)
        if self.key[0] == "recv" and self.group.receives_from_any:
            for call in shown.calls:
                call.count = -1  # Which send each of them met is not known.
        else:
            shown.marks = list(self._marks)
        if operations:
            shown.awaited = any(each.awaited and each.ended is None for each in operations)
            shown.listens = all(each.listens for each in operations)
            shown.waited, shown.timeout = operations[0].waited, self.group.timeout
        return shown


class Group:
    def __init__(
        self,
        name: str,
        backend: str,
        members: list[int],
        rank: int,
        timeout: float,
        times_made: int,
    ) -> None:
        """`rank` is global. `times_made` counts the job's groups of this name and these members."""
        self.name, self.backend, self.members, self.rank = encodable(name), backend, members, rank
        self.runs = pack_ranks(members)
        digest = hashlib.sha256(ascii((name, backend, self.runs)).encode()).hexdigest()
        self.id = f"recorder-{digest[:12]}-{times_made}"
        self.number = 0
        self.timeout = timeout
        self.extension = 0.0  # Of the timeout. PyTorch does not tell when one is over.
        self.handle: Any = None  # PyTorch's process group.
        self.device_type = ""  # One by which that finds this backend.
        self.options: Any = None  # This backend's, once they have been looked up.
        self.state, self.failure, self.failed_for = "open", "", 0.0
        self.joining: Operation | None = None
        # Gloo's calls end on the host. The others' end on a stream, and know no tags.
        self.is_stream_ordered = backend != "gloo"
        self.receives_from_any = False
        self.queues = {COLLECTIVES: CallQueue(self, COLLECTIVES)}
        self.busy_queues: dict[CallQueue, None] = {}  # With open transfers.
        self.templates: dict[tuple[Any, ...], Template] = {}
        self._recent_queues: dict[CallQueue, None] = {}  # Latest last.
        self._totals: dict[str, Totals] = {}
        self._timings = [Timings(block) for block in _BLOCKS]
        self._blocks = [(each, [0.0, 0.0]) for each in self._timings]  # With unfinished sums.
        self._timed = 0

    def read_timeout(self) -> float:
        """Reads the timeout again, since a script may change it at any time."""
        with contextlib.suppress(AttributeError, RuntimeError):
            if self.options is None:
                self.options = torch_private.backend_options(self.handle, self.device_type)
            self.timeout = torch_private.timeout_of(self.options) + self.extension
        return self.timeout

    def template(self, arguments: Arguments | None, call: Call, site: CallSite) -> Template:
        """Prepares a kind of call, and its queue if that is new."""
        file, line, function, is_from_api, is_checkpoint = site
        call.site = encodable(f"{file[-_LONGEST_SITE:]}:{line} in {function}") if file else ""
        key = COLLECTIVES
        if arguments and call.op in ("send", "recv"):
            call.tag *= not self.is_stream_ordered
            key = call.op, self.members[arguments.peer], call.tag
        if key not in self.queues:
            self.queues[key] = CallQueue(self, key)
        launch = msgspec.json.encode(Launch(self.id, *key, call, 0)).replace(b"%", b"%%")
        return Template(
            self.queues[key],
            call,
            arguments,
            signed_part(call),
            launch.removesuffix(b"0}") + b"%d}\0",
            arguments.input_bytes if arguments else 0,
            is_from_api,
            is_checkpoint,
            call.op == "recv" or (call.op in ("broadcast", "scatter") and call.root != self.rank),
            # Gloo does its part of these only in `wait`.
            self.is_stream_ordered or call.op not in ("send", "recv", "reduce_scatter"),
        )

    def active_queues(self) -> list[CallQueue]:
        """The queue of the collectives, and those of open and recent transfers."""
        if len(self.queues) == 1:
            return [self.queues[COLLECTIVES]]
        for queue in list(self.busy_queues):
            self._recent_queues[queue] = self._recent_queues.pop(queue, None)
            del self.busy_queues[queue]
        # A script may use a new tag for each step.
        idle = [queue for queue in self._recent_queues if not queue.open]
        for queue in idle[:-_IDLE_TRANSFER_QUEUES_SHOWN]:
            del self._recent_queues[queue]
        return [self.queues[COLLECTIVES], *self._recent_queues]

    def count(self, operation: Operation, seconds: float) -> None:
        """Adds a completed call to the totals for the metrics."""
        template = operation.template
        totals = self._totals.get(template.call.op)
        if totals is None:
            totals = Totals(template.call.op, buckets=[0] * (len(DURATION_BOUNDS) + 1))
            self._totals[template.call.op] = totals
        totals.count += 1
        totals.bytes += template.input_bytes
        totals.seconds += seconds
        totals.buckets[bisect.bisect_left(DURATION_BOUNDS, seconds)] += 1

    def time(self, work: float, wait: float) -> None:
        """Adds the next collective's seconds of work before it, and of waiting in it."""
        self._timed += 1
        # A whole block counts towards the next larger one.
        for timings, sums in self._blocks:
            sums[0] += work
            sums[1] += wait
            if self._timed % timings.block:
                break
            work, wait = sums
            sums[0] = sums[1] = 0
            timings.blocks += 1
            timings.work_us.append(int(work * 1e6) if work > 0 else 0)
            timings.wait_us.append(int(wait * 1e6) if wait > 0 else 0)
            if len(timings.work_us) > _BLOCKS_KEPT:
                del timings.work_us[0], timings.wait_us[0]

    def describe(self, queues: list[Queue]) -> Membership:
        """The group as the board shows it, with these queues."""
        view = Membership(self.id, self.name, self.number, self.runs, self.state, self.failure)
        view.failed_for, view.unchecked, view.queues = self.failed_for, True, queues
        view.lacks_transfers = self.receives_from_any or len(queues) < len(self.queues)
        view.timings = self._timings if self.state == "open" else []
        view.totals = list(self._totals.values())
        return view
