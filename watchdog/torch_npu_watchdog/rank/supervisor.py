"""Starts a node's monitor, and starts it again if it dies or stops."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from torch_npu_watchdog import files, threads
from torch_npu_watchdog.board import layout
from torch_npu_watchdog.metrics import listener
from torch_npu_watchdog.settings import Settings
from torch_npu_watchdog.text import say
from torch_npu_watchdog.tracebacks import SERVICE_THREAD

# Without `site`, which may import much, and without the script's folder, which may hide a module.
_PROGRAM = """\
import sys
del sys.path[: sys.path[0] == ""]
import json
sys.path += json.loads(sys.argv[2])
from torch_npu_watchdog.monitor.main import run_for_rank
run_for_rank(sys.argv[1], *sys.argv[3:])
"""
_START_SECONDS = 5
_STOPPED_SECONDS = 3
_MOST_STARTS = 10


class Supervisor:
    """Any of a node's ranks may start the monitor, and a lock leaves only one running.

    Threads: one for each start, which waits for that process. So a hung disk holds up no heartbeat.
    """

    def __init__(self, board: Path, settings: Settings, job_size: int) -> None:
        self._board, self._settings, self._environment = board, settings, dict(os.environ)
        self._file = files.open_own(board / "monitor", os.O_RDWR | os.O_CREAT)
        self._heartbeat_timeout = (
            _STOPPED_SECONDS + job_size / 2000
        )  # A large job takes long to diagnose.
        self._heartbeat, self._heard_at = -1, 0.0
        self._starts = 0

    @property
    def is_connected(self) -> bool:
        """Whether all of the job's monitors have been in touch."""
        return bool(self._read()[2])

    def claim(self) -> None:
        """Tells the other ranks that a monitor is on its way."""
        os.pwrite(self._file, layout.MONITOR_FILE.pack(0, time.monotonic_ns(), False), 0)

    def start(self) -> None:
        """Starts the monitor. The metrics port is open when it returns."""
        self._starts += 1
        metrics = listener.open_for_job(self._environment)
        try:
            process = self._spawn(metrics)
        except OSError as error:
            say(f"warning: could not start the monitor. {error}")
        else:
            threads.start(SERVICE_THREAD, process.wait)
        finally:
            if metrics:
                metrics.close()

    def tick(self, now: float) -> None:
        """Kills a monitor that has stopped, and replaces one that has gone."""
        heartbeat, claimed_at, _ = self._read()
        pid = layout.lock_holder(self._file)
        if heartbeat != self._heartbeat or pid is None:
            self._heartbeat, self._heard_at = heartbeat, now
        if pid is not None and pid > 0:
            if now - self._heard_at > self._heartbeat_timeout + _START_SECONDS * (heartbeat == 0):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # The kernel has named it, and no file.
            return
        is_starting = claimed_at and time.monotonic() - claimed_at / 1e9 < _START_SECONDS
        if (heartbeat or claimed_at) and not is_starting and self._starts < _MOST_STARTS:
            self.claim()
            with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                threads.start("restart the monitor", self._restart)

    def close(self) -> None:
        """Lets go of the monitor's file. The monitor goes on."""
        os.close(self._file)

    def _read(self) -> tuple[int, ...]:
        size = layout.MONITOR_FILE.size
        return layout.MONITOR_FILE.unpack(os.pread(self._file, size, 0).ljust(size, b"\0"))

    def _restart(self) -> None:
        self.start()
        if self._starts < _MOST_STARTS:
            say("warning: this node's monitor had gone, and has been started again.")
        else:
            say("warning: this node's monitor keeps going, and will not be started again.")

    def _spawn(self, metrics: socket.socket | None) -> subprocess.Popen[bytes]:
        packages = [str(Path(module).parents[1]) for module in (files.__file__, msgspec.__file__)]
        packages += [folder for folder in sys.path if str(folder).endswith("-packages")]
        descriptors = [metrics.fileno()] if metrics else []
        arguments = self._board, json.dumps(packages), json.dumps(self._settings), *descriptors
        return subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=self._environment,
            pass_fds=descriptors,
            start_new_session=True,  # Out of reach of signals to the rank's process group.
        )
