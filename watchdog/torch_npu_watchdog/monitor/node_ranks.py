"""This node's ranks, as their monitor sees them on the board and answers them there."""

import contextlib
import math
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from torch_npu_watchdog import files
from torch_npu_watchdog.board import folders, layout, rank_file
from torch_npu_watchdog.board.records import Call, Incident, KeptVerdict, RankState, Roster, Trace
from torch_npu_watchdog.dumps import incident_writer
from torch_npu_watchdog.monitor.messages import StateRequest
from torch_npu_watchdog.monitor.outputs import Outputs
from torch_npu_watchdog.monitor.stacks import Stacks
from torch_npu_watchdog.processes import exists, is_running, with_ancestors
from torch_npu_watchdog.settings import Settings

_OVERDUE_SECONDS = 0.6  # Three of a recorder's heartbeats.
_ARRIVAL_SECONDS = 60  # For a rank that has met the others to come to the board.
_OUTPUT_TIMEOUT = 2
_TRACE_LIFE = 2
_TIME_STAMP_SECONDS = 2  # The coarsest that a file system has.


@dataclass
class _Publisher:
    path: Path
    file: int
    is_recorder: bool
    heartbeat: int = 0
    beat_at: float = 0  # When the heartbeat last changed.
    alive_at: float = 0

    @property
    def trace(self) -> Path:
        return self.path.with_suffix(".trace")


@dataclass
class _Rank:
    rank: int
    pid: int
    publishers: dict[str, _Publisher] = field(default_factory=dict)
    state: RankState = field(default_factory=RankState)
    releasable_since: float | None = None
    wants_dump: bool = False
    dumped: object = None  # Which traces.
    trace_asked_at: float = -math.inf
    trace_before: object = None


class NodeRanks:
    """Reads the states of this node's ranks, and writes verdicts and requests for them."""

    def __init__(self, board: Path, roster: Roster, settings: Settings, outputs: Outputs) -> None:
        own = roster.nodes[roster.node]
        self.verdict = folders.read_record(KeptVerdict, board / "verdict.json")
        self._board, self._settings, self._outputs = board, settings, outputs
        self._ranks = [_Rank(*each) for each in zip(own.ranks, own.pids, strict=True)]
        self._processes = with_ancestors(own.pids)
        self._stacks = Stacks(board, max_age=1 + len(roster.nodes) / 256)
        self._now = self._verdict_at = 0.0
        self._listed_as_of: float | None = None  # The time stamp of the board's folder.

    def observe(self, now: float) -> list[RankState]:
        """Reads the board, and gives each rank's state."""
        self._now = now
        self._find_publishers()
        for rank in self._ranks:
            states = [
                state for each in rank.publishers.values() if (state := self._read(rank, each))
            ]
            if states:
                rank.state = rank_file.merged(states)
            elif not rank.state.groups:
                is_coming = now < _ARRIVAL_SECONDS and exists(rank.pid)
                is_here = is_coming or self._holder(rank) is not None
                rank.state = RankState(
                    state="unknown" if is_here else "exited", silent=now * (not is_here)
                )
            rank.state.rank = rank.rank
        return self.states

    @property
    def states(self) -> list[RankState]:
        """As they were last observed."""
        return [rank.state for rank in self._ranks]

    def describe(self, request: StateRequest) -> list[RankState]:
        """The states that were last observed, with what the root has asked for."""
        states = []
        for rank in self._ranks:
            # Its latest call may be what has just made another rank fail.
            if request.is_urgent and (recorder := rank.publishers.get("recorder")):
                rank_file.add_late_launches(recorder.file, rank.state)
            replace = msgspec.structs.replace
            groups = [
                replace(group, totals=[], timings=group.timings * request.with_timings)
                for group in rank.state.groups
            ]
            states.append(state := replace(rank.state, groups=groups))
            if rank.rank in request.stacks_wanted and state.state == "running":
                state.stack = self._stacks.latest(rank.rank, self._now)
            if rank.rank in request.histories_wanted:
                self._add_history(rank, state)
        return states

    def announce(self, incident: Incident) -> None:
        """Writes and prints an incident, and tells the ranks."""
        message = self._outputs.report(incident)
        if incident.fatal:
            self.verdict = incident_writer.as_kept(incident, message, self._processes)
            self._verdict_at = self._now
            self._outputs.keep(self.verdict)
        name, posted = ("verdict", self.verdict) if incident.fatal else ("warning", incident)
        self._hand_out_verdict()
        with contextlib.suppress(OSError):  # The board's file system may be full.
            files.write_whole(self._board / f"{name}.json", msgspec.json.encode(posted))
        for rank in self._ranks:
            self._wake(rank, layout.INCIDENT_POSTED)

    def serve(self, may_go: set[int]) -> None:
        """Does what the ranks wait for. Those in `may_go` have no verdict to wait for."""
        self._hand_out_verdict()
        requests = self._outputs.dump_requests()
        for rank in self._ranks:
            if rank.rank in requests:
                rank.wants_dump, rank.dumped = True, self._traces(rank)
                self._ask_for_trace(rank)
            if (self.verdict or rank.wants_dump) and (traces := self._traces(rank)) != rank.dumped:
                rank.wants_dump, rank.dumped = False, traces
                if traces:
                    self._outputs.dump(rank.rank, list(traces))
            error = self.verdict.message if self.verdict else ""
            self._outputs.keep_status(rank.state, error, self._now)
            self._release(rank, bool(self.verdict) or rank.rank in may_go)
            self._end_if_stuck(rank)

    @property
    def has_publishers(self) -> bool:
        """Whether some rank has yet to leave the job."""
        return any(rank.state.state != "exited" for rank in self._ranks)

    @property
    def have_all_exited(self) -> bool:
        """Whether all ranks have left, and none still waits for the monitor."""
        return not self.has_publishers and not any(map(self._holder, self._ranks))

    def _find_publishers(self) -> None:
        changed_at = os.stat(self._board).st_mtime
        if changed_at == self._listed_as_of:
            return
        # A change right after the listing could get the same time stamp.
        self._listed_as_of = changed_at if time.time() - changed_at > _TIME_STAMP_SECONDS else None
        names = set(os.listdir(self._board))
        for rank in self._ranks:
            for kind in layout.PUBLISHERS:
                if kind not in rank.publishers and (name := f"{kind}-{rank.rank}") in names:
                    path, now = self._board / name, self._now
                    file = files.open_own(path, os.O_RDWR)
                    rank.publishers[kind] = _Publisher(path, file, kind == "recorder", 0, now, now)

    def _read(self, rank: _Rank, publisher: _Publisher) -> RankState | None:
        file, is_recorder, now = publisher.file, publisher.is_recorder, self._now
        is_locked = layout.lock_holder(file) is not None  # First: its last text comes before.
        header, state = rank_file.read(file)
        if header is None or state is None:
            return None
        if header.heartbeat != publisher.heartbeat:
            age = min(max(time.monotonic() - header.heartbeat / 1e9, 0), _OVERDUE_SECONDS)
            publisher.heartbeat = header.heartbeat
            publisher.beat_at = publisher.alive_at = now - age
        is_overdue = is_locked and now - publisher.beat_at > _OVERDUE_SECONDS
        # A recorder's heartbeat needs the GIL, so only the kernel can tell whether it is frozen.
        if is_recorder and is_overdue and is_running(self._holder(rank) or 0):
            publisher.alive_at, state.stale, state.blocked = now, True, False
            layout.write_field(file, "seen_running", time.monotonic_ns())
        state.state, state.silent = "running" if is_locked else "exited", now - publisher.alive_at
        if is_recorder and (state.stale or state.silent > _OVERDUE_SECONDS or not is_locked):
            rank_file.add_late_launches(file, state)
        has_grown = is_recorder and os.lseek(file, 0, os.SEEK_END) > layout.RECORDER_FILE_BYTES
        if (header.signalled or has_grown) and state.ending != "exception":
            state.ending = "signal"
        return state

    def _holder(self, rank: _Rank) -> int | None:
        return folders.lock_holder(self._board / f"process-{rank.rank}")

    def _wake(self, rank: _Rank, reason: bytes) -> None:
        folders.notify(self._board / f"process-{rank.rank}.wake", reason)

    def _hand_out_verdict(self) -> None:
        if self.verdict is None:
            return
        text = (
            self.verdict.message.encode()[: layout.VERDICT_BYTES].decode(errors="ignore").encode()
        )
        for file in (each.file for rank in self._ranks for each in rank.publishers.values()):
            header = layout.read_header(file)
            if header and not header.verdict_length and layout.lock_holder(file) is not None:
                os.pwrite(file, text, layout.VERDICT_OFFSET)
                layout.write_field(file, "verdict_length", len(text))

    def _release(self, rank: _Rank, may_go: bool) -> None:
        if not may_go or (rank.state.state != "exited" and rank.state.ending != "signal"):
            return
        if rank.releasable_since is None:
            rank.releasable_since = self._now
        if self._outputs.is_idle() or self._now - rank.releasable_since > _OUTPUT_TIMEOUT:
            for each in rank.publishers.values():
                if (header := layout.read_header(each.file)) and not header.released:
                    layout.write_field(each.file, "released", 1)
                    self._wake(rank, layout.RELEASED)

    def _end_if_stuck(self, rank: _Rank) -> None:
        """A recorder's rank cannot end itself while it holds the GIL."""
        grace = self._settings.grace
        is_over = self.verdict and grace is not None and self._now - self._verdict_at > grace
        if is_over and rank.state.stale and (pid := self._holder(rank)):
            self._outputs.say(f"killing rank {rank.rank}, which cannot be told the verdict.")
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _traces(self, rank: _Rank) -> dict[Path, int]:
        """With a number that changes when the file does."""
        found = {}
        for each in rank.publishers.values():
            with contextlib.suppress(FileNotFoundError):
                found[each.trace] = each.trace.lstat().st_mtime_ns
        return found

    def _ask_for_trace(self, rank: _Rank) -> None:
        rank.trace_asked_at, rank.trace_before = self._now, self._traces(rank)
        for each in rank.publishers.values():
            if header := layout.read_header(each.file):
                layout.write_field(each.file, "traces_wanted", (header.traces_wanted + 1) % 2**32)
        self._wake(rank, layout.TRACE_WANTED)

    def _add_history(self, rank: _Rank, state: RankState) -> None:
        if state.state == "running" and self._now - rank.trace_asked_at > _TRACE_LIFE:
            self._ask_for_trace(rank)
        if state.state == "running" and self._traces(rank) == rank.trace_before:
            return
        for kind, each in rank.publishers.items():
            trace = folders.read_record(Trace, each.trace) or Trace()
            calls: dict[tuple[int, str, int, int], list[Call]] = {}
            for entry in trace.entries:
                calls.setdefault((entry.group, entry.kind, entry.peer, entry.tag), []).append(
                    entry.call
                )
            for group in state.groups:
                # A recorder's groups have ids that start with its name.
                if group.unchecked and group.id.startswith("recorder") == (kind == "recorder"):
                    group.queues = [
                        msgspec.structs.replace(
                            q, history=calls.get((group.number, q.kind, q.peer, q.tag), [])
                        )
                        for q in group.queues
                    ]
