"""Holds SIGTERM back until the state is on disk."""

import signal
import threading


class HeldSigterm:
    """Does nothing unless it is made on the main thread, where alone Python sets handlers."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_pending = False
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
        if self.is_pending:
            self.is_pending = False
            signal.raise_signal(signal.SIGTERM)

    def _hold(self) -> None:
        if self._is_held:
            signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.is_pending = True
