"""All ranks' slots as one store, in which each rank's part lies on two nodes."""

import os
import time
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private.checkpoint import _DistWrapper
from torch_npu.distributed._checkpoint import placement
from torch_npu.distributed._checkpoint.copies import Copies, Receiver
from torch_npu.distributed._checkpoint.folder import timeout_of
from torch_npu.distributed._checkpoint.slots import Header, Slot, Slots, Version
from torch_npu.distributed._checkpoint.snapshot import Snapshot
from torch_npu_watchdog.rank import address, identity

_T = TypeVar("_T")
_SLICE_SECONDS = 0.2


class Survey(NamedTuple):
    """What the job has in memory."""

    whole: dict[Version, placement.Holders]  # Oldest first, without the doubted one.
    doubted: Version | None
    newest: Version | None  # Whole or not.


class Replicas:
    """Every rank must make the same calls, apart from `own`, `doubt` and `close`."""

    def __init__(self, slots: Slots, keeper: str) -> None:
        self._slots, self._group = slots, dist.group.WORLD
        self._ranks = _DistWrapper(self._group, self._group is not None, coordinator_rank=0)
        self._rank, self._machine = self._ranks.get_rank(), identity.machine()
        self._copies: Copies | None = None
        self._receivers: list[Receiver] = []
        self._fitting: list[int] = []  # The sizes of the ranks' states that are known to fit.
        self.current: Version | None = None  # The last that was saved or loaded.
        # Two launchers on one machine are two nodes, as each takes its memory with it.
        mine = identity.node() + keeper, self._machine, time.time_ns()
        nodes, machines, times = zip(*self.exchange(mine), strict=True)
        self._origin, self._partners = times[0], placement.choose_partners(nodes)
        if len(nodes) > 1:  # The ranks of one node may have changed places too.
            store = dist.distributed_c10d._get_default_store()
            is_local = len(set(machines)) == 1
            host = "127.0.0.1" if is_local else address.for_monitor(address.store_host(store))
            self._copies = Copies(slots, host)
            try:
                self._receivers = self.exchange(self._copies.receiver)
            except BaseException:
                self._copies.close()
                raise

    def exchange(self, mine: _T) -> list[_T]:
        """Gives each rank's value, once all the copies under way have arrived.

        It waits in collectives, where the watchdog sees a peer that has died or frozen.
        """
        timeout = default_pg_timeout if self._group is None else timeout_of(self._group)
        deadline = time.monotonic() + timeout.total_seconds()
        while True:
            waiting, problem = [], ""
            try:
                waiting = self._copies.unfinished(_SLICE_SECONDS) if self._copies else []
            except OSError as error:
                problem = str(error)
            if waiting and time.monotonic() > deadline:
                problem = f"{waiting[0].host}, port {waiting[0].port}: no answer in {timeout}"
            answers: list[Any] = self._ranks.all_gather_object((bool(waiting), problem, mine))
            for rank, (_, problem, _) in enumerate(answers):
                if problem:
                    raise dist.DistNetworkError(
                        f"Rank {rank} could not copy a checkpoint to {problem}. Nodes must reach "
                        "each other on any port." + dist_error(ErrCode.UNAVAIL)
                    )
            if not any(is_waiting for is_waiting, _, _ in answers):
                return [value for _, _, value in answers]

    def save(self, snapshot: Snapshot, step: int, sizes: list[int], due: int | None) -> None:
        """Follows an `exchange`, which has made the last save safe and told each rank's size.

        `due` is as in a header, or None if there is no folder.
        """
        if not self._fitting or any(map(int.__gt__, sizes, self._fitting)):
            reserved = sum(slot.capacity for slot in self._slots.all)
            budget = placement.Budget.measure(self._machine, snapshot.size, reserved)
            placement.check_room(self.exchange(budget), self._partners, due is not None)
            self._fitting = [size + os.sysconf("SC_PAGESIZE") for size in sizes]
        header = Header(step, self._origin, self._rank, len(sizes), snapshot.size)
        header = header._replace(due=-1 if due is None else due)
        slot = self._slots.claim(header, self.current)
        snapshot.write(slot, header)
        if self._partners:
            self._send(slot, self._partners[self._rank])
        self.current = header.version

    def survey(self) -> Survey:
        """Checks every slot against its checksum."""
        self.exchange(None)
        held = self.exchange([slot.header for slot in self._slots.all if slot.is_intact()])
        headers = [header for each in held for header in each]
        newest = max((each.version for each in headers), default=None)
        # A rank that was a step behind has marked the one before, which nothing speaks against.
        is_doubted = any(each.is_doubted and each.version == newest for each in headers)
        doubted, whole = newest if is_doubted else None, placement.whole_versions(held)
        return Survey({key: whole[key] for key in whole if key != doubted}, doubted, newest)

    def fetch(self, version: Version, holders: placement.Holders) -> Slot:
        """Gives each rank its part, and each partner its copy, where they lack it."""
        self.current = version
        for rank, workers in enumerate(holders):
            lacking = {rank, self._partners.get(rank, rank)}.difference(workers)
            for worker in lacking if workers[0] == self._rank else ():
                self._send(self._find(version, rank), worker)
        self.exchange(None)
        return self._find(version, self._rank)

    def own(self) -> Slot:
        """This rank's part of the last save or load."""
        assert self.current is not None
        return self._find(self.current, self._rank)

    def doubt(self) -> None:
        """Marks this rank's last save, so that no rank resumes from it."""
        if slot := self.current and self._slots.find(self.current, self._rank):
            slot.header = slot.header._replace(is_doubted=True)

    def close(self) -> None:
        """Gives up the copies that are under way."""
        if self._copies:
            self._copies.close()

    def _send(self, slot: Slot, worker: int) -> None:
        assert self._copies is not None
        self._copies.send(slot, self._receivers[worker], kept=self.current)

    def _find(self, version: Version, rank: int) -> Slot:
        if slot := self._slots.find(version, rank):
            return slot
        raise dist.DistNetworkError(
            f"Rank {rank}'s state of step {version.step} was damaged on its way to rank "
            f"{self._rank}." + dist_error(ErrCode.VALUE)
        )
