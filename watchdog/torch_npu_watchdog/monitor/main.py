"""The monitor's process. It ends when its node's ranks have gone.

Threads: the main one owns the board and the connections, and touches no other file. Files and the
log are written by workers, and scrapes are served by threads of their own.
"""

import contextlib
import fcntl
import gc
import json
import os
import selectors
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import NoReturn

from torch_npu_watchdog import files, threads
from torch_npu_watchdog.board import folders, layout
from torch_npu_watchdog.board.records import Incident, RankState, Roster
from torch_npu_watchdog.clock import RunningClock
from torch_npu_watchdog.monitor.incident_tracker import awaits_comparison
from torch_npu_watchdog.monitor.messages import Severity
from torch_npu_watchdog.monitor.node_ranks import NodeRanks
from torch_npu_watchdog.monitor.outputs import Outputs
from torch_npu_watchdog.monitor.protocol import Monitor
from torch_npu_watchdog.settings import Settings, text

# Once the ranks have gone: how long to wait for a verdict, and to hand on their last states.
_VERDICT_SECONDS = 3.5
_FINAL_REPORT_SECONDS = 1.5
_ENDING_PERIOD = 0.02
_UNREACHED_AFTER = 30


def run_for_rank(board: str, settings: str, metrics: str = "") -> NoReturn:
    """Runs the monitor with the arguments that a rank's supervisor gives it."""
    listener = socket.socket(fileno=int(metrics)) if metrics else None
    run(Path(board), Settings(*json.loads(settings)), listener)


def run(board: Path, settings: Settings, metrics: socket.socket | None = None) -> NoReturn:
    """Runs a board's monitor until its ranks have gone. Exits at once if the board has one."""
    try:
        own_file = files.open_own(board / "monitor", os.O_RDWR | os.O_CREAT)
        fcntl.lockf(own_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os._exit(0)
    os.chdir("/")
    roster = folders.read_record(Roster, board / "roster.json")
    if roster is None:
        raise SystemExit(f"{board} is no status board.")
    _MonitorProcess(board, own_file, roster, settings, metrics).run()
    shutil.rmtree(board, ignore_errors=True)
    os._exit(0)  # A worker may be stuck.


class _MonitorProcess:
    def __init__(
        self,
        board: Path,
        own_file: int,
        roster: Roster,
        settings: Settings,
        metrics: socket.socket | None,
    ) -> None:
        self._own_file, self._roster, self._metrics = own_file, roster, metrics
        self._selector = selectors.DefaultSelector()
        self._outputs = Outputs(roster, settings)
        self._node = NodeRanks(board, roster, settings, self._outputs)
        secret = os.fsencode(text("TORCH_NPU_JOB_SECRET"))
        self._monitor = monitor = Monitor(roster, settings, secret, self._selector, self._node)
        # What an earlier monitor of this board has announced.
        monitor.verdict = folders.read_record(Incident, board / "verdict.json")
        monitor.warning = folders.read_record(Incident, board / "warning.json")
        self._ranks_gone_at: float | None = None
        self._departing_at: float | None = None
        self._is_told_to_end = self._has_warned = False
        # A scheduler signals all of a job's processes, and the ranks' last states are yet to come.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._wake = files.open_own(board / "wake", os.O_RDWR)
        self._selector.register(self._wake, selectors.EVENT_READ, self._on_wake)
        if not (board / "job.json").exists():
            size, own = sum(len(node.ranks) for node in roster.nodes), roster.nodes[roster.node]
            folders.write_info(board, roster.job, settings.run_id, size, own.ranks)
        if len(roster.nodes) > 1:
            try:
                monitor.tree.listen()
            except OSError as error:
                self._outputs.say(f"warning: other nodes cannot reach this one's monitor. {error}")
        if metrics:
            threads.start("metrics", _serve_metrics, board, metrics)
        threads.start("remove stale boards", folders.running_boards, lambda _: None, board)

    def run(self) -> None:
        gc.freeze()
        clock, monitor = RunningClock(), self._monitor
        while True:
            now = clock.now()
            if now >= monitor.due_at:
                heartbeat = time.monotonic_ns(), 0, monitor.is_connected
                os.pwrite(self._own_file, layout.MONITOR_FILE.pack(*heartbeat), 0)
                monitor.tick(now)
                if self._serve_ranks(now):
                    return
            for key, events in self._selector.select(max(monitor.due_at - clock.now(), 0)):
                key.data(events)

    def _on_wake(self, _: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake, 1 << 16)
        self._monitor.due_at = 0

    def _on_sigterm(self, *_: object) -> None:
        self._is_told_to_end = True
        self._monitor.due_at = 0
        os.write(self._wake, b"!")

    def _serve_ranks(self, now: float) -> bool:
        """Returns whether the monitor's work is done."""
        monitor, node = self._monitor, self._node
        states = node.states
        node.serve({state.rank for state in states if self._may_go(state)})
        if not self._outputs.is_idle() and any(s.state == "exited" or s.ending for s in states):
            monitor.due_at = min(monitor.due_at, now + _ENDING_PERIOD)
        if now > _UNREACHED_AFTER and not (monitor.is_connected or self._has_warned):
            self._has_warned = True
            if monitor.tree.is_root:
                own = self._roster.nodes[self._roster.node]
                self._outputs.say(
                    f"warning: the monitor at {own.address}, port {own.port}, is not in touch with "
                    "all the others, so its verdicts may name no culprit. Nodes must reach each "
                    "other on any port."
                )
        if node.has_publishers:
            return False
        if self._metrics:  # The job's next attempt wants the port.
            with contextlib.suppress(OSError):
                self._metrics.shutdown(socket.SHUT_RDWR)
            self._metrics = None
        monitor.due_at = min(monitor.due_at, now + _ENDING_PERIOD)
        return node.have_all_exited and self._has_shut_down(now)

    def _may_go(self, state: RankState) -> bool:
        monitor = self._monitor
        if state.state == "running":  # It has been signalled.
            return not (monitor.is_urgent or monitor.severity & Severity.FAILED)
        return state.rank in monitor.compared or not awaits_comparison(state)

    def _has_shut_down(self, now: float) -> bool:
        monitor = self._monitor
        if self._ranks_gone_at is None:
            self._ranks_gone_at = now
        timeout = _VERDICT_SECONDS / (7 if self._is_told_to_end else 1)
        may_wait = now - self._ranks_gone_at < timeout
        awaits_verdict = not monitor.verdict and monitor.severity & (
            Severity.FAILED | Severity.LEAVING
        )
        if may_wait and (awaits_verdict or not monitor.is_connected or not self._outputs.is_idle()):
            return False
        if self._departing_at is None:
            self._departing_at = now
        return monitor.depart() or now - self._departing_at > _FINAL_REPORT_SECONDS


def _serve_metrics(board: Path, listener: socket.socket) -> None:
    """With its imports, so that nothing delays the first verdict."""
    from torch_npu_watchdog.metrics.collector import BoardCollector
    from torch_npu_watchdog.metrics.listener import warn
    from torch_npu_watchdog.metrics.server import Server

    Server(listener, BoardCollector(lambda: [board]), warn).serve_until_shut()
