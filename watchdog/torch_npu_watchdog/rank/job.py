"""This process's part in a watched job: its board, its monitor, and what publishes there."""

import contextlib
import fcntl
import os
import select
import socket
import threading
import time
from pathlib import Path
from typing import Any, Protocol

from torch_npu_watchdog import files, settings, threads, tracebacks
from torch_npu_watchdog.board import folders, layout, rank_file
from torch_npu_watchdog.board.records import Incident, KeptVerdict, Trace, as_dict
from torch_npu_watchdog.clock import RunningClock
from torch_npu_watchdog.rank import callbacks, ending, rendezvous, stacks
from torch_npu_watchdog.rank.missing_ranks import MissingRankReporter
from torch_npu_watchdog.rank.rendezvous import NodeAssignment
from torch_npu_watchdog.rank.signed_store import Clone
from torch_npu_watchdog.rank.supervisor import Supervisor
from torch_npu_watchdog.text import encodable, say

_PERIOD = 0.2  # A calm monitor looks no more often, and each turn takes the GIL from the script.
_RELEASE_SECONDS = 10

_jobs: list["Job"] = []  # Oldest first. A job stays until `finish` has been called.


class Publisher(Protocol):
    """What writes a rank file: our hccl's WatchDog, or the recorder."""

    def publish(self) -> None:
        """Brings its file up to date."""

    def trace(self) -> Trace:
        """Its flight recorder."""

    def tick(self, now: float) -> None:
        """Does its periodic work, on the job's thread."""

    def leave(self, error: BaseException | None) -> None:
        """Publishes its last state, unless it has. `error` is what the script is ending with."""


def create(
    store: Any,
    secret: bytes,
    name: str,
    ranks: list[int],
    rank: int,
    timeout: float,
    clone: Clone | None = None,
) -> "Job | None":
    """Joins a new job.

    Blocks until all of `ranks` have called it. None if this rank has to do without.
    """
    settings.check_switch()
    chosen = settings.read()
    for job in [job for job in _jobs if job.has_ended]:
        job.finish()
    ending.forget_unheard_verdict()
    # Bound and not listening, so that only a monitor can take the port.
    reservation = socket.socket()
    try:
        reservation.bind(("", 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reporter = MissingRankReporter(chosen, name, ranks, rank, timeout)
        signed = rendezvous.store_of_job(store, secret, name, ranks, clone)
        assignment = rendezvous.run(signed, ranks, rank, reservation.getsockname()[1], reporter)
        reporter.note_all_present()
        try:
            kept = reservation.dup() if 0 < len(assignment.ranks_of_node) < len(ranks) else None
            _jobs.append(Job(chosen, assignment, ranks, ranks[rank], kept))
        except OSError as error:
            say(f"warning: rank {ranks[rank]} runs without it. {error}")
            return None
    finally:
        reservation.close()
    ending.call_at_exit(end_process)
    return _jobs[-1]


def open_jobs() -> list["Job"]:
    """This process's jobs that have not ended, oldest first."""
    return [job for job in _jobs if not job.has_ended]


def current() -> "Job":
    """The newest open job. Raises RuntimeError if there is none."""
    if jobs := open_jobs():
        return jobs[-1]
    raise RuntimeError(
        "No watchdog is running. It starts with the first hccl group of torch_npu, unless "
        "TORCH_NPU_WATCHDOG=0, and with any default group if TORCH_NPU_WATCHDOG=all."
    )


def finish_jobs(error: BaseException | None, only_ended: bool) -> str | None:
    """Leaves this process's jobs.

    Returns a verdict that the script has not been told, if its results may be wrong.
    """
    unheard = None
    for job in [job for job in reversed(_jobs) if job.has_ended or not only_ended]:
        for publisher in list(job.publishers.values()):
            publisher.leave(error)
        unheard = job.finish() or unheard
    return unheard


def end_process(error: BaseException | None) -> None:
    """Leaves all jobs, as the process ends with `error` or None."""
    finish_jobs(error, only_ended=False)
    callbacks.let_finish()


class Job:
    """Threads: one, which ticks the publishers, answers the monitor and keeps that running."""

    def __init__(
        self,
        chosen: settings.Settings,
        assignment: NodeAssignment,
        ranks: list[int],
        rank: int,
        reservation: socket.socket | None,
    ) -> None:
        self.settings, self.token, self.ranks, self.rank = chosen, assignment.job, ranks, rank
        self.publishers: dict[str, Publisher] = {}
        self.ends_with_hccl = False  # Whether an hccl group of ours is its default group.
        self.board = folders.create_board(assignment.job, assignment.node, chosen.temporary)
        self._reservation = reservation
        self._files: dict[str, int] = {}  # Its publishers'.
        self._process = files.open_own(self._path(""), os.O_RDWR | os.O_CREAT | os.O_APPEND)
        fcntl.lockf(self._process, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._wake = files.open_pipe(self._path(".wake"))
        self._dump_pipe = self._open_dump_pipe()
        self._supervisor = Supervisor(self.board, chosen, len(ranks))
        if assignment.roster:
            self._supervisor.claim()
            files.write_whole(self.board / "roster.json", assignment.roster)
            folders.write_info(
                self.board, self.token, chosen.run_id, len(ranks), assignment.ranks_of_node
            )
            self._supervisor.start()
        self._announced: tuple[int, bool] = 0, False
        self._verdict: KeptVerdict | None = None
        self._is_finishing = self._knows_verdict = self._has_finished = False
        self._may_have_wrong_results = (
            False  # Whether a mismatch may have given this rank wrong results.
        )
        self._is_over = threading.Event()
        self._lock = threading.Lock()  # Guards the descriptors against their closing.
        threads.start(tracebacks.SERVICE_THREAD, self._run)

    @property
    def has_ended(self) -> bool:
        """Whether the job is being finished, or its default hccl group has gone."""
        if self._is_finishing:
            return True
        with self._lock:
            hccl = self._rank_files().get("hccl") if self.ends_with_hccl else None
            has_left = hccl is not None and layout.read_header(hccl) is not None
            return self._is_finishing or (has_left and layout.lock_holder(hccl or 0) is None)

    @property
    def is_connected(self) -> bool:
        """Whether all of the job's monitors have been in touch."""
        return self._supervisor.is_connected

    def wake_monitor(self) -> None:
        """Has the monitor look at the board at once."""
        folders.notify(self.board / "wake", b"!")

    def finish(self) -> str | None:
        """Waits for the monitor's answer. A verdict that has not been raised makes the process
        end badly, and is returned if this rank's results may be wrong."""
        with self._lock:
            self._is_finishing = True
            if not self._has_finished:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wake, layout.RELEASED)
        self._is_over.wait(_RELEASE_SECONDS + len(self.ranks) / 1000 + 5)
        with contextlib.suppress(ValueError):
            _jobs.remove(self)
        if self._knows_verdict or self._verdict is None:
            return None
        ending.note_unheard_verdict(self._verdict.summary)
        return self._verdict.message if self._may_have_wrong_results else None

    def status(self) -> dict[str, Any]:
        """What `torch_npu_watchdog.status` returns."""
        from torch_npu_watchdog.board.reading import read_slots

        self.publish()
        incident = folders.current_incident(self.board)
        return {
            "run_id": encodable(self.settings.run_id or self.token),
            "job": self.token,
            "ranks": [as_dict(slot.state) for slot in read_slots(self.board) if slot.state],
            "incident": incident and as_dict(incident.without_evidence()),
        }

    def dump(self, path: Path | None) -> Path:
        """Writes this rank's flight recorder to `path` or the default place, and returns that."""
        from torch_npu_watchdog.dumps import recorder_writer

        path = path or recorder_writer.default_path(self.settings, self.token, self.rank)
        traces = [publisher.trace() for publisher in list(self.publishers.values())]
        recorder_writer.write(path, traces)
        return path

    def publish(self) -> None:
        """Brings this rank's files up to date."""
        for publisher in list(self.publishers.values()):
            publisher.publish()

    def signatures(self) -> dict[str, dict[int, int]]:
        """The signatures of this rank's calls on transports that do not compare them."""
        from torch_npu_watchdog.diagnosis.signatures import signatures_of

        self.publish()
        with self._lock:
            states = list(filter(None, map(rank_file.read_state, self._rank_files().values())))
        return signatures_of(rank_file.merged(states)) if states else {}

    def await_verdict(self, seconds: float) -> str | None:
        """Waits so long for a fatal verdict. Returns its message, which the caller must raise."""
        self.wake_monitor()
        deadline = time.monotonic() + seconds
        while self._verdict is None and time.monotonic() < deadline:
            time.sleep(0.01)
        self._knows_verdict |= self._verdict is not None
        return self._verdict.message if self._verdict else None

    def _path(self, suffix: str) -> Path:
        return self.board / f"process-{self.rank}{suffix}"

    def _open_dump_pipe(self) -> int | None:
        try:
            return files.open_pipe(self._dump_pipe_path()) if self.settings.pipe_prefix else None
        except OSError as error:
            say(f"warning: rank {self.rank} could not open the dump pipe. {error}")
            return None

    def _dump_pipe_path(self) -> Path:
        return Path(f"{self.settings.pipe_prefix}{self.rank}.pipe")

    def _rank_files(self) -> dict[str, int]:
        """Needs the lock."""
        for kind in self.publishers.keys() - self._files.keys() if not self._has_finished else ():
            with contextlib.suppress(FileNotFoundError):
                self._files[kind] = files.open_own(self.board / f"{kind}-{self.rank}")
        return self._files

    def _run(self) -> None:
        clock, poller = RunningClock(), select.poll()
        poller.register(self._wake, select.POLLIN)
        dumper = None
        try:
            dumper = stacks.DumpWithoutGil(self._path(".dump"), self._process)
            supervise_at = 0.0
            while True:
                if poller.poll(1000 * _PERIOD):
                    self._answer_monitor()
                now = clock.now()
                for publisher in list(self.publishers.values()):
                    publisher.tick(now)
                if self._is_finishing or (now >= supervise_at and self.has_ended):
                    break
                if now >= supervise_at:
                    supervise_at = now + 0.75 * _PERIOD
                    self._supervisor.tick(now)
            self._is_finishing = True
            if recorder := self.publishers.get("recorder"):
                recorder.leave(None)
            self._await_release(clock, poller)
        except Exception as error:
            say(f"warning: rank {self.rank} is no longer watched. {error!r}")
            self._is_finishing = True
        finally:
            if dumper:
                dumper.close()
            self._close()

    def _answer_monitor(self) -> None:
        """A slow answer is taken for a held GIL, so nothing here may block."""
        reasons = os.read(self._wake, 1 << 12)
        if layout.STACKS_WANTED in reasons:
            with contextlib.suppress(OSError):
                files.write_whole(self.board / f"stacks-{self.rank}", stacks.as_text())
        if layout.INCIDENT_POSTED in reasons:
            self._read_incidents()

    def _read_incidents(self) -> None:
        self._verdict = self._verdict or folders.read_record(
            KeptVerdict, self.board / "verdict.json"
        )
        warning = folders.read_record(Incident, self.board / "warning.json")
        for incident in filter(None, (warning, self._verdict)):
            if not incident.resolved and (incident.number, incident.fatal) > self._announced:
                self._announced = incident.number, incident.fatal
                plain = as_dict(incident.without_evidence())
                callbacks.deliver({name: plain[name] for name in Incident.__struct_fields__})

    def _await_release(self, clock: RunningClock, poller: Any) -> None:
        """Until the monitor has compared this rank's calls with its peers', and written files."""
        with self._lock:
            own = list(self._rank_files().values())
        states = list(filter(None, map(rank_file.read_state, own)))
        state = rank_file.merged(states) if states else None
        headers = list(filter(None, map(layout.read_header, own)))
        must_compare = state is not None and state.may_end_well
        has_files = self.settings.status_folder or any(each.verdict_length for each in headers)
        deadline = clock.now() + _RELEASE_SECONDS + len(self.ranks) / 1000
        while (must_compare or has_files) and not all(header.released for header in headers):
            if clock.now() > deadline:
                say(f"warning: rank {self.rank} leaves without an answer from its monitor.")
                break
            if poller.poll(1000 * _PERIOD):
                self._answer_monitor()
            self._supervisor.tick(clock.now())
            headers = list(filter(None, map(layout.read_header, own)))
        self._read_incidents()
        # A verdict that came after the rank had left concerns it only if it spoils its results.
        is_mismatch = self._verdict is not None and self._verdict.kind == "mismatch"
        self._may_have_wrong_results = must_compare and is_mismatch
        is_affected = self._may_have_wrong_results or any(
            header.verdict_length for header in headers
        )
        # In a recovery the script has heard of the fault in its own way.
        has_heard = any(header.has_raised for header in headers) or (state and state.paused)
        self._knows_verdict |= bool(has_heard or not is_affected)

    def _close(self) -> None:
        with self._lock:
            self._has_finished = True
            for file in (*self._files.values(), self._wake, self._process):
                os.close(file)
            self._files = {}
        self._supervisor.close()
        self.wake_monitor()
        if self._reservation:
            self._reservation.close()
        if self._dump_pipe is not None:
            os.close(self._dump_pipe)
            with contextlib.suppress(OSError):
                self._dump_pipe_path().unlink()
        self._is_over.set()


os.register_at_fork(after_in_child=_jobs.clear)
