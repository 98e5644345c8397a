"""How a job's ranks find each other through its store, and learn who is on which node.

Only the first rank of each node fetches the roster, and it leaves the parsing to the monitor.
"""

import contextlib
import functools
import hmac
import os
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from torch_npu_watchdog.board.records import Node, pack_ranks
from torch_npu_watchdog.clock import RunningClock
from torch_npu_watchdog.rank import address, identity
from torch_npu_watchdog.rank.exchange import Answer, Exchange, Result
from torch_npu_watchdog.rank.roll_call import RollCall
from torch_npu_watchdog.rank.signed_store import Clone, SignedStore

_SLICE = 0.05
_LONGEST_ROSTER = 64 << 20


class NodeAssignment(msgspec.Struct):
    """What rank 0 tells each rank."""

    job: str
    node: int
    # For the node's first rank.
    ranks_of_node: list[int] = []
    roster: bytes = b""  # A `Roster` as JSON.


class RankInfo(msgspec.Struct, array_like=True):
    """What each rank tells rank 0."""

    machine: str
    node: str
    host: str
    pid: int
    port: int  # Free for the monitor of its node.
    address: str = ""  # If its parent is on another machine, as that of a machine's first rank is.


def run(
    store: SignedStore,
    ranks: list[int],
    rank: int,
    port: int,
    observe: Callable[[float, RollCall], None],
) -> NodeAssignment:
    """Gives this rank its node. Blocks until all have called it.

    `observe` is told again and again how long this rank has waited, and may raise.
    """
    info = RankInfo(identity.machine(), identity.node(), identity.host(), os.getpid(), port)
    clock, roll_call = RunningClock(), RollCall(store, rank, len(ranks))
    with contextlib.closing(begin(store, ranks, rank, info)) as exchange:
        while not (result := exchange.advance(clock.now(), _SLICE)):
            observe(clock.now(), roll_call)
    return assignment_of(result)


def store_of_job(
    store: Any, secret: bytes, name: str, ranks: list[int], clone: Clone | None
) -> SignedStore:
    """In it, what a group of another name or of other ranks has written counts as absent."""
    key = hmac.digest(secret, f"{name} {pack_ranks(ranks)}".encode(), "sha256")
    return SignedStore(store, key, clone)


def begin(store: SignedStore, ranks: list[int], rank: int, info: RankInfo) -> Exchange:
    """This rank's part, for a caller that does the waiting."""

    def make_card(is_remote: bool) -> bytes:
        own = address.for_monitor(address.store_host(store.wrapped)) if is_remote else ""
        return msgspec.msgpack.encode(msgspec.structs.replace(info, address=own))

    decide = functools.partial(_assign_nodes, ranks)
    return Exchange(store, rank, len(ranks), info.machine, make_card, decide)


def assignment_of(result: Result) -> NodeAssignment:
    """What the exchange has given a rank."""
    if not result.token.isalnum():  # It goes into paths, and a job may have no secret.
        raise ValueError(f"The store holds a job token that no rank made: {result.token!r}")
    node, salt, ranks = msgspec.msgpack.decode(result.answer, type=tuple[int, str, list[int]])
    if not result.common:
        return NodeAssignment(result.token, node)
    nodes = msgspec.Raw(zlib.decompressobj().decompress(result.common, _LONGEST_ROSTER))
    # The unchecked text first, so that a field which it may smuggle in loses to the real one.
    roster = {"nodes": nodes, "job": result.token, "salt": salt, "node": node}
    return NodeAssignment(result.token, node, ranks, msgspec.json.encode(roster))


def _assign_nodes(ranks: list[int], cards: list[bytes]) -> tuple[list[Answer], bytes]:
    infos = [msgspec.msgpack.decode(card, type=RankInfo) for card in cards]
    remote = next((info.address for info in infos if info.address), None)
    addresses = {infos[0].machine: address.for_monitor(remote) if remote else "127.0.0.1"}
    numbers: dict[str, int] = {}
    nodes: list[Node] = []
    for rank, info in zip(ranks, infos, strict=True):
        number = numbers.setdefault(info.node, len(nodes))
        if number == len(nodes):
            reached_at = addresses.setdefault(info.machine, info.address)
            nodes.append(Node(info.host, reached_at, info.port, [], []))
        nodes[number].ranks.append(rank)
        nodes[number].pids.append(info.pid)
    salt = os.urandom(16).hex()

    def answer_for(rank: int, info: RankInfo) -> Answer:
        node = nodes[number := numbers[info.node]]
        is_first = rank == node.ranks[0]
        told = (number, salt, node.ranks) if is_first else (number, "", [])
        return Answer(msgspec.msgpack.encode(told), reads_common=is_first)

    return list(map(answer_for, ranks, infos)), zlib.compress(msgspec.json.encode(nodes))
