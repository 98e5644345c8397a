"""Leaves a sign when SIGTERM ends the process, so that a launcher's victim is no culprit."""

import faulthandler
import os
import signal


class SigtermMarker:
    """faulthandler needs no GIL. It writes to `file`, and the signal then takes its course.

    A script that handles SIGTERM itself is left alone.
    """

    def __init__(self, file: int) -> None:
        # The first process of a container ignores a SIGTERM that it does not handle.
        self._is_set = _is_default() and os.getpid() != 1
        if self._is_set:
            faulthandler.unregister(signal.SIGTERM)  # It may think that it is still in place.
            faulthandler.register(signal.SIGTERM, file, all_threads=True, chain=True)

    def close(self) -> None:
        """Stops leaving the sign."""
        if self._is_set and _is_default():  # Or it would remove the script's handler.
            faulthandler.unregister(signal.SIGTERM)
        self._is_set = False


def _is_default() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
