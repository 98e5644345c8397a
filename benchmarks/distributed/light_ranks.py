"""Ranks that do only what making a group asks of the store, so that one thread can play thousands.

Each is a generator around the product's own steps, and yields where a real rank would block.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

from torch_npu._C import _distributed_c10d as _c10d
from torch_npu_watchdog.rank import rendezvous
from torch_npu_watchdog.rank.rendezvous import NodeAssignment, RankInfo
from torch_npu_watchdog.rank.signed_store import SignedStore

RANKS_PER_NODE = 8

_T = TypeVar("_T")
LightRank = Generator[None, None, _T]
Clock = Callable[[], float]


def join_watchdog(
    store: SignedStore, ranks: list[int], rank: int, clock: Clock = time.monotonic
) -> LightRank[NodeAssignment]:
    """The first step of `init_process_group`. The nodes are made up, and share one machine."""
    node, begun = rank // RANKS_PER_NODE, clock()
    info = RankInfo("0" * 16, f"{node:016x}", f"node-{node:05}", 7919 * rank % 2**22, 32768 + node)
    with contextlib.closing(rendezvous.begin(store, ranks, rank, info)) as exchange:
        while not (result := exchange.advance(clock() - begun, 0)):
            yield
    return rendezvous.assignment_of(result)


def meet(store: Any, rank: int, size: int, clock: Clock = time.monotonic) -> LightRank[str]:
    """The second step, and the only one of `new_group`, on the cann driver. Gives the token."""
    exchange, begun = _c10d._TreeExchange(store, rank, size), clock()
    while not exchange.advance(clock() - begun, 0.0):
        yield
    return exchange.token


def take_turns(waiting: dict[int, LightRank[_T]]) -> dict[int, _T]:
    """Lets each go as far as it can. Takes out those that end, and gives their results."""
    results = {}
    for rank, steps in list(waiting.items()):
        try:
            next(steps)
        except StopIteration as end:
            results[rank] = end.value
            del waiting[rank]
    return results


def play(ranks: Mapping[int, LightRank[_T]], seconds: float = 120) -> dict[int, _T]:
    """The results of all, by rank."""
    waiting, deadline = dict(ranks), time.monotonic() + seconds
    results = take_turns(waiting)
    while waiting:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(waiting)} ranks still wait after {seconds} s")
        time.sleep(0.001 + 4e-5 * len(waiting))  # Or the turns of idle ranks would fill a core.
        results |= take_turns(waiting)
    return results
