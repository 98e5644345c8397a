"""Records a rank's calls on other backends, publishes them, and raises the monitor's verdict.

Threads: callers run `begin`, `launched`, `refuse` and `wait`, which take no lock while all is well.
The job's thread runs `tick`. The lock guards the accounts and the rank file's texts, and is taken
before `streams.capture_lock`.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from torch_npu_watchdog import threads, tracebacks
from torch_npu_watchdog.board.rank_file import RankFileWriter
from torch_npu_watchdog.board.records import Call, RankState, Trace
from torch_npu_watchdog.rank import callbacks, ending, identity
from torch_npu_watchdog.rank.job import Job
from torch_npu_watchdog.recorder import call_site, sigterm, torch_private, traces
from torch_npu_watchdog.recorder.groups import COLLECTIVES, Group, Operation, Template
from torch_npu_watchdog.recorder.progress import Progress, failure_of, plain_wait
from torch_npu_watchdog.text import encodable, say

_VERDICT_SECONDS = 4
# For a rank that seems blocked in its backend to come out and raise the verdict.
_BLOCKED_SECONDS = 0.5
_DRAIN_SECONDS = _ABORT_SECONDS = 10
_DRAIN_AFTER_ERROR_SECONDS = 0.5
_WAIT_SLICE = timedelta(seconds=0.1)
_MOST_LEFT_GROUPS = 32
_MOST_OPEN_CALLS = 1024  # Then the caller does the accounts, in case the thread gets no turn.
_LONGEST_DETAIL = 4 << 10

_T = TypeVar("_T")
_now = time.monotonic


class Recorder:
    def __init__(self, job: Job, notes_sigterm: bool) -> None:
        self.job = job
        self.verdict = ""
        self.has_left = False
        self.stuck_groups: set[Any] = set()  # Left, with work on the device that cannot end.
        self.by_work: dict[Any, Operation] = {}
        self.by_storage: dict[int, Operation] = {}
        self.progress = Progress(self.forget)
        self.state = RankState(job.rank, host=identity.host(), pid=os.getpid())
        self._file = RankFileWriter(job.board, job.rank)
        self._groups: list[Group] = []
        self._times_made: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
        self._ring: deque[Operation] = deque(maxlen=job.settings.recorder_size)
        self._calls = 0
        self._main_thread = threading.main_thread().ident
        self._has_main_called = self._has_raised = False
        self._lock = threading.RLock()
        self._ticked_at: float | None = None
        self._since_verdict = 0.0
        self._traces_given = 0
        self._has_verdict = threading.Event()
        self._verdict_deadline: float | None = None
        self._sigterm = sigterm.SigtermMarker(self._file.file) if notes_sigterm else None
        self.publish()
        job.publishers["recorder"] = self

    def add_group(self, name: str, backend: str, members: list[int], timeout: float) -> Group:
        """Starts following a group on one backend. `members` are global ranks."""
        key = name, backend, tuple(members)
        with self._lock:
            self._times_made[key] += 1
            group = Group(name, backend, members, self.job.rank, timeout, self._times_made[key])
            group.number = self._times_made.total() - 1
            self._groups.append(group)
        self.publish()  # Its first call may be the process's last.
        return group

    def join(self, group: Group, create: Callable[[], _T]) -> _T:
        """Shows the rank as waiting for the group's other members while `create` lasts."""
        template = group.template(None, Call("new_group"), call_site.find(0))
        group.joining, group.state = Operation(template, 0, _now(), False), "joining"
        try:
            result = create()
        except Exception as error:
            group.failure = failure_of(error)
            try:
                self.explain(error, group)
            finally:
                group.state = "left"
            raise
        group.joining, group.state = None, "open"
        return result

    def begin(self, template: Template) -> Operation:
        """Records a call that is about to be made, or raises the verdict if there is one."""
        if self.verdict:
            self.raise_verdict()
        if threading.get_ident() == self._main_thread:
            self._has_main_called, background = True, False
        else:
            # Autograd's threads are not Python's. Some frameworks train on one that is.
            thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
            is_own = thread is not None and not isinstance(thread, threading._DummyThread)
            background = is_own and self._has_main_called
        queue = template.queue
        queue.enqueued = sequence = queue.enqueued + 1
        operation = Operation(template, sequence, _now(), background)
        operation.launch = self._file.note_launch(template.launch % sequence)
        queue.open.append(operation)
        if queue.key is not COLLECTIVES:
            queue.group.busy_queues[queue] = None
        self._ring.append(operation)
        self._calls += 1
        if not self._calls % _MOST_OPEN_CALLS:
            with self._lock:
                self.progress.update(self._groups, 0)
        return operation

    def refuse(self, operation: Operation, error: BaseException) -> None:
        """Records that a call has raised. If it was only for its arguments, it never happened."""
        queue = operation.template.queue
        if failure := failure_of(error):
            operation.is_launched, queue.group.failure = True, queue.group.failure or failure
            self.explain(error, queue.group)
            return
        with self._lock:
            self._file.forget_launch(operation.launch)
            queue.open.remove(operation)
            queue.enqueued -= 1
            with contextlib.suppress(ValueError):
                self._ring.remove(operation)
                self._calls -= 1

    def wait(self, operation: Operation, wait: Callable[..., _T], *arguments: Any) -> _T:
        """Calls `wait`, which blocks the host or the current stream until the operation ends."""
        template, work = operation.template, operation.work
        group = template.queue.group
        operation.awaited = operation.is_waited_on = True
        try:
            if group.is_stream_ordered:
                result = wait(*arguments)
                if (device := self.progress.device) and not device.is_capturing():
                    operation.events[1:] = [device.mark()]
                    self.forget(operation)
                return result
            was_over = work is None or (template.is_pollable and work.is_completed())
            if wait is plain_wait and len(arguments) == 1 and template.is_pollable and not was_over:
                self._wait_in_slices(work)
            result = wait(*arguments)
        except RuntimeError as error:
            if not self._has_raised or self.verdict not in str(error):
                self._note_error(operation, error, is_the_callers=len(arguments) > 1)
            raise
        finally:
            operation.is_waited_on = False
        if operation.ended is None:
            operation.ended = operation.created if was_over else _now()
        self.forget(operation)
        return result

    def forget(self, operation: Operation) -> None:
        """Drops what holds an operation's work object, and so its tensors."""
        self.by_work.pop(operation.work, None)
        for storage in operation.storages:
            if self.by_storage.get(storage) is operation:
                self.by_storage.pop(storage, None)
        operation.work, operation.storages = None, ()

    def report_fault(self, fault: str, detail: str) -> NoReturn:
        """Publishes a fault that this rank has found in itself, and raises the verdict on it."""
        self.state.fault, self.state.detail = fault, encodable(detail[:_LONGEST_DETAIL])
        self._await_verdict()
        if self.verdict:
            self.raise_verdict()
        raise dist.DistBackendError(f"On rank {self.job.rank}: {detail}")

    def explain(self, error: BaseException, group: Group) -> None:
        """Raises the verdict in place of a failed group's error, if one comes."""
        if group.failure:
            self._await_verdict()
        if self.verdict:
            self.raise_verdict(f"\nThis rank's own error: {error}")

    def raise_verdict(self, addition: str = "") -> NoReturn:
        """Raises the verdict to the script, with `addition` after it."""
        self._has_raised = True
        self._file.note_raised()
        raise dist.DistBackendError(self.verdict + addition) from None

    def publish(self, elapsed: float = 0) -> None:
        """Brings the rank file up to date. `elapsed` seconds are added to the waits."""
        with self._lock:
            if self.has_left:
                return
            self.progress.update(self._groups, elapsed)
            state = self.state
            state.groups = [self.progress.describe(group) for group in self._groups]
            queues = (q for group in state.groups if group.state != "left" for q in group.queues)
            state.blocked = any(queue.awaited and not queue.background for queue in queues)
            if self.progress.device_error and not state.fault and not self.verdict:
                state.fault = "device_error"
                state.detail = encodable(self.progress.device_error[:_LONGEST_DETAIL])
            self._file.publish(state)

    def trace(self) -> Trace:
        """The flight recorder."""
        with self._lock:
            self.progress.update(self._groups, 0)
            return traces.make_trace(self.job.rank, list(self._ring), self._calls)

    def tick(self, now: float) -> None:
        """Publishes, answers the monitor, and ends a rank that does not act on its verdict."""
        if self.has_left:
            return
        elapsed = 0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        was_well = not (self.state.fault or self.state.has_failed_group)
        self._sync_with_pytorch()
        self.publish(elapsed)
        if was_well and (self.state.fault or self.state.has_failed_group):
            self.job.wake_monitor()
        header = self._file.header()
        is_new = header.verdict_length > 0 and not self.verdict
        if is_new:
            self.verdict = self._file.verdict()
            self._has_verdict.set()
        if is_new or header.traces_wanted != self._traces_given:
            self._traces_given = header.traces_wanted
            self._publish_trace()
        if self.verdict and not is_new and (grace := self.job.settings.grace) is not None:
            self._since_verdict += elapsed
            if self.state.blocked and not self._has_raised:
                if self._since_verdict > _BLOCKED_SECONDS:
                    self._terminate("is blocked in its backend")
            elif self._since_verdict > grace:
                self._terminate(f"has neither exited nor destroyed its groups {grace:g} s")

    def leave_group(self, handle: object, error: BaseException | None) -> None:
        """Stops following one of PyTorch's groups, once its calls have had time to end."""
        groups = [each for each in self._groups if each.handle is handle and each.state == "open"]
        self._leave_groups(groups, error)
        with self._lock:
            left = [group for group in self._groups if group.state == "left"]
            for group in left[:-_MOST_LEFT_GROUPS]:
                self._groups.remove(group)
        self.publish()

    def leave(self, error: BaseException | None) -> None:
        """Leaves all groups and publishes the last state. `error` is what the script ends with."""
        if self.has_left:
            return
        self.publish()  # For the failures that came before the error.
        self._leave_groups([group for group in self._groups if group.state == "open"], error)
        with self._lock:
            if self.has_left:
                return
            is_interrupt = isinstance(error, KeyboardInterrupt)
            self.state.ending = "signal" if is_interrupt else "exception" if error else "finished"
            if error and not is_interrupt and not self.state.fault:
                self.state.detail = tracebacks.quote(error).decode(errors="replace")
            self.publish()
            if not self.verdict:
                self._publish_trace()
            self.abandon()
        self.job.wake_monitor()

    @contextlib.contextmanager
    def aborting_stuck_groups(self) -> Iterator[None]:
        """Aborts stuck groups ahead of their destruction. If that blocks too, the process ends."""
        if not self.stuck_groups:
            yield
            return
        is_done = threading.Event()

        def terminate_if_late() -> None:
            if not is_done.wait(_ABORT_SECONDS):
                self._terminate("cannot abort its groups")

        threads.start("abort deadline", terminate_if_late)
        try:
            while self.stuck_groups:
                with contextlib.suppress(RuntimeError):  # Not every backend can.
                    self.stuck_groups.pop().abort()
            yield
        finally:
            is_done.set()

    def abandon(self) -> None:
        """Leaves without publishing, as in a forked child."""
        self.has_left = True
        if self._sigterm:
            self._sigterm.close()
        self._file.unlock()

    def _leave_groups(self, groups: list[Group], error: BaseException | None) -> None:
        def unfinished() -> list[Operation]:
            with self._lock:
                self.progress.update(groups, 0)
                return [
                    op for group in groups for q in group.active_queues() for op in list(q.open)
                ]

        def drain_timeout(operation: Operation) -> float:
            """A script may end with calls under way, which a slow peer has yet to come to."""
            template, group = operation.template, operation.template.queue.group
            if group.failure or not template.is_pollable:
                return 0
            if error:  # It may have been handled, and the device only be a little behind.
                return _DRAIN_AFTER_ERROR_SECONDS * group.is_stream_ordered
            if operation.awaited or template.queue.key is COLLECTIVES:
                return max(group.timeout, _DRAIN_SECONDS)
            return _DRAIN_SECONDS * (template.call.op == "send")

        began = _now()
        while not self.verdict and _now() - began < max(
            map(drain_timeout, unfinished()), default=0
        ):
            time.sleep(0.002 if _now() - began < 1 else 0.05)
        for operation in unfinished():
            group = operation.template.queue.group
            if not (error or group.failure or operation.awaited or operation.template.is_pollable):
                operation.ended = operation.created  # Gloo would tell only in a wait.
            elif operation.template.is_pollable or operation.is_waited_on:
                # Its destructor would wait for that call until the timeout.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group.handle))
                if group.is_stream_ordered and (error or self.verdict):
                    self.stuck_groups.add(group.handle)
                    ending.skip_teardown()
        with self._lock:
            for operation in unfinished():
                self.forget(operation)
            for group in groups:
                group.state, group.handle, group.options = "left", None, None

    def _sync_with_pytorch(self) -> None:
        """A script may change a group's timeout, or abort the group."""
        for group in [group for group in self._groups if group.handle is not None]:
            if not torch_private.is_registered(group.handle):
                self._leave_groups([group], RuntimeError("aborted"))
            elif not group.is_stream_ordered:
                group.read_timeout()

    def _wait_in_slices(self, work: Any) -> None:
        """Gloo's `abort` does not release a blocked call."""
        while not self.verdict:
            try:
                plain_wait(work, _WAIT_SLICE)
                return
            except RuntimeError:
                if work.is_completed():
                    return
        self.raise_verdict()

    def _note_error(self, operation: Operation, error: RuntimeError, is_the_callers: bool) -> None:
        """`is_the_callers` if the wait had a limit of its own, which a collective outlasts."""
        template, work = operation.template, operation.work
        group = template.queue.group
        if is_the_callers and template.is_pollable and work is not None and not work.is_completed():
            operation.awaited = False
        # A listener's peer may finish first. That is for its thread to hear, and no fault.
        elif (failure := failure_of(error)) and not (operation.listens and failure == "error"):
            group.failure = group.failure or failure
            self.explain(error, group)
        elif not group.is_stream_ordered:  # Also such as a reduction that Gloo lacks.
            operation.ended = _now()
            self.forget(operation)

    def _await_verdict(self) -> None:
        self.publish()
        self.job.wake_monitor()
        # Once is enough. If no verdict came then, none will.
        if self._verdict_deadline is None:
            self._verdict_deadline = _now() + _VERDICT_SECONDS + len(self.job.ranks) / 4000
        self._has_verdict.wait(max(self._verdict_deadline - _now(), 0))

    def _publish_trace(self) -> None:
        with contextlib.suppress(OSError):
            self._file.publish_trace(self.trace())
        self.job.wake_monitor()

    def _terminate(self, reason: str) -> NoReturn:
        def log_reason() -> None:
            summary = self.verdict.partition("\n")[0]
            after = f" after this verdict: {summary}" if summary else "."
            say(f"terminating rank {self.job.rank}, which {reason}{after}")
            sys.stdout.flush()

        with contextlib.suppress(RuntimeError):
            threads.start("log the termination", log_reason).join(0.2)  # Its disk may hang.
            callbacks.let_finish()
        os._exit(1)
