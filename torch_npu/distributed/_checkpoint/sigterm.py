"""Holds SIGTERM back until the state is on disk."""

import contextlib
import os
import signal
import threading
from typing import Any


class HeldSigterm:
    """Does nothing unless it is made on the main thread, where alone Python sets handlers."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_pending = False
        self._on_child: Any = None
        self._previous = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        self._is_held = is_wanted and is_main and self._previous != signal.SIG_IGN
        self._hold()

    def deliver(self) -> None:
        """Lets a pending signal act as it would have: end the process, or call its handler."""
        if self.is_pending:
            self.close()
            self._hold()

    def close(self) -> None:
        """Puts the earlier handler back, unless the script has set another, and delivers."""
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
        if signal.getsignal(signal.SIGCHLD) == self._note_child:
            signal.signal(signal.SIGCHLD, self._on_child)
        if self.is_pending:
            self.is_pending = False
            signal.raise_signal(signal.SIGTERM)

    def _hold(self) -> None:
        if self._is_held:
            signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.is_pending = True
        if callable(handler := signal.getsignal(signal.SIGCHLD)) and handler != self._note_child:
            self._on_child = signal.signal(signal.SIGCHLD, self._note_child)

    def _note_child(self, number: int, frame: object) -> None:
        # A DataLoader's workers may have got the signal too. Its error must not end this step.
        with contextlib.suppress(RuntimeError):
            self._on_child(number, frame)


def _release_in_child() -> None:
    """A child saves nothing, so it would hold the signal for ever."""
    while isinstance(held := getattr(signal.getsignal(signal.SIGTERM), "__self__", 0), HeldSigterm):
        held.is_pending = False
        held.close()


os.register_at_fork(after_in_child=_release_in_child)
