"""Reports the ranks that do not come when a job begins. It has no board and no monitor yet."""

import math
import os
from pathlib import Path

import msgspec

from torch_npu_watchdog.board.records import (
    Incident,
    Membership,
    Queue,
    RankState,
    Snapshot,
    pack_ranks,
)
from torch_npu_watchdog.processes import with_ancestors
from torch_npu_watchdog.rank import identity
from torch_npu_watchdog.rank.roll_call import RollCall
from torch_npu_watchdog.settings import Settings, text
from torch_npu_watchdog.text import name_ranks, say

_SECRET_WARNING_AFTER = 2
_LOOK_PERIOD = 0.5
_MOST_PRESENT_RANKS_SHOWN = 64


class RendezvousError(RuntimeError):
    """The ranks have not met in time."""


class MissingRankReporter:
    def __init__(
        self, settings: Settings, name: str, ranks: list[int], rank: int, timeout: float
    ) -> None:
        self._settings, self._name, self._timeout = settings, name, timeout
        self._ranks, self._rank = ranks, rank
        self._next_look = min(settings.stall_limit, _SECRET_WARNING_AFTER)
        self._warning: Incident | None = None  # If this rank wrote it.

    def __call__(self, waited: float, roll_call: RollCall) -> None:
        has_expired = waited >= self._timeout
        if waited < self._next_look and not has_expired:
            return
        if has_expired or waited >= self._settings.stall_limit:
            missing, with_other_secret, token = roll_call.find_missing()
        else:
            missing, with_other_secret, token = [], roll_call.neighbours_with_other_secret(), ""
        self._next_look = max(waited + _LOOK_PERIOD + roll_call.period, self._settings.stall_limit)
        if with_other_secret:
            problem = (
                f"What the store holds from {self._named(with_other_secret)} is not signed with "
                f"rank {self._ranks[self._rank]}'s secret. Give every rank the same "
                "TORCH_NPU_JOB_SECRET."
            )
            if has_expired:
                raise self._timed_out(self._named(missing), problem)
            # A stranger can cause this, so it must not cut the wait short.
            say(f"warning: group '{self._name}' cannot form yet. {problem}")
            self._next_look = math.inf
        elif missing and token.isalnum():
            self._next_look = math.inf
            self._report(missing, token, waited, has_expired)
        elif has_expired:
            raise self._timed_out("a rank that stopped halfway", "Read the other ranks' output.")

    def note_all_present(self) -> None:
        """Resolves the warning, if this rank gave one."""
        if self._warning:
            self._write(msgspec.structs.replace(self._warning, resolved=True), replace=True)
            say(f"resolved: {self._warning.summary}")

    def _report(self, missing: list[int], token: str, waited: float, is_fatal: bool) -> None:
        from torch_npu_watchdog.board import folders
        from torch_npu_watchdog.diagnosis import diagnose
        from torch_npu_watchdog.dumps import incident_writer

        # If rank 0 starts the store, it is still waiting there for the same ranks as this one.
        if len(missing) > 1 and text("TORCHELASTIC_USE_AGENT_STORE") != "True":
            missing = [rank for rank in missing if rank]
        present = sorted(set(range(len(self._ranks))) - set(missing))[:_MOST_PRESENT_RANKS_SHOWN]
        members = pack_ranks(self._ranks[rank] for rank in sorted(present + missing))
        view = Membership(self._name, self._name, members=members, state="joining")
        view.failure, view.failed_for, view.queues = (
            "timeout" * is_fatal,
            waited,
            [Queue(waited=waited)],
        )
        states = [RankState(self._ranks[rank], groups=[view]) for rank in present]
        snapshot = Snapshot(states, self._settings.stall_limit)
        incident = incident_writer.make_incident(
            diagnose(snapshot), snapshot, self._settings, token, 1
        )
        # Every rank of the node comes to the same file, and the first of them prints a warning.
        is_first, path = self._write(incident, replace=is_fatal)
        message = incident_writer.message(incident, path)
        if is_fatal:
            kept = incident_writer.as_kept(incident, message, with_ancestors([os.getpid()]))
            try:
                folders.keep_verdict(kept, f"{token}-pid{os.getpid()}", self._settings.temporary)
            except OSError as error:
                say(f"warning: could not keep the verdict for the exporter. {error}")
            raise RendezvousError(message)
        if is_first:
            self._warning = incident
            say(message)

    def _write(self, incident: Incident, replace: bool) -> tuple[bool, Path | None]:
        from torch_npu_watchdog.dumps import incident_writer

        node = identity.node()[:8]
        try:
            path = incident_writer.write(incident, self._settings, incident.job, node, replace)
        except OSError as error:
            say(f"warning: could not write the incident file. {error}")
            return True, None
        return path is not None, path

    def _named(self, ranks: list[int]) -> str:
        return name_ranks([self._ranks[rank] for rank in ranks])

    def _timed_out(self, who: str, advice: str) -> RendezvousError:
        return RendezvousError(
            f"Creating group '{self._name}' timed out after {self._timeout:g} s, waiting for "
            f"{who}. {advice}"
        )
