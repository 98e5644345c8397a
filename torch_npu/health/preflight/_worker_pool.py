"""One forked process for each device, so that a device that hangs or crashes can be left behind.

Forking spares each an import of torch. The parent must never use a device.
"""

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from torch_npu._local_job import end_with_parent
from torch_npu.health.checks._failures import Failure, explain

Call = tuple[Any, ...]  # A method's name, and its arguments.

_POLL_SECONDS = 0.2
_REAP_SECONDS = 5.0


class WorkerPool:
    """Processes that each run the methods of one object, and are known by a key."""

    def __init__(self) -> None:
        self._pids: dict[int, int] = {}
        self._pipes: dict[int, Connection] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._pids

    def fork(self, key: int, handler: object) -> None:
        """Forks a process that runs the methods of `handler` on request."""
        ours, theirs = Pipe()
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            _serve(theirs, handler, parent)
        theirs.close()
        self._pids[key], self._pipes[key] = pid, ours

    def call(self, calls: Mapping[int, Call], seconds: float) -> dict[int, Any]:
        """Each worker's answer, or a Failure. One that is late or has died is stopped."""
        for key, call in calls.items():
            with contextlib.suppress(OSError):  # The read below finds out.
                self._pipes[key].send(call)
        waiting = {self._pipes[key]: key for key in calls}
        answers, waited = {}, 0.0
        while waiting and waited < seconds:
            start = time.monotonic()
            for pipe in wait(list(waiting), _POLL_SECONDS):
                key = waiting.pop(pipe)  # type: ignore[call-overload]
                answers[key] = self._receive(key)
            # Time in which we were stopped ourselves does not count.
            waited += min(time.monotonic() - start, 2 * _POLL_SECONDS)
        self.stop(*waiting.values())
        late = Failure("hung", f"no answer within {seconds:.3g} s")
        return {key: answers.get(key, late) for key in calls}

    def _receive(self, key: int) -> Any:
        try:
            return self._pipes[key].recv()
        except (EOFError, OSError):
            code = self.stop(key).get(key, 0)
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Failure("not_run", f"its test process ended ({cause})")

    def stop(self, *keys: int) -> dict[int, int]:
        """Returns the exit codes. A process that is stuck in the kernel is given up."""
        dying = {key: self._pids.pop(key) for key in keys if key in self._pids}
        for key, pid in dying.items():
            os.kill(pid, signal.SIGKILL)
            self._pipes.pop(key).close()
        codes, deadline = {}, time.monotonic() + _REAP_SECONDS
        for key, pid in dying.items():
            while (ended := os.waitpid(pid, os.WNOHANG))[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.005)
            codes[key] = os.waitstatus_to_exitcode(ended[1])
        return codes

    def close(self) -> None:
        """Stops all workers."""
        self.stop(*self._pids)


def _serve(pipe: Connection, handler: object, parent: int) -> NoReturn:
    try:
        end_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers it.
        os.dup2(2, 1)  # A vendor's library may print, and the report goes to stdout.
        while os.getppid() == parent:
            name, *arguments = pipe.recv()
            try:
                answer = getattr(handler, name)(*arguments)
            except Exception as error:
                answer = explain(error)
            pipe.send(answer)
    finally:
        os._exit(1)
