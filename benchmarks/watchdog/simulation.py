"""Many nodes' monitors in one process, with the real protocol over TCP and made-up ranks."""

import heapq
import selectors
import socket
import time
from collections.abc import Callable, Iterable

from torch_npu_watchdog.board.records import (
    Call,
    Incident,
    Membership,
    Node,
    Queue,
    RankState,
    Roster,
)
from torch_npu_watchdog.monitor.messages import StateRequest
from torch_npu_watchdog.monitor.protocol import Monitor
from torch_npu_watchdog.settings import Settings

RANKS_PER_NODE = 8
CALLS = 1000


def make_nodes(count: int) -> tuple[list[Node], list[socket.socket]]:
    """With the sockets that reserve their ports."""
    reserved, nodes = [socket.socket() for _ in range(count)], []
    for number, each in enumerate(reserved):
        each.bind(("127.0.0.1", 0))
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        ranks = list(range(RANKS_PER_NODE * number, RANKS_PER_NODE * (number + 1)))
        nodes.append(Node(f"node{number}", "127.0.0.1", each.getsockname()[1], ranks, ranks))
    return nodes, reserved


def rank_state(rank: int, size: int, fault: str = "", culprit: int = -1) -> RankState:
    """A rank with a tensor-parallel group on its node, and a data-parallel one across all nodes.

    After a fault, the culprit's node waits in the first, and all others in the second.
    """

    def group(name: str, members: list[int], waits: bool, signature: int = 1) -> Membership:
        calls = [
            Call(
                "all_reduce", CALLS + index, 1 << 20, "bfloat16", "SUM", site="train.py:12 in step"
            )
            for index in range(1 + waits)
        ]
        queue = Queue(enqueued=CALLS + waits, started=CALLS + waits, completed=CALLS, calls=calls)
        queue.awaited, queue.waited, queue.timeout = waits, 40.0 * waits, 1800
        queue.marks = [(count, count) for count in (512, 768, 896, 960, 992)] + [(CALLS, signature)]
        return Membership(name, name, 0, members, unchecked=True, queues=[queue])

    node, place = divmod(rank, RANKS_PER_NODE)
    is_culprit, is_near = rank == culprit, node == culprit // RANKS_PER_NODE
    is_stuck = fault in ("dead", "stalled")
    replicas = [place, RANKS_PER_NODE, size // RANKS_PER_NODE]
    groups = [
        group("0", [0, 1, size], False),
        group(
            f"tensor{node}",
            [rank - place, 1, RANKS_PER_NODE],
            is_stuck and is_near and not is_culprit,
        ),
        group(
            f"data{place}",
            replicas,
            is_stuck and not is_near,
            1 + (is_culprit and fault == "mismatch"),
        ),
    ]
    state = RankState(rank, blocked=is_stuck and not is_culprit, groups=groups)
    if is_culprit and fault == "dead":
        state.state, state.silent = "exited", 40
    return state


class SimulatedNode:
    def __init__(
        self, number: int, nodes: list[Node], selector: selectors.BaseSelector, secret: bytes
    ) -> None:
        self.number, self._size = number, RANKS_PER_NODE * len(nodes)
        self._ranks = nodes[number].ranks
        self.incidents: list[tuple[Incident, float]] = []  # With `time.monotonic()` when told.
        roster = Roster("simulated", "salt", number, nodes)
        self.monitor = Monitor(roster, Settings(heartbeat_limit=2), secret, selector, self)
        self.monitor.tree.listen()
        self.states = self.states_after("", -1)
        self.waits_since = 0.0  # If set, waits grow from then on.

    def states_after(self, fault: str, culprit: int) -> list[RankState]:
        return [rank_state(rank, self._size, fault, culprit) for rank in self._ranks]

    def observe(self, now: float) -> list[RankState]:
        return self.states

    def describe(self, request: StateRequest) -> list[RankState]:
        for state in self.states:
            for queue in (group.queues[0] for group in state.groups if self.waits_since):
                queue.waited = (time.monotonic() - self.waits_since) * queue.awaited
            state.stack = "Thread MainThread" * (state.rank in request.stacks_wanted)
            for group in state.groups if state.rank in request.histories_wanted else ():
                group.queues[0].history = group.queues[0].calls
        return self.states

    def announce(self, incident: Incident) -> None:
        self.incidents.append((incident, time.monotonic()))

    def bytes_moved(self) -> int:
        return sum(each.bytes_in + each.bytes_out for each in self.monitor.tree.neighbours)


class _OwnedSelector:
    """Lets the simulation know whose socket is ready."""

    def __init__(self, shared: selectors.BaseSelector, owner: int) -> None:
        self.unregister = shared.unregister
        self.register = lambda file, events, data: shared.register(file, events, (owner, data))
        self.modify = lambda file, events, data: shared.modify(file, events, (owner, data))


class Simulation:
    def __init__(self, nodes: list[Node], numbers: Iterable[int], secret: bytes = b"key") -> None:
        self._selector, self._began = selectors.DefaultSelector(), time.monotonic()
        self.nodes = {
            number: SimulatedNode(number, nodes, _OwnedSelector(self._selector, number), secret)  # type: ignore[arg-type]
            for number in numbers
        }
        self._due = [(0.0, number) for number in self.nodes]
        self._scheduled = dict.fromkeys(self.nodes, 0.0)

    def kill(self, number: int) -> None:
        self.nodes.pop(number).monitor.tree.close()

    def close(self) -> None:
        for number in list(self.nodes):
            self.kill(number)
        self._selector.close()

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Returns whether the condition has come true."""
        deadline, check_at = time.monotonic() + seconds, 0.0
        while (now := time.monotonic()) < deadline:
            if now >= check_at:
                if until():
                    return True
                check_at = now + 0.02
            # A few at a time, as if each node had its own cores.
            for _ in range(16):
                if self._due and self._due[0][0] <= now - self._began:
                    due_at, number = heapq.heappop(self._due)
                    if number in self.nodes and self._scheduled[number] == due_at:
                        self.nodes[number].monitor.tick(time.monotonic() - self._began)
                        self._schedule(number, self.nodes[number].monitor.due_at)
            idle = self._due[0][0] + self._began - time.monotonic() if self._due else 0.02
            for key, events in self._selector.select(min(max(idle, 0), 0.02)):
                number, on_ready = key.data
                on_ready(events)
                if (
                    number in self.nodes
                    and self.nodes[number].monitor.due_at < self._scheduled[number]
                ):
                    self._schedule(number, time.monotonic() - self._began)
                    self.nodes[number].monitor.due_at = self._scheduled[number]
        return bool(until())

    def _schedule(self, number: int, due_at: float) -> None:
        self._scheduled[number] = due_at
        heapq.heappush(self._due, (due_at, number))
