"""Work that may block for ever, as on a file system that hangs."""

import queue
import threading
from collections.abc import Callable

from torch_npu_watchdog import threads
from torch_npu_watchdog.text import say


class Worker:
    """A daemon thread that runs tasks in order. A failure is a warning, given once."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]]
        self._tasks = queue.SimpleQueue()
        self._latest: threading.Event | None = None
        self._has_warned = False

    def submit(self, task: Callable[[], object]) -> None:
        """Queues a task. The first starts the thread."""
        if self._latest is None:
            threads.start(self._purpose, self._run)
        self._latest = threading.Event()
        self._tasks.put((task, self._latest))

    def is_idle(self, timeout: float = 0) -> bool:
        """Whether all tasks are done, or are within `timeout` seconds."""
        return self._latest is None or self._latest.wait(timeout)

    def _run(self) -> None:
        while True:
            task, done = self._tasks.get()
            try:
                task()
            except Exception as error:
                if not self._has_warned:
                    say(f"warning: could not {self._purpose}. {error}")
                self._has_warned = True
            done.set()
