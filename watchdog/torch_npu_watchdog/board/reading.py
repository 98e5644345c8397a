"""What a board shows to `status` and to the metrics. It takes no lock, so it holds up no rank."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from torch_npu_watchdog.board import folders, layout, rank_file
from torch_npu_watchdog.board.records import BoardInfo, Incident, Membership, Queue, RankState
from torch_npu_watchdog.files import opened

DOWN_AFTER_SECONDS = 5
_OVERDUE_SECONDS = 1  # Ten heartbeats. Nobody waits for a rank that has missed so many.


@dataclass
class RankSlot:
    """What one rank's files say."""

    rank: int
    alive: bool = False
    silent: float | None = None  # Seconds since its last sign of life, if it has given one.
    state: RankState | None = None

    @property
    def up(self) -> bool:
        """Whether the rank lives and has had a recent heartbeat."""
        return self.alive and self.silent is not None and self.silent < DOWN_AFTER_SECONDS

    @property
    def finished(self) -> bool:
        """Whether the rank has left its job in good order."""
        return not self.alive and self.state is not None and self.state.ending == "finished"

    def pending(self, group: Membership, queue: Queue) -> float | None:
        """For how long the rank has had an unfinished call in this queue, if it has one."""
        if not self.alive or group.state == "left" or queue.enqueued <= queue.completed:
            return None
        if queue.listens:  # A background thread may wait for commands for any time.
            return None
        since_written = self.silent or 0.0  # So that the time keeps growing for a frozen rank.
        if queue.kind == "collective":
            return max(queue.current.age, queue.waited) + since_written
        # A receive may be posted long before anybody wants its data.
        return queue.waited + since_written if queue.awaited else None


@dataclass
class Job:
    """A job's ranks on this machine."""

    info: BoardInfo
    slots: list[RankSlot]
    incident: Incident | None  # The fatal verdict, or else a warning that still holds.


def read_jobs(boards: list[Path], as_of: float) -> list[Job]:
    """Read boards, with all that their ranks had done at `as_of` on the monotonic clock.

    That takes up to one heartbeat, and a second at most. The boards of one job are joined.
    """
    jobs: dict[str, Job] = {}
    for board in boards:
        info = folders.read_record(BoardInfo, board / "job.json")
        if info is None:
            continue
        slots = {rank: RankSlot(rank) for rank in info.ranks}
        slots.update((slot.rank, slot) for slot in read_slots(board, as_of))
        job = jobs.setdefault(info.job, Job(info, [], None))
        slots.update((slot.rank, slot) for slot in job.slots)
        job.slots = [slots[rank] for rank in sorted(slots)]
        if not (job.incident and job.incident.fatal):
            job.incident = folders.current_incident(board) or job.incident
    return list(jobs.values())


def read_slots(board: Path, as_of: float = 0) -> list[RankSlot]:
    """Read every rank that has a file on the board, in order."""
    return [_read_slot(*each, as_of) for each in sorted(folders.rank_files(board).items())]


def _read_slot(rank: int, paths: list[Path], as_of: float) -> RankSlot:
    slot, states = RankSlot(rank), []
    for path in paths:
        with contextlib.suppress(OSError), opened(path) as file:
            _await_heartbeat(file, as_of)
            is_locked = layout.lock_holder(file) is not None
            slot.alive |= is_locked
            if header := layout.read_header(file):
                latest = max(header.heartbeat, header.seen_running) / 1e9
                silent = max(0.0, time.monotonic() - latest)
                slot.silent = silent if slot.silent is None else min(slot.silent, silent)
                if state := rank_file.read_state(file):
                    state.state, state.silent = "running" if is_locked else "exited", silent
                    states.append(state)
    slot.state = rank_file.merged(states) if states else None
    return slot


def _await_heartbeat(file: int, after: float) -> None:
    while (header := layout.read_header(file)) and layout.lock_holder(file) is not None:
        heartbeat = header.heartbeat / 1e9
        if heartbeat > after or time.monotonic() - heartbeat > _OVERDUE_SECONDS:
            return
        time.sleep(0.01)
