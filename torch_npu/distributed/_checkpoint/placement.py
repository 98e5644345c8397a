"""Which worker holds whose copy, whether that fits, and which saves can still be put together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from torch_npu._C import _health
from torch_npu._errors import ErrCode, dist_error
from torch_npu.distributed._checkpoint.slots import Header, Version

# For each rank, the workers that hold its part.
Holders = list[list[int]]


def choose_partners(nodes: Sequence[str]) -> dict[int, int]:
    """The worker that holds each rank's copy, given each rank's node. Empty for one node."""
    by_node = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    groups = list(by_node.values())
    # Half the job away, since neighbours share a host or a rack, and fail together.
    distant = groups[len(groups) // 2 :] + groups[: len(groups) // 2]
    return {
        rank: others[place % len(others)]
        for ranks, others in zip(groups, distant, strict=True)
        for place, rank in enumerate(ranks)
        if others is not ranks
    }


def whole_versions(held: Sequence[Sequence[Header]]) -> dict[Version, Holders]:
    """The saves of which every rank's part is somewhere, given each worker's intact slots."""
    found: dict[Version, Holders] = defaultdict(lambda: [[] for _ in held])
    for worker, headers in enumerate(held):
        for header in headers:
            if header.world_size == len(held):
                found[header.version][header.rank].append(worker)
    return {version: holders for version, holders in sorted(found.items()) if all(holders)}


class Budget(NamedTuple):
    """One worker's memory, in bytes."""

    machine: str
    state: int
    reserved: int  # By its slots already.
    resident: int  # Without them.
    available: int  # On its machine.
    limit: int  # Of its control group.

    @classmethod
    def measure(cls, machine: str, state: int, reserved: int) -> "Budget":
        """That of this process."""
        own, available = psutil.Process().memory_info(), psutil.virtual_memory().available
        limit = _health.usable_memory()
        return cls(machine, state, reserved, own.rss - own.shared, available, limit)


def check_room(budgets: Sequence[Budget], partners: dict[int, int], has_folder: bool) -> None:
    """Raises MemoryError unless each machine can hold two steps of its ranks and their copies."""
    needed = [(2 + has_folder) * each.state for each in budgets]
    for rank, partner in partners.items():
        needed[partner] += 2 * budgets[rank].state
    by_machine = defaultdict(list)
    for rank, budget in enumerate(budgets):
        by_machine[budget.machine].append(rank)
    for ranks in by_machine.values():
        here = [budgets[rank] for rank in ranks]
        need = sum(needed[rank] for rank in ranks)
        room = min(
            min(each.available for each in here) + sum(each.reserved for each in here),
            min(each.limit for each in here) - sum(each.resident for each in here),
        )
        if need > room:
            raise MemoryError(
                f"MemoryCheckpoint needs {_in_mib(need)} on the machine of rank {ranks[0]}, which "
                f"has room for {_in_mib(room)}. It keeps two steps of the "
                f"{_in_mib(sum(each.state for each in here))} that the ranks there save"
                f"{', and of the copies from another node' * bool(partners)}"
                f"{', and one more while it writes to the folder' * has_folder}. Use more nodes, "
                "or CheckpointFolder alone." + dist_error(ErrCode.MEMORY)
            )


def _in_mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
