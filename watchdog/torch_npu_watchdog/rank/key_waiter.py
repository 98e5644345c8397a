"""Waits for keys without asking the store again and again, in slices that cost the store nothing.

A store's `wait` cannot be interrupted and holds up its connection's other users, and a TCPStore
logs each timeout and then searches all of its waiters. So a thread blocks on a clone of the store,
and is released early by giving the keys a value of None for a moment. What is left to polling: a
few ranks, for which a new connection would cost more; a store that cannot be cloned; and a key that
is there but of no use. key_waiter.h does the same.
"""

import contextlib
import queue
import threading
import time
from datetime import timedelta

from torch_npu_watchdog import threads
from torch_npu_watchdog.rank.address import root_store
from torch_npu_watchdog.rank.signed_store import SignedStore

# Deadlines are the caller's. This is about the most that poll(2) takes.
_LONGEST_STORE_WAIT = timedelta(days=20)
_SHORTEST_PAUSE = 0.0005
_RELEASE_PAUSE = 0.05
_RELEASE_ATTEMPTS = 20
_MOST_RANKS_THAT_POLL = 8


class KeyWaiter:
    """For one of `size` ranks that wait, and for one thread at a time, which must close it."""

    def __init__(self, store: SignedStore, size: int) -> None:
        # The more ranks poll, the more seldom each does.
        self._store, self._longest_pause = store, 0.02 + size / 20_000
        self._thread: threading.Thread | None = None
        self._requests = queue.SimpleQueue[list[str]]()
        self._replies = queue.SimpleQueue[bool]()  # Whether the thread goes on.
        self._pending: list[str] = []  # That it has not replied to.
        # A FileStore's wait polls too, and each clone that goes counts toward removing its file.
        is_file = type(root_store(store.wrapped)).__name__ == "FileStore"
        self._can_block = size > _MOST_RANKS_THAT_POLL and not is_file
        self._is_polling, self._is_closed = True, False
        self._expected_at = self._looked_at = 0.0
        self.has_seen_keys = False  # Whether the store has said that they are there.

    def expect(self, keys: list[str]) -> None:
        """Begins to wait for all of these, in place of the earlier ones."""
        self._expected_at = self._looked_at = time.monotonic()
        self._is_polling = not (self._is_thread_free(0) and self._can_block)
        self.has_seen_keys = False
        if not self._is_polling:
            self._pending = keys
            self._requests.put(keys)
            self._thread = self._thread or threads.start("npu-store-wait", self._serve)

    def wait(self, seconds: float) -> bool:
        """Blocks for at most so long. True if it is time to look for the keys."""
        if self._is_polling:
            # Overshoots by an eighth at most, and polls rarely once the wait is long.
            pause = max((self._looked_at - self._expected_at) / 8, _SHORTEST_PAUSE)
            left = self._looked_at + min(pause, self._longest_pause) - time.monotonic()
            if min(left, seconds) > 0:
                time.sleep(min(left, seconds))
            if left > seconds:
                return False
        elif self._is_thread_free(seconds):
            self.has_seen_keys = self._can_block
        else:
            return False
        self._is_polling, self._looked_at = True, time.monotonic()
        return True

    def close(self) -> None:
        """Ends the thread."""
        if self._thread is None or self._is_closed:
            return
        self._is_closed = True
        self._requests.put([])
        keys = [] if self._is_thread_free(0) else self._pending
        fillers = {key: self._store.sealed(key, None) for key in keys}
        with contextlib.suppress(Exception):  # A store that has failed ends the wait by itself.
            # More than once, since a sibling that gives up may remove the key too early for us.
            for attempt in range(_RELEASE_ATTEMPTS):
                for key, filler in fillers.items():
                    self._store.replace_raw(key, b"", filler)
                    if attempt:
                        self._store.wake_waiters(key)
                self._thread.join(_RELEASE_PAUSE)
                if not self._thread.is_alive():
                    break
            for key, filler in fillers.items():
                if self._store.has(key) and self._store.raw(key) in (filler, b""):
                    self._store.delete(key)
        self._thread.join(_RELEASE_PAUSE)

    def _is_thread_free(self, seconds: float) -> bool:
        if self._pending and (seconds or not self._replies.empty()):
            with contextlib.suppress(queue.Empty):
                self._can_block, self._pending = self._replies.get(timeout=seconds or None), []
        return not self._pending

    def _serve(self) -> None:
        with contextlib.suppress(Exception):  # If the store has failed, the next look says so.
            own = self._store.clone_wrapped()
            while (keys := self._requests.get()) and not self._is_closed:
                own.wait([self._store.full_key(key) for key in keys], _LONGEST_STORE_WAIT)
                self._replies.put(True)
        self._replies.put(False)
